import errno
import io
import threading

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from support.filesystems import PlainStore, private_memory

from jobflow import Engine, Job
from jobflow.files.systems import locate
from jobflow.pollers import Folder, Immediately
from jobflow.protocols.filesystem import FileChangedError


@pytest.mark.parametrize("base", [LocalFileSystem, MemoryFileSystem])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_subclass_that_fails_its_calls_is_not_bypassed(tmp_path, base, wrapped):
    class Flaky(base):
        down = False

        def __getattribute__(self, name):
            if name in ("ls", "info", "open", "cat_file", "rm_file") and self.down:
                raise ConnectionError("down")
            return super().__getattribute__(name)

    flaky = private_memory(Flaky)
    folder = tmp_path.as_posix()
    flaky.pipe_file(f"{folder}/a", b"a")
    place = locate("", DirFileSystem(folder, flaky)) if wrapped else locate(folder, flaky)
    fs, a, b = place.filesystem, place.joined("a").path, place.joined("b").path

    flaky.down = True
    for call, *arguments in [
        (fs.list, place.path),
        (fs.stat, a),
        (fs.open, a),
        (fs.remove, a),
        (fs.move, a, b),
        (fs.publish, a, b),
    ]:
        with pytest.raises(ConnectionError):
            call(*arguments)
    flaky.down = False
    assert [entry.name for entry in fs.list(place.path)] == ["a"]


def test_a_memory_file_changed_in_place_has_a_new_fingerprint_and_its_writer_is_undisturbed():
    memory = private_memory()
    fs = locate("in", memory).filesystem
    with memory.open("/in/a", "wb") as writer:
        writer.write(b"abc")
        first = fs.stat("/in/a")
        assert fs.open("/in/a").read(1) == b"a"
        assert writer.tell() == 3
        writer.seek(0)
        writer.write(b"X")
    assert fs.stat("/in/a").fingerprint != first.fingerprint


def test_two_contents_in_one_second_have_two_fingerprints():
    class Dated(PlainStore):
        def ls(self, path, detail=True, **_):
            return [info | {"updated": "2027-01-01T00:00:00Z"} for info in super().ls(path)]

    store = Dated()
    fs = locate("in", store).filesystem
    store.files["in/a"] = b"one"
    one = fs.stat("in/a")
    store.files["in/a"] = b"two"
    assert one.modified == 1_798_761_600
    assert fs.stat("in/a").fingerprint != one.fingerprint


@pytest.mark.parametrize(("copied", "kept"), [(b"old", {"in/taken": b"old"}), (b"new", {})])
def test_a_file_replaced_during_a_copy_stays_where_it_is(copied, kept):
    class Racing(PlainStore):
        def cp_file(self, source, target):
            self.files |= {target: copied, source: b"new"}

    store = Racing()
    store.files["in/a"] = b"old"
    fs = locate("in", store).filesystem
    if kept:
        fs.move("in/a", "in/taken", fs.stat("in/a"))
    else:
        with pytest.raises(FileChangedError):
            fs.move("in/a", "in/taken", fs.stat("in/a"))
    assert store.files == {"in/a": b"new"} | kept


def test_a_failed_write_leaves_no_part_behind():
    class Cut(io.BytesIO):
        def read(self, count):
            return super().read(count) or 1 / 0

    store = PlainStore()
    with pytest.raises(ZeroDivisionError):
        locate("in", store).filesystem.write("in/a", Cut(b"half"))
    assert store.files == {}


def test_a_backend_that_hangs_times_out_holds_one_thread_and_recovers():
    answer, calls = threading.Event(), []

    class Hanging(PlainStore):
        def ls(self, path, detail=True, **_):
            calls.append(path)
            answer.wait()
            return []

    fs = locate("in", Hanging(), {"timeout": 0.2}).filesystem
    for _ in range(2):
        with pytest.raises(TimeoutError):
            fs.list("in")
    assert calls == ["in"]
    answer.set()
    assert fs.list("in") == []


def test_another_scheme_connects_on_first_use_and_its_errors_hold_no_secret():
    class Vault(PlainStore):
        protocol = "jobflowvault"

        def __init__(self, token):
            raise RuntimeError(f"{token} was refused by https://me:hunter2@localhost/")

    fsspec.register_implementation(Vault.protocol, Vault, clobber=True)
    place = locate("jobflowvault://box/in", storage_options={"token": "t0ps3cret"})
    assert place.address == "jobflowvault://box/in"
    with pytest.raises(OSError, match=r"\*\*\* was refused by https://localhost/") as caught:
        place.filesystem.list(place.path)
    assert caught.value.__context__ is None


class Described(PlainStore):
    """Adds the facts in `listed` to a listing, and those in `stated` to `info`."""

    def __init__(self, listed, stated):
        super().__init__()
        self.listed, self.stated = listed, stated
        self.files["in/a"] = b"a"

    def ls(self, path, detail=True, **_):
        return [info | self.listed for info in super().ls(path)]

    def info(self, path, **_):
        return super().ls(path)[0] | self.stated


def test_a_later_upload_of_the_same_content_is_not_moved_for_the_earlier_one():
    store = Described({"etag": "same", "mtime": 100}, {"etag": "same", "mtime": 101})
    fs = locate("in", store).filesystem
    with pytest.raises(FileChangedError):
        fs.move("in/a", "in/taken", *fs.list("in"))
    assert store.files == {"in/a": b"a"}


@pytest.mark.parametrize(("listed", "stated"), [(100.9, 100), (100.9, 101), (100, None), (None, 100)])
def test_a_time_that_is_rounded_or_left_out_is_not_another_version(listed, stated):
    store = Described({"etag": "same", "mtime": listed}, {"etag": "same", "mtime": stated})
    fs = locate("in", store).filesystem
    fs.move("in/a", "in/taken", *fs.list("in"))
    assert store.files == {"in/taken": b"a"}


@pytest.mark.parametrize(("given", "mode"), [(0o104640, 0o640), ("rw-r-----", 0), (None, 0)])
def test_a_mode_is_read_where_a_backend_gives_a_number(given, mode):
    assert locate("in", Described({}, {"mode": given})).filesystem.stat("in/a").mode == mode


def test_a_change_of_mode_during_a_copy_does_not_leave_the_file_in_both_places():
    class Racing(Described):
        def cp_file(self, source, target):
            self.files[target], self.stated = self.files[source], {"mode": 0o644}

    store = Racing({}, {"mode": 0o600})
    locate("in", store).filesystem.move("in/a", "in/taken")
    assert store.files == {"in/taken": b"a"}


async def test_a_copy_that_was_cut_short_is_never_taken_for_the_file(clock):
    class Filling(PlainStore):
        is_full = True

        def cp_file(self, source, target):
            self.files[target] = self.files[source][: 4 if self.is_full and source == "in/a" else None]
            if self.files[target] != self.files[source]:
                self.is_full = False
                raise OSError(errno.ENOSPC, "No space left")

    store, seen = Filling(), []
    store.files["in/a"] = b"0123456789"
    folder = Folder("in", filesystem=store, ready=Immediately(), unique_names=True)
    job = Job("read", lambda item: seen.append(item.file.read_bytes()), poller=folder)
    async with Engine([job], store=":memory:", clock=clock) as engine:
        for _ in range(3):
            await engine.drain()
    assert seen == [content for name, content in store.files.items() if "/done/" in name] == [b"0123456789"]
