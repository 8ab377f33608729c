"""The file objects that handlers and readiness rules get."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO, Self

from jobflow.files.listing import walk
from jobflow.files.names import escaped, fitted
from jobflow.files.systems.local import CHUNK, LocalFileSystem, as_path
from jobflow.files.systems.syscalls import WINDOWS
from jobflow.files.systems.writers import has_writer
from jobflow.model.files import File
from jobflow.model.fileset import FileSet
from jobflow.protocols.filesystem import FileSystem
from jobflow.protocols.store import Record


class LocalPath(type(Path())):  # type: ignore[misc]
    """A path that also works in a `with` block, at whose end a temporary copy is removed."""

    remove: Callable[[], object] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.remove is not None:
            self.remove()


def _discard(copy: Path) -> None:
    with suppress(PermissionError):  # it is still open on Windows, and goes with its folder
        copy.unlink(missing_ok=True)


class StoredFile:
    """A file at a known path. A temporary copy of it lasts until `copies` is closed, if that is given."""

    def __init__(
        self,
        filesystem: FileSystem,
        path: str,
        relative_path: str,
        size: int,
        copies: ExitStack | None = None,
    ) -> None:
        self._where = filesystem, path
        self._copies = copies
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self.relative_path = relative_path
        self.size = size
        #: Whether a path was given out, beside which a handler may have written.
        self.is_lent = False

    @property
    def name(self) -> str:
        return self.relative_path.rpartition("/")[2]

    def _locate(self) -> tuple[FileSystem, str]:
        return self._where

    def open(self) -> BinaryIO:
        filesystem, path = self._locate()
        return filesystem.open(path)

    def read_bytes(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def local_path(self) -> Path:
        (filesystem, path), self.is_lent = self._locate(), True
        if (on_disk := filesystem.local_path(path)) is not None:
            return LocalPath(on_disk)
        if self._scratch is None or not Path(self._scratch.name).exists():
            # Windows cannot delete a copy that a handler has left open.
            self._scratch = tempfile.TemporaryDirectory(prefix="jobflow-", ignore_cleanup_errors=WINDOWS)
            if self._copies is not None:
                self._copies.enter_context(self._scratch)
        copy = LocalPath(as_path(f"{self._scratch.name}/{self._name_of_copy}"))
        # In an attempt, what was written beside the copy is still to be collected.
        copy.remove = self._scratch.cleanup if self._copies is None else lambda: _discard(copy)
        if not copy.exists():
            self._download(copy)
        return copy

    @property
    def _name_of_copy(self) -> str:
        return fitted(escaped(self.name) if WINDOWS else self.name)

    def _download(self, copy: Path) -> None:
        try:
            with self.open() as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target, CHUNK)
        except BaseException:
            copy.unlink(missing_ok=True)
            raise

    def written_beside_copy(self) -> Iterator[tuple[str, Path]]:
        """The relative path and the real one of each file that a handler left beside the temporary copy."""
        if self._scratch is not None and Path(self._scratch.name).exists():
            for entry in walk(LocalFileSystem(), self._scratch.name, lambda _: True):
                if entry.kind == "file" and entry.name != self._name_of_copy:
                    yield entry.name, as_path(f"{self._scratch.name}/{entry.name}")

    def __repr__(self) -> str:
        return f"<File {self.relative_path!r}>"


class HashedFile(StoredFile):
    """A file that notes its digest when it is read whole, so that filing need not read it again."""

    _digest: str | None = None

    @property
    def digest(self) -> str | None:
        """None once its real path has been lent, since a tool may edit it and keep its size and mtime."""
        return None if self.is_lent and self._scratch is None else self._digest

    def read_bytes(self) -> bytes:
        if len(content := super().read_bytes()) == self.size:
            self._digest = hashlib.sha256(content).hexdigest()
        return content

    def _download(self, copy: Path) -> None:
        super()._download(copy)
        if copy.stat().st_size == self.size:
            with copy.open("rb") as content:
                self._digest = hashlib.file_digest(content, "sha256").hexdigest()


def with_digests(record: Record, inputs: Iterable[File]) -> Record:
    """For an item whose last step has just had these inputs."""
    digests = {f.relative_path: f.digest for f in inputs if isinstance(f, HashedFile) and f.digest}
    if not digests:
        return record
    files = FileSet.of(record)
    refs = tuple([ref._replace(digest=digests.get(ref.name)) for ref in files.refs])
    return record._replace(files=files._replace(refs=refs).encode())


class MovedFile(StoredFile):
    """A file that no attempt holds in place. It is looked for each time that it is opened."""

    def __init__(self, stored: StoredFile, locate: Callable[[], tuple[FileSystem, str]]) -> None:
        super().__init__(*stored._where, stored.relative_path, stored.size, stored._copies)
        self._find = locate

    def _locate(self) -> tuple[FileSystem, str]:
        return self._find()

    def open(self) -> BinaryIO:
        for _ in range(2):
            with suppress(FileNotFoundError):  # it may move on between the look and the opening
                return super().open()
        return super().open()


class Candidate(StoredFile):
    """A file that a readiness rule is asked about."""

    unchanged_for = timedelta(0)

    def has_writer(self) -> bool:
        """Whether a process is known to have it open for writing."""
        filesystem, path = self._where
        return (on_disk := filesystem.local_path(path)) is not None and has_writer(on_disk)
