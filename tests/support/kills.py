"""Real processes that kill or stop themselves at a chosen step.

A step is any call that changes a file or an item. The engine knows nothing of this: it is handed a
filesystem and a store that count such calls. Each process starts an hour after the last on a virtual
clock, so its predecessor's lease has lapsed and nobody waits.

A test that tries every step chooses them by number. A test of one race names an `Event`, which stays the
same when the code makes one more call.

With JOBFLOW_TEST_THOROUGH=1, tests that try a sample of the steps try them all.
"""

import gc
import io
import itertools
import os
import re
import signal
import sys
import tempfile
import threading
import traceback
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import anyio
import attrs
import pytest

from jobflow import Engine, Fail, Job
from jobflow.files.systems import local, locate
from jobflow.pollers import Destination, Folder
from jobflow.stores import SQLiteStore
from jobflow.testing import VirtualClock
from jobflow.values.errors import StateError
from support.flows import drop, files_in

THOROUGH = os.environ.get("JOBFLOW_TEST_THOROUGH") == "1"


@pytest.fixture
def in_memory():
    """A folder whose syncs cost nothing. They make no difference to a kill."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
        yield Path(folder)


@pytest.fixture
def other_device(tmp_path):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == os.stat(tmp_path).st_dev:
        pytest.skip("needs a second filesystem at /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


class SleepersClock(VirtualClock):
    """After a pause, it is later than the clock of the process that took over."""

    def __init__(self, hour, wire):
        super().__init__(datetime(2030, 1, 1, tzinfo=UTC) + timedelta(hours=hour))
        self._wire = wire

    def time(self):
        return super().time() + self._wire.slept

    def now(self):
        return super().now() + timedelta(seconds=self._wire.slept)


@attrs.frozen
class Event:
    """The moment before the `nth` step that matches `pattern`, a regular expression.

    A step on files reads as its call and its paths, such as `move /inbox/a -> /inbox/.jobflow/read/1/a`.
    Any other is the name of the store's method, `handler` or `linked`.
    """

    name: str
    pattern: str = attrs.field(repr=False)
    nth: int = attrs.field(default=1, repr=False)


class Tripwire:
    """Sends this process a signal at a step's number or an `Event`, with no other step under way."""

    def __init__(self, at, signal_number):
        self._event = at if isinstance(at, Event) else Event(f"step {at}", ".*", at)
        self._signal, self._matches = signal_number, 0
        self._gate = threading.RLock()
        self._transactions = self.slept = 0

    def step(self, what):
        if re.fullmatch(self._event.pattern, what):
            self._matches += 1
            if self._matches == self._event.nth:
                signal.raise_signal(self._signal)  # to this thread, which `os.kill` would let run on a little
                self.slept = 5400

    @contextmanager
    def change(self, what):
        """A step in a thread. A pause is also tried right after it, since reads follow before the next."""
        while True:
            self._gate.acquire()
            if not self._transactions:
                break
            self._gate.release()
            threading.Event().wait(0.0002)
        try:
            self.step(what)
            yield
            if self._signal == signal.SIGSTOP:
                self.step(f"after {what}")
        finally:
            self._gate.release()

    @asynccontextmanager
    async def transaction(self, what, counts):
        while self._transactions or not self._gate.acquire(blocking=False):
            await anyio.sleep(0.0002)
        self._transactions = 1
        self._gate.release()
        try:
            if counts:
                self.step(what)
            yield
            if counts and self._signal == signal.SIGSTOP:
                self.step(f"after {what}")
        finally:
            self._transactions = 0


