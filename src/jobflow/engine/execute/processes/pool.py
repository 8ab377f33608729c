"""An engine's worker processes: started when needed, reused, and killed when an attempt must stop."""

import math
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path

import anyio

from jobflow.engine.execute.processes import windows
from jobflow.engine.execute.processes.remote_call import RemoteCall, Reply
from jobflow.engine.execute.processes.serving import script_location
from jobflow.protocols.clock import Clock
from jobflow.runtime.threads import Threads
from jobflow.values.errors import JobflowError

#: Real seconds: for an idle worker to run its exit handlers, and for a killed one to be gone.
_EXIT_WAIT, _KILL_WAIT = 2, 5


class WorkerDiedError(JobflowError):
    """The process that ran a handler ended without an answer."""


class Worker:
    """Apart from `kill`, its methods block."""

    def __init__(self) -> None:
        self._channel, far_end = Pipe()
        self._talking = threading.Lock()
        self._greeting: object = (list(sys.path), list(sys.argv), script_location())
        with far_end:
            self._supervisor = _start(far_end.fileno())

    @property
    def alive(self) -> bool:
        return self._supervisor.poll() is None

    def ask(self, call: RemoteCall) -> Reply:
        message = pickle.dumps(call)
        with self._talking, suppress(EOFError, OSError):
            if self._greeting:
                self._channel.send(self._greeting)
                self._greeting = None
            self._channel.send_bytes(message)
            # A process that was forked at the wrong moment may keep a dead worker's end open.
            while not (answered := self._channel.poll(1)) and self.alive:
                pass
            if answered:
                reply: Reply = self._channel.recv()
                return reply
        raise WorkerDiedError(f"the worker process {_ending(self._supervisor.wait())}")

    def kill(self) -> None:
        self._supervisor.terminate()

    def close(self) -> None:
        """A worker leaves by itself when its channel closes."""
        with self._talking:
            self._channel.close()
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(_EXIT_WAIT)
        self.kill()
        self._supervisor.wait()


def _start(channel: int) -> subprocess.Popen[bytes]:
    if sys.platform == "win32":
        return windows.WorkerTree(channel)
    # Unbuffered, so that what it printed is seen even if it is killed. In a session of its own,
    # so that Ctrl-C reaches only the host, which then gives the handler its grace period.
    return subprocess.Popen(
        [
            sys.executable,
            "-u",
            "-P",
            Path(__file__).with_name("supervisor.py"),
            str(os.getpid()),
            str(channel),
        ],
        stdin=subprocess.DEVNULL,
        pass_fds=[channel],
        start_new_session=True,
    )


def _ending(code: int) -> str:
    if code >= 0:  # Windows gives the reason for a crash as a number that is known in hexadecimal
        return f"ended with exit status {code if code < 1 << 16 else hex(code)}"
    name = next((each.name for each in signal.Signals if each == -code), "a real-time signal")
    hint = ", which may mean that it ran out of memory" if name == "SIGKILL" else ""
    return f"was killed by signal {-code} ({name}){hint}"


class ProcessPool:
    """The engine's slots are the limit: there are as many workers as attempts ever needed at once."""

    def __init__(self, clock: Clock) -> None:
        self._threads = Threads(math.inf, clock, patience=3)  # a virtual clock waits for a worker to start
        self._workers: set[Worker] = set()
        self._idle: list[Worker] = []

    async def perform(self, call: RemoteCall) -> Reply:
        worker = await self._take()
        try:
            reply = await self._threads.run(worker.ask, call)
        except BaseException:
            worker.kill()
            await self._close(worker)  # first, so that the next attempt cannot overlap this one
            raise
        self._idle.append(worker)
        return reply

    async def _take(self) -> Worker:
        while self._idle:
            if (worker := self._idle.pop()).alive:
                return worker
            await self._close(worker)
        self._workers.add(worker := Worker())
        return worker

    async def _close(self, worker: Worker) -> None:
        with anyio.move_on_after(_EXIT_WAIT + _KILL_WAIT, shield=True):
            await self._threads.run(worker.close)
        self._workers.discard(worker)

    async def aclose(self) -> None:
        for busy in self._workers.difference(self._idle):
            busy.kill()
        self._idle.clear()
        async with anyio.create_task_group() as tasks:
            for worker in self._workers:
                tasks.start_soon(self._close, worker)
