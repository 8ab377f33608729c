"""A script that forks one worker, and ends it, with all that it started, when the time comes.

That is when the engine sends SIGTERM, the engine dies or the worker does. A thread in the worker could not
be relied on, since a handler in C may never let it run. Only the worker imports jobflow.
"""

import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

assert sys.platform != "win32"  # which has `windows.py`

_ENGINE_CHECK = 0.25
_WAKERS = {signal.SIGTERM, signal.SIGCHLD, signal.SIGALRM}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main(engine: int, channel: int) -> None:
    # Even a process that left the worker's group then becomes our child when its parent dies.
    _set_on_linux(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a host that ignores it would hide the exit status
    signal.pthread_sigmask(signal.SIG_SETMASK, _WAKERS)
    if (worker := os.fork()) == 0:
        _work(channel)
        return
    os.close(channel)
    status = _watch(worker, engine)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)
    if status is None:
        os.kill(worker, signal.SIGKILL)  # it may not have had a group of its own yet
        _, status = os.waitpid(worker, 0)
    _kill_orphans()
    _exit_like(os.waitstatus_to_exitcode(status))


def _work(descriptor: int) -> None:
    from multiprocessing.connection import Connection

    os.setsid()
    _set_on_linux(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.set_inheritable(descriptor, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    channel = Connection(descriptor)
    sys.path[:], sys.argv[:], script = channel.recv()

    from jobflow.engine.execute.processes.serving import serve

    serve(channel, script)


def _watch(worker: int, engine: int) -> int | None:
    """The worker's wait status, or None if it is still running and must not."""
    signal.setitimer(signal.ITIMER_REAL, _ENGINE_CHECK, _ENGINE_CHECK)
    while signal.sigwait(_WAKERS) != signal.SIGTERM and os.getppid() == engine:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                return ended[1]
    return None


def _set_on_linux(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _kill_orphans() -> None:
    while killed := [child for child in _children() if _kill(child)]:
        for child in killed:
            os.waitpid(child, 0)


def _kill(child: int) -> bool:
    with suppress(PermissionError):  # it runs as another user
        os.kill(child, signal.SIGKILL)
        return True
    return False


def _children() -> list[int]:
    children = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            after_name = (process / "stat").read_bytes().rpartition(b")")[2].split()
            if int(after_name[1]) == os.getpid():
                children.append(int(process.name))
    return children


def _exit_like(code: int) -> None:
    """End as the worker did, for the engine to read."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    os._exit(code)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