class TrippingFileSystem:
    """A filesystem whose changes are steps of a `Tripwire`."""

    def __init__(self, inner, wire):
        self.remote, self.renames = inner.remote, inner.renames
        self.list, self.stat, self.open, self.local_path = (
            inner.list,
            inner.stat,
            inner.open,
            inner.local_path,
        )
        self.sync, self.copy_metadata = inner.sync, inner.copy_metadata
        self._inner, self._wire = inner, wire
        self.move, self.publish = self._counted(inner.move), self._counted(inner.publish)
        self.remove = self._counted(inner.remove, inner.stat)
        self.remove_folder = self._counted(
            inner.remove_folder, lambda path: inner.renames and inner.stat(path)
        )
        self.make_folder = self._counted(
            inner.make_folder, lambda path: inner.renames and not inner.stat(path)
        )
        if not inner.renames:  # S3's move has a step inside it, between the copy and the delete
            inner._delete_version = self._counted(inner._delete_version)

    def _counted(self, call, has_effect=lambda path: True):
        def counted(*args):
            what = f"{call.__name__} {' -> '.join(arg for arg in args if isinstance(arg, str))}"
            with self._wire.change(what) if has_effect(args[0]) else nullcontext():
                return call(*args)

        return counted

    def write(self, path, content):
        data = content.read()
        for part in [data[: len(data) // 2], data] if self.renames else [data]:
            self._counted(self._inner.write)(path, io.BytesIO(part))


class TrippingStore:
    """A store whose changes to items and to notes about files are steps of a `Tripwire`."""

    def __init__(self, inner, wire):
        self._inner, self._wire = inner, wire
        self.watch = inner.watch

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            counts = name in ("add", "update", "delete", "exchange", "commit") and bool(args[0])
            if name == "write_notes":
                counts = args[0][0].note.scope.startswith(("folder", "seen", "content"))
            async with self._wire.transaction(name, counts):
                return await getattr(self._inner, name)(*args, **kwargs)

        return call


def as_store(inner, wire):
    """With its methods on the class, which is where `isinstance` looks for a protocol's."""
    proxy = TrippingStore(inner, wire)
    names = [name for name in dir(inner) if not name.startswith("_") and callable(getattr(inner, name))]
    return type("Store", (), {name: staticmethod(getattr(proxy, name)) for name in names})()


class Disk:
    """A local folder, with the methods of the test servers."""

    storage_options = None

    def __init__(self, root):
        self.root, self.url = root, str(root)
        root.mkdir(parents=True)

    def put(self, name, content):
        drop(self.root, name, content)

    def files(self):
        return files_in(self.root)


class Below:
    """A fresh subfolder of a test server's folder."""

    def __init__(self, server, name):
        self._server, self._prefix = server, f"{name}/"
        self.url, self.storage_options = f"{server.url}/{name}", server.storage_options

    def put(self, name, content):
        self._server.put(self._prefix + name, content)

    def files(self):
        names = (name for name in self._server.names() if name.startswith(self._prefix))
        return {name.removeprefix(self._prefix): self._server.read(name) for name in names}


@attrs.frozen
class Scenario:
    """The files that arrive, and the settings and circumstances in which they are processed."""

    batches: list  # the names that each item should have
    options: dict = attrs.Factory(dict)  # for the Folder
    markers: tuple = ()
    taken_names: tuple = ()  # somebody else's files, in done or failed
    fails: bool = False  # until an operator retries it
    retried: bool = False
    elsewhere: bool = False  # done and failed are on another filesystem
    links: bool = False  # there is no rename that refuses to replace
    same_content: bool = False


class World:
    """One folder and one store, and the processes that work on them one after another."""

    def __init__(self, scenario, home, inbox, shelves):
        self.scenario, self.home, self.inbox, self.shelves = scenario, Path(home), inbox, shelves
        self.home.mkdir(parents=True, exist_ok=True)
        self._hours = itertools.count()
        names = [*itertools.chain(*scenario.batches), *scenario.markers]
        self.sent = {
            name: b"the same" if scenario.same_content else f"all of {name}".encode() for name in names
        }
        self.others = dict.fromkeys(scenario.taken_names, b"somebody else's")
        for name, content in self.sent.items():
            inbox.put(name, content)
        for name, content in self.others.items():
            shelves.put(name, content)

    def start(self, at=None, signal_number=9):
        """Fork an engine that drains the folder, and give its pid."""
        hour = next(self._hours)
        if pid := os.fork():
            return pid
        status = 1
        try:
            gc.disable()  # a collection would copy every page of the parent
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(100)
            anyio.run(self.live, Tripwire(at, signal_number), hour)
            status = 0
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(status)

    @staticmethod
    def wait(pid):
        """Whether the process got to its end, as opposed to its signal."""
        _, status = os.waitpid(pid, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            return False
        assert os.waitstatus_to_exitcode(status) in (0, -signal.SIGKILL)
        return status == 0

    def run(self, killed_at=None):
        return self.wait(self.start(killed_at))

    def _folder(self, wire):
        def wrapped(site):
            place = locate(site.url, None, site.storage_options)
            return place.path, TrippingFileSystem(place.filesystem, wire)

        path, filesystem = wrapped(self.inbox)
        options = dict(self.scenario.options)
        if self.scenario.elsewhere:
            base, other = wrapped(self.shelves)
            on_disk = isinstance(self.inbox, Disk) and isinstance(self.shelves, Disk)
            for shelf in ("done", "failed"):
                options[shelf] = (
                    f"{base}/{shelf}" if on_disk else Destination(f"{base}/{shelf}", filesystem=other)
                )
        if self.scenario.links:
            link = local._link
            local._rename_without_replacing = lambda *_: False
            local._link = lambda *paths: (link(*paths), wire.step("linked"))
        return Folder(path, filesystem=filesystem, order="name", **options)

    async def live(self, wire, hour):
        def handle(item):
            contents = {file.relative_path: file.read_bytes() for file in item.files}
            with wire.change("handler"), (self.home / "calls").open("a") as calls:
                print(item.id, ",".join(contents), contents.items() <= self.sent.items(), file=calls)
            if self.scenario.fails and not any(entry.what == "retried" for entry in item.history):
                raise Fail("not yet")

        clock = SleepersClock(hour, wire)
        store = as_store(SQLiteStore(self.home / "jobflow.db"), wire)
        async with Engine(
            [Job("read", handle, poller=self._folder(wire))], store=store, clock=clock
        ) as engine:
            if not self.scenario.retried or not hour:
                await engine.drain()
            # A later process retries at once, so that the retry may meet a filing that was cut off.
            while self.scenario.retried:
                for item in await engine.items(state="failed"):
                    with suppress(StateError):  # another process was first
                        await engine.retry(item.id)
                await engine.drain()
                if not await engine.items(state="failed"):
                    break
            items = await engine.items()
        (self.home / "states").write_text(" ".join(item.state for item in items))

    def check(self):
        """Every file is where it belongs exactly once, each batch was one item, and nothing else is left."""
        scenario, files = self.scenario, self.inbox.files()
        if scenario.elsewhere:
            files |= self.shelves.files()
        calls = {tuple(line.split()) for line in (self.home / "calls").read_text().splitlines()}
        handled = sorted(call[1:] for call in calls)
        expected = [(",".join(batch), "True") for batch in scenario.batches]
        # Of equal files, the original is whichever is stored first, and a fault may delay any of them.
        assert handled in ([[each] for each in expected] if scenario.same_content else [expected])
        shelf = "failed" if scenario.fails and not scenario.retried else "done"
        assert (self.home / "states").read_text().split() == [shelf] * len(scenario.batches)

        if "done" in scenario.options:
            assert files == self.sent
            return
        assert files.pop(".jobflow/folder-id")
        files = {name: content for name, content in files.items() if not name.endswith("/.jobflow/folder-id")}
        assert {name: files.pop(name, None) for name in self.others} == self.others
        reasons = [files.pop(name) for name in list(files) if name.endswith(".reason.txt")]
        assert [text[:7] for text in reasons] == [b"not yet"] * len(self.sent) * (shelf == "failed")
        assert all(name.startswith(f"{shelf}/") and "/.jobflow" not in name for name in files), files
        assert sorted(files.values()) == ([] if "keep" in scenario.options else sorted(self.sent.values()))
        if isinstance(self.inbox, Disk):
            assert os.listdir(self.inbox.root / ".jobflow/read") == []


def kill_at_each_step(make_world, steps=None, again=None):
    """Kill a process at each step, and its successor at the step `again(step)`. Gives how many were tried."""
    for kills, step in enumerate(steps or itertools.count(1)):
        world = make_world()
        with _noting(f"killed at step {step}, then at {again and again(step)}"):
            finished = world.run(killed_at=step)
            assert finished or (again and world.run(killed_at=again(step))) or world.run()
            world.check()
        if finished:
            return kills
    raise AssertionError("the steps ran out before the work did")


def pause_at_each_step(make_world, steps, successor_killed_at=lambda step: None):
    """Stop a process at each step, let another take over, and continue the first. Gives the pauses."""
    for pauses, step in enumerate(steps):
        world = make_world()
        sleeper = world.start(step, signal.SIGSTOP)
        if world.wait(sleeper):
            return pauses
        with _noting(f"paused at step {step}, with its successor killed at {successor_killed_at(step)}"):
            try:
                world.run(killed_at=successor_killed_at(step))
            finally:
                os.kill(sleeper, signal.SIGCONT)
                assert world.wait(sleeper)
            assert world.run()
            world.check()
    raise AssertionError("the steps ran out before the work did")


def race(world, paused_at, killed_at):
    """Stop a process at one `Event`, kill its successor at another, and continue the first."""
    sleeper = world.start(paused_at, signal.SIGSTOP)
    assert not world.wait(sleeper), f"the first process never came to {paused_at.name}"
    try:
        assert not world.run(killed_at), f"the successor never came to {killed_at.name}"
    finally:
        os.kill(sleeper, signal.SIGCONT)
        assert world.wait(sleeper)
    assert world.run()
    world.check()


def sample(every):
    return itertools.count(min(every, 4), every) if not THOROUGH else itertools.count(1)


@contextmanager
def _noting(text):
    try:
        yield
    except Exception as error:
        error.add_note(text)
        raise
