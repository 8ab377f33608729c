"""A worker on Windows, which this script runs. A job object does there what the supervisor does elsewhere.

It holds all that the worker starts, and Windows ends them when the engine's handle to it closes.
"""

import os
import subprocess
import sys
import time
from typing import Any

if sys.platform == "win32":
    import ctypes
    from ctypes.wintypes import DWORD, HANDLE
    from multiprocessing.connection import PipeConnection

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = HANDLE
    _ACCOUNTING, _LIMITS = 1, 9
    _KILL_ON_CLOSE, _NO_CRASH_DIALOG = 0x2000, 0x400

    def _checked(result: Any) -> Any:
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    class WorkerTree(subprocess.Popen[bytes]):
        """A worker, with every process that it starts."""

        def __init__(self, channel: int) -> None:
            self._job = subprocess.Handle(_checked(_kernel.CreateJobObjectW(None, None)))  # type: ignore[attr-defined]
            # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose flags follow two times of 64 bits.
            limits = (DWORD * (36 if sys.maxsize > 2**32 else 28))(
                0, 0, 0, 0, _KILL_ON_CLOSE | _NO_CRASH_DIALOG
            )
            _checked(
                _kernel.SetInformationJobObject(HANDLE(self._job), _LIMITS, limits, ctypes.sizeof(limits))
            )
            os.set_handle_inheritable(channel, True)
            # As multiprocessing does: a venv's python.exe would start the real one, outside the job.
            python = getattr(sys, "_base_executable", sys.executable)
            super().__init__(
                [python, "-u", "-P", __file__, str(channel)],
                stdin=subprocess.DEVNULL,
                env=None
                if python == sys.executable
                else os.environ | {"__PYVENV_LAUNCHER__": sys.executable},
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [channel]}),
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # which Ctrl-C does not reach
            )
            # It starts nothing before it is greeted, and leaves if the channel closes first.
            _checked(_kernel.AssignProcessToJobObject(HANDLE(self._job), HANDLE(self._handle)))  # type: ignore[attr-defined]

        def terminate(self) -> None:
            _kernel.TerminateJobObject(HANDLE(self._job), 1)

        def wait(self, timeout: float | None = None) -> int:
            code = super().wait(timeout)
            self.terminate()
            while self._running():  # they may still hold the item's files
                time.sleep(0.01)
            return code

        def _running(self) -> int:
            counts = (DWORD * 12)()  # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION
            _kernel.QueryInformationJobObject(
                HANDLE(self._job), _ACCOUNTING, counts, ctypes.sizeof(counts), None
            )
            return int(counts[10])

    def _work(handle: int) -> None:
        os.set_handle_inheritable(handle, False)
        channel = PipeConnection(handle)
        sys.path[:], sys.argv[:], script = channel.recv()

        from jobflow.engine.execute.processes.serving import serve

        serve(channel, script)

    if __name__ == "__main__":
        _work(int(sys.argv[1]))
