"""A worker process's life: load a call, perform it, reply."""

import io
import os
import pickle
import sys
from contextlib import ExitStack, suppress
from multiprocessing import spawn
from typing import Any

from jobflow.engine.execute.processes.failures import Failure
from jobflow.engine.execute.processes.remote_call import RemoteCall, Reply
from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

#: The names of the running script's module: in the engine, and where it is imported again.
SCRIPT_MODULES = ("__main__", "__mp_main__")
#: Set in the environment while a worker imports a handler, which must not start an engine.
LOADING = "JOBFLOW_WORKER_IS_LOADING"


def script_location() -> dict[str, str]:
    """How another process can import the running script, in multiprocessing's terms. Empty if it cannot."""
    script = sys.modules["__main__"]
    path = getattr(script, "__file__", None)
    if path is None or not os.path.isfile(path):
        return {}
    if script.__spec__ is None:
        return {"init_main_from_path": os.path.abspath(path)}
    # multiprocessing never imports a package's __main__.py again.
    name = script.__spec__.name
    return {} if name.rpartition(".")[2] == "__main__" else {"init_main_from_name": name}


class _Loader(pickle.Unpickler):
    """Imports the engine's script only for a handler that needs something from it."""

    def __init__(self, message: bytes, script: dict[str, str]) -> None:
        super().__init__(io.BytesIO(message))
        self._script = script

    def find_class(self, module: str, name: str) -> Any:
        if module in SCRIPT_MODULES and self._script:
            spawn.prepare(self._script)
            self._script.clear()
        return super().find_class(module, name)


def serve(channel: Connection, script: dict[str, str]) -> None:
    while True:
        try:
            message = channel.recv_bytes()
        except EOFError:
            return
        try:
            call = _load(message, script)
        except ConfigError as error:
            channel.send(Reply(failure=Failure.of(error)))
        else:
            channel.send(_perform(call))


def _perform(call: RemoteCall) -> Reply:
    """A worker serves every job, so a handler that changes folder must not move the next one."""
    with ExitStack() as afterwards:
        with suppress(OSError):  # the folder may be gone, or closed to us
            if sys.platform == "win32":
                afterwards.callback(os.chdir, os.getcwd())
            else:
                folder = os.open(".", os.O_RDONLY)
                afterwards.callback(os.close, folder)
                afterwards.callback(os.fchdir, folder)
        return call.perform()


def _load(message: bytes, script: dict[str, str]) -> RemoteCall:
    os.environ[LOADING] = "1"
    try:
        call: RemoteCall = _Loader(message, script).load()
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"A worker process could not import the handler ({describe_error(error)}). Define it at the top "
            "level of a module, outside `if __name__ == '__main__':`, and keep the program's work inside."
        ) from error
    finally:
        os.environ.pop(LOADING, None)
    return call
