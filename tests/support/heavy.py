"""Handlers that a worker process can import."""

import collections
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.error
from contextlib import suppress
from pathlib import Path

import anyio

from jobflow import Fail, Goto, Hold, Part, Retry, Snooze, Split


class Jammed(OSError):
    """Neither of the usual ways to copy an exception works on it."""

    def __init__(self, tray, sheet):
        super().__init__(f"tray {tray} jammed at sheet {sheet}")
        self.lock, self.code = threading.Lock(), "jam"


class Wordy(Exception):
    def __init__(self, name):
        super().__init__(f"{name} is missing")


class Touchy(Exception):
    @property
    def delay(self):
        raise KeyError("Retry-After")


def touchy():
    raise Touchy("slow down")


def wander(item):
    found = os.getcwd()
    os.chdir(item.data)
    return [found, os.getpid()]


def is_running(pid):
    if sys.platform == "win32":
        import _winapi

        with suppress(OSError):
            process = subprocess.Handle(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid))
            return _winapi.WaitForSingleObject(process, 0) == _winapi.WAIT_TIMEOUT
        return False
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


def pid():
    return os.getpid()


def describe(item):
    item.tags["seen"] = True
    del item.tags["fresh"]
    return {"data": item.data, "config": item.config, "id": item.id, "year": item.now.year}


def read(item):
    with item.file.local_path() as path, item.file.open() as stream:
        contents = [item.file.read_bytes(), path.read_bytes(), stream.read()]
    return {"name": item.file.name, "path": str(path), "contents": [each.decode() for each in contents]}


async def library():
    await anyio.sleep(0)
    return anyio.get_cancelled_exc_class().__module__.partition(".")[0]


def chatter():
    print("to stdout")
    print("to stderr", file=sys.stderr)
    os._exit(1)


def act(item):
    item.tags["tried"] = True
    match item.data:
        case "retry":
            raise Retry("busy", code=429)
        case "fail":
            raise Fail("no good", to="triage")
        case "snooze":
            raise Snooze("2h")
        case "goto":
            return Goto("triage", {"n": 1})
        case "hold":
            return Hold("look", [2])
        case "jam":
            raise Jammed(2, 7)
        case "wordy":
            raise Wordy("a.pdf")
        case "leaky":
            raise OSError(f"ftp://me:{'2retnuh'[::-1] * 1000}@nas")
        case "http":
            raise urllib.error.HTTPError("invoice", 429, "Slow down", {}, None)
        case "interrupt":
            raise KeyboardInterrupt
        case "lock":
            return {"lock": threading.Lock()}
        case "defaults":
            return collections.defaultdict(lambda: 0, a=1)
        case "exit":
            os._exit(3)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "terminate":
            os.kill(os.getpid(), signal.SIGTERM)
    return "fine"


def hang(item):
    """Starts two processes, one outside its group, and then never lets another thread run."""
    sleep = [sys.executable, "-S", "-c", "import time; time.sleep(100)"]
    children = [subprocess.Popen(sleep, start_new_session=apart) for apart in (False, True)]
    draft = Path(item.data + ".draft")
    draft.write_text(" ".join(map(str, [os.getpid(), *(child.pid for child in children)])))
    draft.rename(item.data)
    re.match(r"(a+)+$", "a" * 40 + "b")


def wait_for_file(item):
    Path(item.data + ".started").touch()
    deadline = time.monotonic() + 60
    while not os.path.exists(item.data) and time.monotonic() < deadline:
        time.sleep(0.01)


def convert(item):
    item.output("a.txt").write_bytes(item.file.read_bytes().upper())
    item.output("pages/1", keep=False).write_text("page")


def read_outputs(item):
    found = {name: file.local_path().read_text() for name, file in item.outputs.items()}
    return {"inputs": [file.name for file in item.files], **found}


def split_lines(item):
    lines = item.file.read_bytes().splitlines()
    return Split((Part(n, files={"a": line}) for n, line in enumerate(lines)), to="convert")


def read_parts(item):
    return [[part.state, part.data, part.outputs["a.txt"].read_bytes().decode()] for part in item.parts]


def half_way(item):
    item.progress(1, of=2)
    time.sleep(600)


def leak(stream):
    try:
        raise ValueError(f"cannot read {stream.read(1)}")
    except ValueError as error:
        kept = error  # a cycle, so that only a collection closes the stream
    raise kept


def leak_a_stream(item):
    leak(item.file.open())


def leak_by_path(item):
    leak(item.file.local_path().open())
