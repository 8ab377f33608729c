"""Starting the worker again when the code changes.

Django's own reloader kills its child, which would leave running items to wait for their lease. Here the
parent watches the files, and asks the worker to stop in order.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from django.apps import apps
from django.utils import autoreload

from jobflow.django.settings import Settings
from jobflow.runtime.signals import on_stop_signal

_SUPERVISED = "JOBFLOW_WORKER_IS_SUPERVISED"


def is_supervised() -> bool:
    return _SUPERVISED in os.environ


class _Watcher(autoreload.StatReloader):
    """The modules that are imported, and all those of the project's own apps."""

    changed: object = None

    def __init__(self) -> None:
        super().__init__()
        with suppress(Exception):  # the worker will report it
            Settings.read().jobs()
        self.watch_dir(Path(sys.argv[0]).resolve().parent, "*.py")
        for app in apps.get_app_configs():
            if not {"site-packages", "dist-packages"} & set(Path(app.path).parts):
                self.watch_dir(Path(app.path), "**/*.py")

    def notify_file_changed(self, path: object) -> None:
        self.changed = path


def _start() -> "subprocess.Popen[bytes]":
    # In a group of its own, or it would get a Ctrl-C twice: from the terminal, and from us.
    group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    environment = os.environ | {_SUPERVISED: "1"}
    return subprocess.Popen(
        autoreload.get_child_arguments(), env=environment, start_new_session=True, creationflags=group
    )


def supervise(say: Callable[[str], object]) -> None:
    """Until a signal comes. A worker that fails, as on a syntax error, starts again at the next change."""
    watcher, is_leaving = _Watcher(), False
    ticks = watcher.tick()
    next(ticks)  # the files as they are, before the worker reads them
    worker = _start()

    def stop_worker() -> None:
        worker.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM))

    def leave(*_: object) -> None:
        nonlocal is_leaving
        is_leaving = True
        stop_worker()

    if hasattr(signal, "SIGHUP"):  # a terminal that closes does not reach the worker's group
        signal.signal(signal.SIGHUP, leave)
    with on_stop_signal(leave):
        while not is_leaving:
            next(ticks)
            if watcher.changed and not is_leaving:
                say(f"{watcher.changed} changed, so the worker starts again.")
                watcher.changed = None
                stop_worker()
                worker.wait()
                if not is_leaving:
                    worker = _start()
        worker.wait()
