"""The tests that every `FileSystem` must pass."""

import io
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import ClassVar

from jobflow.protocols.filesystem import Entry, FileChangedError, FileSystem


class FileSystemContract:
    """Subclass this in a pytest module, with two fixtures: `filesystem`, and the path of an empty `folder`.

        class TestMyFileSystem(FileSystemContract):
            @pytest.fixture
            def filesystem(self):
                return MyFileSystem()

            @pytest.fixture
            def folder(self, tmp_path):
                return str(tmp_path)

    It needs pytest.
    """

    #: Set this where folders are only prefixes of names, as in an object store.
    folders_are_prefixes: ClassVar[bool] = False
    #: Clear this where `publish` raises `io.UnsupportedOperation`.
    publishes: ClassVar[bool] = True
    #: Clear these where `copy_metadata` cannot set a mode, or an mtime.
    sets_modes: ClassVar[bool] = True
    sets_times: ClassVar[bool] = True
    #: Names that must be taken literally. Several would match `scan1.pdf` if they were patterns.
    awkward_names: ClassVar[tuple[str, ...]] = (
        "scan[1].pdf",
        "scan?.pdf",
        "scan*",
        "scan1.pdf?versionId=1",
        "scan1.pdf#2",
        "scan1.pdf::b",
        "scan%31.pdf",
        " scan1.pdf",
        "scan1.pdf ",
        "-a; b+c & 'd' \"e\"",
        ".hidden",
        "Счёт 請求書 🧾.pdf",
        "n" * 255,
    )

    def test_it_has_every_member_of_the_protocol(self, filesystem: FileSystem) -> None:
        assert isinstance(filesystem, FileSystem)

    def test_a_listing_has_the_files_and_folders_directly_inside(
        self, filesystem: FileSystem, folder: str
    ) -> None:
        filesystem.make_folder(f"{folder}/sub")
        _put(filesystem, f"{folder}/sub/deep.pdf", b"deep")
        _put(filesystem, f"{folder}/a.pdf", b"12345")
        _put(filesystem, f"{folder}/empty", b"")

        listed = sorted(filesystem.list(folder))

        assert [entry[:2] for entry in listed] == [("a.pdf", "file"), ("empty", "file"), ("sub", "folder")]
        assert [entry.size for entry in listed[:2]] == [5, 0]
        assert _stat(filesystem, f"{folder}/sub").kind == "folder"

    def test_list_and_stat_agree(self, filesystem: FileSystem, folder: str) -> None:
        entry = _put(filesystem, f"{folder}/a.pdf", b"content")
        assert entry.fingerprint
        assert list(filesystem.list(folder)) == [entry]

    def test_nothing_is_cached_and_an_emptied_folder_is_empty(
        self, filesystem: FileSystem, folder: str
    ) -> None:
        assert _names(filesystem, folder) == []
        assert filesystem.stat(f"{folder}/a.pdf") is None
        _put(filesystem, f"{folder}/a.pdf", b"a")
        assert _names(filesystem, folder) == ["a.pdf"]
        filesystem.remove(f"{folder}/a.pdf")
        assert _names(filesystem, folder) == []
        assert filesystem.stat(f"{folder}/a.pdf") is None

    def test_a_missing_folder_is_not_found(self, filesystem: FileSystem, folder: str) -> None:
        assert filesystem.stat(f"{folder}/missing/a.pdf") is None
        if self.folders_are_prefixes:
            assert _names(filesystem, f"{folder}/missing") == []
        else:
            with _raises(FileNotFoundError):
                filesystem.list(f"{folder}/missing")

    def test_a_missing_file_is_not_found(self, filesystem: FileSystem, folder: str) -> None:
        with _raises(FileNotFoundError):
            filesystem.open(f"{folder}/missing")
        with _raises(FileNotFoundError):
            filesystem.move(f"{folder}/missing", f"{folder}/b")
        with _raises(FileNotFoundError if self.publishes else io.UnsupportedOperation):
            filesystem.publish(f"{folder}/missing", f"{folder}/b")
        filesystem.remove(f"{folder}/missing")
        assert _names(filesystem, folder) == []

    def test_writing_replaces_the_content_and_the_fingerprint(
        self, filesystem: FileSystem, folder: str
    ) -> None:
        first = _put(filesystem, f"{folder}/a.pdf", b"the first version")
        second = _put(filesystem, f"{folder}/a.pdf", b"the second")
        assert _read(filesystem, f"{folder}/a.pdf") == b"the second"
        assert first.fingerprint != second.fingerprint
        if not filesystem.renames:  # there, the fingerprint is all that tells two files apart
            assert _put(filesystem, f"{folder}/a.pdf", b"THE SECOND").fingerprint != second.fingerprint

    def test_a_file_is_read_in_pieces_and_out_of_order(self, filesystem: FileSystem, folder: str) -> None:
        content = random.Random(0).randbytes(3_000_001)
        _put(filesystem, f"{folder}/a.zip", content)
        with filesystem.open(f"{folder}/a.zip") as file:
            assert file.seekable()
            assert file.read(10) == content[:10]
            file.seek(-22, io.SEEK_END)
            assert (file.tell(), file.read(100), file.read(1)) == (len(content) - 22, content[-22:], b"")
            file.seek(1_000_000)
            assert file.read(1_500_000) == content[1_000_000:2_500_000]
            file.seek(0)
            assert file.read() == content

    def test_an_open_file_holds_up_no_other_call(self, filesystem: FileSystem, folder: str) -> None:
        content = random.Random(0).randbytes(1_000_000)
        _put(filesystem, f"{folder}/a", content)
        with filesystem.open(f"{folder}/a") as first, filesystem.open(f"{folder}/a") as second:
            assert first.read(5) == content[:5]
            assert _names(filesystem, folder) == ["a"]
            filesystem.write(f"{folder}/b", second)
            assert first.read() == content[5:]
        assert _read(filesystem, f"{folder}/b") == content

    def test_a_folder_is_made_once_and_only_in_a_parent(self, filesystem: FileSystem, folder: str) -> None:
        filesystem.make_folder(f"{folder}/sub")
        _put(filesystem, f"{folder}/sub/a.pdf", b"a")
        filesystem.make_folder(f"{folder}/sub")
        assert _names(filesystem, f"{folder}/sub") == ["a.pdf"]
        if not self.folders_are_prefixes:
            with _raises(FileNotFoundError):
                filesystem.make_folder(f"{folder}/unmounted/sub")
            with _raises(FileNotFoundError):
                filesystem.write(f"{folder}/unmounted/a.pdf", io.BytesIO(b"a"))
            with _raises(FileNotFoundError):
                filesystem.move(f"{folder}/sub/a.pdf", f"{folder}/unmounted/a.pdf")
            assert _names(filesystem, folder) == ["sub"]

    def test_a_folder_is_removed_only_when_empty(self, filesystem: FileSystem, folder: str) -> None:
        filesystem.make_folder(f"{folder}/sub")
        _put(filesystem, f"{folder}/sub/a.pdf", b"a")
        assert not filesystem.remove_folder(f"{folder}/sub")
        with suppress(OSError):
            filesystem.remove(f"{folder}/sub")
        assert _read(filesystem, f"{folder}/sub/a.pdf") == b"a"

        filesystem.remove(f"{folder}/sub/a.pdf")
        filesystem.remove_folder(f"{folder}/sub")
        filesystem.remove_folder(f"{folder}/sub")
        assert _names(filesystem, folder) == []

    def test_a_move_takes_the_file_and_a_rename_keeps_its_marks(
        self, filesystem: FileSystem, folder: str
    ) -> None:
        before = _put(filesystem, f"{folder}/a.pdf", b"a")
        filesystem.make_folder(f"{folder}/queue")

        filesystem.move(f"{folder}/a.pdf", f"{folder}/queue/a.pdf", before)

        assert _names(filesystem, folder) == ["queue"]
        assert _read(filesystem, f"{folder}/queue/a.pdf") == b"a"
        if filesystem.renames:
            assert _stat(filesystem, f"{folder}/queue/a.pdf") == before

    def test_an_entry_that_a_move_returns_is_that_of_its_target(
        self, filesystem: FileSystem, folder: str
    ) -> None:
        said = filesystem.move(f"{folder}/a", f"{folder}/b", _put(filesystem, f"{folder}/a", b"a"))
        assert said in (None, _stat(filesystem, f"{folder}/b"))
        if self.publishes:
            said = filesystem.publish(f"{folder}/b", f"{folder}/c")
            assert said in (None, _stat(filesystem, f"{folder}/c"))

    def test_an_empty_file_is_read(self, filesystem: FileSystem, folder: str) -> None:
        _put(filesystem, f"{folder}/a", b"")
        assert _read(filesystem, f"{folder}/a") == b""

    def test_a_version_that_was_not_expected_is_never_lost(self, filesystem: FileSystem, folder: str) -> None:
        expected = _put(filesystem, f"{folder}/a.pdf", b"old")
        _put(filesystem, f"{folder}/a.pdf", b"newer")
        try:
            filesystem.move(f"{folder}/a.pdf", f"{folder}/taken", expected)
        except FileChangedError:
            assert _contents(filesystem, folder) == {"a.pdf": b"newer"}
        else:
            assert filesystem.renames
            assert _contents(filesystem, folder) == {"taken": b"newer"}

    def test_the_same_content_from_another_time_is_another_version(
        self, filesystem: FileSystem, folder: str
    ) -> None:
        entry = _put(filesystem, f"{folder}/a.pdf", b"a")
        if entry.modified and not filesystem.renames:
            earlier = entry._replace(modified=entry.modified - 60)
            with _raises(FileChangedError):
                filesystem.move(f"{folder}/a.pdf", f"{folder}/taken", earlier)
            filesystem.remove(f"{folder}/a.pdf", earlier)
            assert _contents(filesystem, folder) == {"a.pdf": b"a"}
            filesystem.remove(f"{folder}/a.pdf", entry)
            assert _contents(filesystem, folder) == {}

    def test_a_sync_changes_nothing_and_passes_over_what_is_gone(
        self, filesystem: FileSystem, folder: str
    ) -> None:
        entry = _put(filesystem, f"{folder}/a.pdf", b"a")
        paths = [f"{folder}/gone", f"{folder}/gone/a.pdf", f"{folder}/a.pdf/below", f"{folder}/a.pdf", folder]
        filesystem.sync([])
        filesystem.sync(paths)
        filesystem.sync({*paths, *(f"{folder}/{number}" for number in range(100))})
        assert list(filesystem.list(folder)) == [entry]

    def test_a_file_takes_the_mode_and_time_of_an_entry_from_elsewhere_but_no_setuid(
        self, filesystem: FileSystem, folder: str
    ) -> None:
        _put(filesystem, f"{folder}/a.pdf", b"a")

        filesystem.copy_metadata(f"{folder}/a.pdf", Entry("b", "file", 7, 1e9, "7-12345", mode=0o6750))

        entry = _stat(filesystem, f"{folder}/a.pdf")
        assert entry.mode == 0o750 or not self.sets_modes
        assert entry.modified == 1e9 or not self.sets_times
        assert list(filesystem.list(folder)) == [entry]
        assert _read(filesystem, f"{folder}/a.pdf") == b"a"

    def test_an_unknown_mode_or_time_is_left_alone(self, filesystem: FileSystem, folder: str) -> None:
        path = f"{folder}/a.pdf"
        written = _put(filesystem, path, b"a")
        filesystem.copy_metadata(path, Entry("b", "file"))
        assert _stat(filesystem, path) == written
        filesystem.copy_metadata(path, Entry("b", "file", mode=0o600))
        private = _stat(filesystem, path)
        assert private.modified == written.modified
        filesystem.copy_metadata(path, Entry("b", "file", modified=1e9))
        assert _stat(filesystem, path).mode == private.mode

    def test_publishing_replaces_nothing(self, filesystem: FileSystem, folder: str) -> None:
        for name, content in {"ours": b"ours", "twin": b"ours", "theirs": b"theirs"}.items():
            _put(filesystem, f"{folder}/{name}", content)
        for taken in ("theirs", "twin"):
            with _raises(FileExistsError if self.publishes else io.UnsupportedOperation):
                filesystem.publish(f"{folder}/ours", f"{folder}/{taken}")
        assert _contents(filesystem, folder) == {"ours": b"ours", "twin": b"ours", "theirs": b"theirs"}
        if self.publishes:
            filesystem.publish(f"{folder}/ours", f"{folder}/free")
            assert _contents(filesystem, folder) == {"free": b"ours", "twin": b"ours", "theirs": b"theirs"}

    def test_names_are_literal(self, filesystem: FileSystem, folder: str) -> None:
        filesystem.make_folder(f"{folder}/to [1]?")
        _put(filesystem, f"{folder}/scan1.pdf", b"bystander")
        last_step = filesystem.publish if self.publishes else filesystem.move
        for name in self.awkward_names:
            here, there = f"{folder}/{name}", f"{folder}/to [1]?/{name}"
            entry = _put(filesystem, here, ascii(name).encode())
            assert entry.name == name
            assert entry in filesystem.list(folder), name
            filesystem.move(here, there, entry)
            assert _contents(filesystem, f"{folder}/to [1]?") == {name: ascii(name).encode()}
            last_step(there, here)
            filesystem.remove(here)
            assert filesystem.stat(here) is None, name
        assert _contents(filesystem, folder) == {"scan1.pdf": b"bystander"}

    def test_threads_may_share_it(self, filesystem: FileSystem, folder: str) -> None:
        def work(number: int) -> bytes:
            entry = _put(filesystem, f"{folder}/{number}.new", b"%d" % number)
            assert entry in filesystem.list(folder)
            filesystem.move(f"{folder}/{number}.new", f"{folder}/{number}", entry)
            return _read(filesystem, f"{folder}/{number}")

        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(work, range(18))) == [b"%d" % number for number in range(18)]
        assert _names(filesystem, folder) == sorted(map(str, range(18)))

    def test_a_file_that_several_take_is_kept_and_renamed_once(
        self, filesystem: FileSystem, folder: str
    ) -> None:
        entry = _put(filesystem, f"{folder}/a.pdf", b"a")

        def take(number: int) -> None:
            with suppress(FileNotFoundError):
                filesystem.move(f"{folder}/a.pdf", f"{folder}/{number}", entry)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(take, range(4)))
        copies = _contents(filesystem, folder)
        assert "a.pdf" not in copies
        assert set(copies.values()) == {b"a"}
        assert len(copies) == 1 or not filesystem.renames

    def test_a_local_path_if_any_is_the_same_file(self, filesystem: FileSystem, folder: str) -> None:
        _put(filesystem, f"{folder}/a.pdf", b"a")
        path = filesystem.local_path(f"{folder}/a.pdf")
        assert path is None or path.read_bytes() == b"a"

    def test_a_move_replaces_a_file_with_a_local_path(self, filesystem: FileSystem, folder: str) -> None:
        _put(filesystem, f"{folder}/a", b"old")
        if filesystem.local_path(f"{folder}/a") is not None:
            filesystem.move(f"{folder}/b", f"{folder}/a", _put(filesystem, f"{folder}/b", b"new"))
            assert _read(filesystem, f"{folder}/a") == b"new"


@contextmanager
def _raises(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{kind.__name__} was not raised")


def _stat(filesystem: FileSystem, path: str) -> Entry:
    entry = filesystem.stat(path)
    assert entry is not None, f"{path!r} is missing"
    return entry


def _put(filesystem: FileSystem, path: str, content: bytes) -> Entry:
    filesystem.write(path, io.BytesIO(content))
    return _stat(filesystem, path)


def _read(filesystem: FileSystem, path: str) -> bytes:
    with filesystem.open(path) as file:
        return file.read()


def _names(filesystem: FileSystem, folder: str) -> list[str]:
    return sorted(entry.name for entry in filesystem.list(folder))


def _contents(filesystem: FileSystem, folder: str) -> dict[str, bytes]:
    files = [entry.name for entry in filesystem.list(folder) if entry.kind == "file"]
    return {name: _read(filesystem, f"{folder}/{name}") for name in files}
