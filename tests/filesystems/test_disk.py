import errno
import io
import os
import tempfile

import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from jobflow.files.systems import local, locate


class Subclass(LocalFileSystem):
    cachable = False


@pytest.fixture(params=["path", "subclass", "wrapper"])
def fs(request):
    injected = {"path": None, "subclass": Subclass(), "wrapper": DirFileSystem("/", Subclass())}
    return locate("/", injected[request.param]).filesystem


@pytest.fixture
def without_renameat2(monkeypatch):
    monkeypatch.setattr(local, "_renameat2", lambda: lambda old, new: errno.EINVAL)


def test_links_and_fifos_are_told_apart_and_never_opened(fs, tmp_path):
    (tmp_path / "file").write_bytes(b"a")
    for name, target in {"link": "file", "loop": "loop", "dangling": "nowhere", "up": ".."}.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "fifo")

    kinds = {entry.name: entry.kind for entry in fs.list(str(tmp_path))}

    assert kinds == {"file": "file", "fifo": "other"} | dict.fromkeys(
        ["link", "loop", "dangling", "up"], "link"
    )
    for name in kinds.keys() - {"file"}:
        assert fs.stat(f"{tmp_path}/{name}").kind == kinds[name]
        with pytest.raises(OSError, match="Not a regular file"):
            fs.open(f"{tmp_path}/{name}")


def test_a_file_is_not_a_folder(fs, tmp_path):
    (tmp_path / "file").write_bytes(b"a")
    with pytest.raises(NotADirectoryError):
        fs.list(f"{tmp_path}/file")
    with pytest.raises(FileExistsError):
        fs.make_folder(f"{tmp_path}/file")
    assert fs.stat(f"{tmp_path}/file/a") is None


def test_a_look_alike_has_another_identity_and_a_touch_another_fingerprint(fs, tmp_path):
    for name, nanoseconds in {"a": 10**18, "b": 10**18, "c": 10**18 + 1000}.items():
        (tmp_path / name).write_bytes(b"same")
        os.utime(tmp_path / name, ns=(0, nanoseconds))
    a, b, c = sorted(fs.list(str(tmp_path)))
    assert a.fingerprint == b.fingerprint != c.fingerprint
    assert a.identity != b.identity
    assert a.modified == 10**9


def test_a_move_to_another_device_is_never_a_copy(fs, tmp_path):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second device")
    (tmp_path / "a").write_bytes(b"a")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        for call in (fs.move, fs.publish):
            with pytest.raises(OSError, match="cross-device") as caught:
                call(f"{tmp_path}/a", f"{elsewhere}/a")
            assert caught.value.errno == errno.EXDEV
        assert (os.listdir(tmp_path), os.listdir(elsewhere)) == (["a"], [])


@pytest.mark.parametrize("by_link", [False, True])
def test_a_publish_that_was_cut_off_after_its_link_is_finished(fs, tmp_path, request, by_link):
    if by_link:
        request.getfixturevalue("without_renameat2")
    (tmp_path / "queued").write_bytes(b"a")
    os.link(tmp_path / "queued", tmp_path / "done")
    with pytest.raises(FileExistsError):
        fs.publish(f"{tmp_path}/queued", f"{tmp_path}/./queued")
    fs.publish(f"{tmp_path}/queued", f"{tmp_path}/done")
    assert os.listdir(tmp_path) == ["done"]


def test_without_renameat2_a_publish_links_and_replaces_nothing(fs, tmp_path, without_renameat2):
    (tmp_path / "ours").write_bytes(b"ours")
    (tmp_path / "theirs").write_bytes(b"theirs")
    with pytest.raises(FileExistsError):
        fs.publish(f"{tmp_path}/ours", f"{tmp_path}/theirs")
    fs.publish(f"{tmp_path}/ours", f"{tmp_path}/free")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "free": b"ours",
        "theirs": b"theirs",
    }


def test_without_links_either_a_publish_is_unsupported(fs, tmp_path, without_renameat2, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "as on FAT")

    monkeypatch.setattr(os, "link", refuse)
    (tmp_path / "a").write_bytes(b"a")
    with pytest.raises(io.UnsupportedOperation):
        fs.publish(f"{tmp_path}/a", f"{tmp_path}/b")
    assert os.listdir(tmp_path) == ["a"]


def test_a_write_syncs_the_file_and_its_folder_and_spares_other_links(fs, tmp_path, monkeypatch):
    (tmp_path / "published").write_bytes(b"old")
    os.link(tmp_path / "published", tmp_path / "private")
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor)))

    fs.write(f"{tmp_path}/private", io.BytesIO(b"newer"))

    assert [status.st_ino for status in synced] == [
        (tmp_path / "private").stat().st_ino,
        tmp_path.stat().st_ino,
    ]
    assert synced[0].st_size == 5
    assert (tmp_path / "published").read_bytes() == b"old"


def test_an_entry_that_vanishes_or_cannot_be_examined_spoils_no_listing(tmp_path, monkeypatch):
    class Unreadable:
        name = "unreadable"

        def stat(self, follow_symlinks):
            raise OSError(errno.EIO, "bad sector")

    class Scan(list):
        def __enter__(self):
            (tmp_path / "gone").unlink()
            return [*self, Unreadable()]

        def __exit__(self, *error):
            pass

    for name in ("gone", "stays"):
        (tmp_path / name).touch()
    scandir = os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda folder: Scan(scandir(folder)))
        listed = locate(tmp_path).filesystem.list(str(tmp_path))
    assert [entry[:2] for entry in listed] == [("stays", "file"), ("unreadable", "unsafe")]
