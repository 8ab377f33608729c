import errno
import io
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from jobflow.files.systems import local, locate, syncing, syscalls

fs = local.LocalFileSystem()


@pytest.fixture
def calls(monkeypatch):
    """The inodes that get an fsync and the devices that get a syncfs. `errors` makes either call fail."""
    seen = SimpleNamespace(fsync=[], syncfs=[], errors={})

    def watched(name, call, fact):
        def watch(descriptor):
            if code := seen.errors.get(name):
                raise OSError(code, os.strerror(code))
            getattr(seen, name).append(getattr(os.fstat(descriptor), fact))
            call(descriptor)

        return call and watch

    syncfs = watched("syncfs", syscalls.linux_call("syncfs"), "st_dev")
    monkeypatch.setattr(os, "fsync", watched("fsync", os.fsync, "st_ino"))
    monkeypatch.setattr(
        syncing, "linux_call", lambda name: syncfs if name == "syncfs" else syscalls.linux_call(name)
    )
    return seen


@pytest.fixture
def in_memory(tmp_path):
    """A folder on tmpfs: a second device, whose syncfs waits for no other program."""
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second device")
    if not syncing._syncfs_reports_errors():
        pytest.skip("the kernel is too old")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def files(folder, count):
    paths = [folder / str(number) for number in range(count)]
    for path in paths:
        path.write_bytes(b"a")
    return list(map(str, paths))


def inodes(paths):
    return [os.stat(path).st_ino for path in paths]


def test_a_few_files_and_folders_get_an_fsync_each(tmp_path, calls):
    paths = [*files(tmp_path, syncing.MANY - 2), str(tmp_path)]
    fs.sync(paths * 2)
    assert (calls.fsync, calls.syncfs) == (inodes(paths), [])


def test_a_folder_is_synced_after_what_is_in_it(tmp_path, calls):
    """Or one that is removed in between would be passed over, and its removal not be synced either."""
    (inner := tmp_path / "inner").mkdir()
    fs.sync(paths := [str(tmp_path), str(inner), *files(inner, 1)])
    assert calls.fsync == inodes(reversed(paths))


def test_many_files_share_one_syncfs_which_does_not_stand_for_another_device(tmp_path, in_memory, calls):
    (in_memory / "link").symlink_to(tmp_path)
    fs.sync([*files(in_memory, syncing.MANY), f"{in_memory}/link"])
    assert (calls.fsync, calls.syncfs) == (inodes([tmp_path]), [in_memory.stat().st_dev])


@pytest.mark.parametrize("why", ["filesystem", "kernel", "sandbox"])
def test_many_files_get_an_fsync_each_where_syncfs_will_not_do(in_memory, calls, monkeypatch, why):
    if why == "filesystem":
        monkeypatch.setattr(syncing, "_SYNCED_WHOLE", set())
    elif why == "kernel":
        monkeypatch.setattr(syncing, "_syncfs_reports_errors", lambda: False)
    else:
        calls.errors["syncfs"] = errno.ENOSYS
    fs.sync(paths := files(in_memory, syncing.MANY))
    assert (calls.fsync, calls.syncfs) == (inodes(paths), [])


@pytest.mark.parametrize(("call", "count"), [("fsync", 1), ("syncfs", syncing.MANY)])
def test_a_failure_to_write_back_is_raised(in_memory, calls, call, count):
    calls.errors[call] = errno.EIO
    with pytest.raises(OSError, match=f"Input/output error: '{in_memory}/0'"):
        fs.sync(files(in_memory, count))


def test_a_filesystem_without_fsync_is_no_error(tmp_path, calls):
    calls.errors["fsync"] = errno.EINVAL
    fs.sync([str(tmp_path)])


def test_fifos_and_links_are_passed_over_unless_a_link_leads_to_a_folder(tmp_path, calls):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "fifo")
    links = {"link": "file", "pipe": "fifo", "loop": "loop", "dangling": "nowhere", "here": "."}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    fs.sync([f"{tmp_path}/{name}" for name in ("fifo", *links)])
    assert calls.fsync == inodes([tmp_path])


@pytest.mark.parametrize("count", [2, syncing.MANY])
def test_a_file_that_may_not_be_opened_holds_up_no_other(in_memory, calls, monkeypatch, count):
    paths, real_open = files(in_memory, count), os.open

    def guarded(path, *args, **kwargs):  # a mode would not stop root
        if path == paths[0]:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", guarded)
    fs.sync(paths)
    assert len(calls.fsync + calls.syncfs) == 1


def test_a_path_of_any_length_is_synced(nest, calls):
    deep = nest(["d" * 200] * 30)
    fs.write(f"{deep}/a", io.BytesIO(b"a"))
    calls.fsync.clear()
    fs.sync([f"{deep}/a", deep])
    assert calls.fsync == [int(fs.stat(path).identity) for path in (f"{deep}/a", deep)]


def test_a_wrapped_disk_syncs_the_files_that_it_stands_for(tmp_path, calls):
    paths = files(tmp_path, 1)
    place = locate("", DirFileSystem(str(tmp_path), LocalFileSystem()))
    place.filesystem.sync([place.joined("0").path, place.path])
    assert calls.fsync == inodes([*paths, tmp_path])


@pytest.fixture
def as_on_macos(monkeypatch, calls):
    """Adds "drive" to the fsyncs whenever a drive is flushed."""
    fcntl = pytest.importorskip("fcntl")

    def flush(descriptor, command):
        assert command == fcntl.F_FULLFSYNC
        if code := calls.errors.get("drive"):
            raise OSError(code, os.strerror(code))
        calls.fsync.append("drive")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", flush)


def test_on_macos_the_drive_is_flushed_after_a_write_and_once_after_a_sync(tmp_path, calls, as_on_macos):
    paths = files(tmp_path, 3)
    fs.sync([*paths, f"{tmp_path}/gone"])
    fs.write(path := f"{tmp_path}/new", io.BytesIO(b"a"))
    file, folder = inodes([path, tmp_path])
    assert calls.fsync == [*inodes(paths), "drive", file, "drive", folder, "drive"]


def test_on_macos_a_share_may_lack_the_flush_but_a_drive_must_not_fail_it(tmp_path, calls, as_on_macos):
    paths = files(tmp_path, 1)
    calls.errors["drive"] = errno.ENOTSUP
    fs.sync(paths)
    assert calls.fsync == inodes(paths)
    calls.errors["drive"] = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        fs.sync(paths)
