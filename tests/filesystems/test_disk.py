import errno
import io
import os
import tempfile

import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from jobflow.files.systems import local, locate, syscalls
from jobflow.protocols.filesystem import Entry


class Subclass(LocalFileSystem):
    cachable = False


@pytest.fixture(params=["path", "subclass", "wrapper"])
def fs(request):
    injected = {"path": None, "subclass": Subclass(), "wrapper": DirFileSystem("/", Subclass())}
    return locate("/", injected[request.param]).filesystem


@pytest.fixture
def without_renameat2(monkeypatch):
    monkeypatch.setattr(local, "linux_call", lambda name: failing(errno.EINVAL))


def failing(code):
    def call(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return call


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


@pytest.mark.parametrize("code", [errno.EPERM, errno.EIO], ids=["FAT", "rclone"])
def test_without_links_either_a_publish_is_unsupported(fs, tmp_path, without_renameat2, monkeypatch, code):
    monkeypatch.setattr(os, "link", failing(code))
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


@pytest.mark.parametrize(
    "nanoseconds", [1_700_000_000_123_456_789, 4_000_000_000_999_999_999, -1_234_567_891]
)
def test_a_copy_gets_the_mode_and_the_mtime_to_the_nanosecond(fs, tmp_path, nanoseconds):
    for name in ("original", "copy"):
        (tmp_path / name).write_bytes(b"a")
    (tmp_path / "original").chmod(0o6551)
    os.utime(tmp_path / "original", ns=(0, nanoseconds))

    fs.copy_metadata(f"{tmp_path}/copy", local.LocalFileSystem().stat(f"{tmp_path}/original"))

    status = (tmp_path / "copy").stat()
    assert (status.st_mode & 0o7777, status.st_mtime_ns) == (0o551, nanoseconds)
    assert fs.stat(f"{tmp_path}/copy").fingerprint == fs.stat(f"{tmp_path}/original").fingerprint


@pytest.mark.parametrize("fingerprint", ["", "1-1000000000", "1-20010909014640", "12345", "9f86d081-2"])
def test_the_fingerprint_of_another_backend_is_not_taken_for_a_time(fs, tmp_path, fingerprint):
    (tmp_path / "a").touch()
    fs.copy_metadata(f"{tmp_path}/a", Entry("a", "file", 1, 1e9 + 0.5, fingerprint))
    assert (tmp_path / "a").stat().st_mtime_ns == 1_000_000_000_500_000_000


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP, errno.EACCES])
@pytest.mark.parametrize(("refused", "expected"), [("chmod", (False, True)), ("utime", (True, False))])
def test_a_share_that_refuses_the_mode_or_the_time_still_gets_the_other(
    fs, tmp_path, monkeypatch, code, refused, expected
):
    (tmp_path / "a").touch()
    monkeypatch.setattr(os, refused, failing(code))
    fs.copy_metadata(f"{tmp_path}/a", Entry("a", "file", modified=1e9, mode=0o700))
    entry = fs.stat(f"{tmp_path}/a")
    assert (entry.mode == 0o700, entry.modified == 1e9) == expected


def test_a_failing_disk_is_not_taken_for_a_refusal(fs, tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    monkeypatch.setattr(os, "chmod", failing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        fs.copy_metadata(f"{tmp_path}/a", Entry("a", "file", mode=0o700))


def test_metadata_is_not_copied_through_a_link(fs, tmp_path):
    (tmp_path / "theirs").touch(0o600)
    (tmp_path / "link").symlink_to("theirs")
    with pytest.raises(OSError, match="Not a regular file"):
        fs.copy_metadata(f"{tmp_path}/link", Entry("a", "file", mode=0o777))
    assert fs.stat(f"{tmp_path}/theirs").mode == 0o600


@pytest.mark.parametrize("by_link", [False, True])
def test_a_file_goes_down_three_thousand_folders_and_back(tmp_path, nest, request, by_link):
    if by_link:
        request.getfixturevalue("without_renameat2")
    fs, deep = local.LocalFileSystem(), nest(["dir"] * 3_000)
    descriptors = len(os.listdir("/dev/fd"))
    (tmp_path / "a").write_bytes(b"a")

    fs.move(f"{tmp_path}/a", f"{deep}/a")
    fs.publish(f"{deep}/a", f"{deep}/b")
    assert [entry.name for entry in fs.list(deep)] == ["b"]
    fs.publish(f"{deep}/b", f"{tmp_path}/c")

    assert (tmp_path / "c").read_bytes() == b"a"
    with pytest.raises(FileNotFoundError) as caught:
        fs.open(f"{deep}/b")
    assert caught.value.filename == f"{deep}/b"
    assert fs.remove_folder(deep)
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_a_local_path_is_given_up_to_the_very_length_that_can_be_opened(tmp_path, nest):
    fs = local.LocalFileSystem()
    folder = nest(["é" * 50] * ((syscalls.PATH_MAX - len(bytes(tmp_path)) - 20) // 101))
    longest = f"{folder}/" + "a" * (syscalls.PATH_MAX - len(folder.encode()) - 2)
    for path in (longest, f"{longest}a", f"{longest}aa"):
        fs.make_folder(path)
        fs.write(f"{path}/a", io.BytesIO(b"a"))
        assert [entry.name for entry in fs.list(f"{path}/")] == ["a"]
    assert fs.local_path(longest).is_dir()
    assert fs.local_path(f"{longest}a") is None


@pytest.mark.parametrize("depth", [0, 30])
@pytest.mark.parametrize("length", [256, 5_000])
def test_a_single_name_that_is_too_long_stays_an_error(nest, depth, length):
    fs, folder = local.LocalFileSystem(), nest(["d" * 200] * depth)
    fs.write(f"{folder}/a", io.BytesIO(b"a"))
    path = f"{folder}/{'n' * length}"
    for call, *arguments in [
        (fs.stat, path),
        (fs.make_folder, path),
        (fs.write, path, io.BytesIO()),
        (fs.move, f"{folder}/a", path),
        (fs.publish, f"{folder}/a", path),
    ]:
        with pytest.raises(OSError, match="too long"):
            call(*arguments)
    assert [entry.name for entry in fs.list(folder)] == ["a"]


def test_a_deep_name_spelled_in_two_ways_is_not_taken_for_two_links(tmp_path, nest):
    fs, deep = local.LocalFileSystem(), nest(["d" * 200] * 30)
    (tmp_path / "a").write_bytes(b"a")
    os.link(tmp_path / "a", tmp_path / "twin")
    (tmp_path / "here").symlink_to(".")
    for name in ("a", "here"):
        fs.move(f"{tmp_path}/{name}", f"{deep}/{name}")
    with pytest.raises(FileExistsError):
        fs.publish(f"{deep}/a", f"{deep}/here/a")
    assert fs.stat(f"{deep}/a")
