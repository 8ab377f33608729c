"""The file objects that handlers and readiness rules get."""

import shutil
import tempfile
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO, Self

from jobflow.core.filesystem import FileSystem
from jobflow.files.names import fitted
from jobflow.files.systems.local import LocalFileSystem


class LocalPath(type(Path())):  # type: ignore[misc]
    """A path that also works in a `with` block, at whose end a temporary copy is removed."""

    scratch: tempfile.TemporaryDirectory[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.scratch is not None:
            self.scratch.cleanup()


class StoredFile:
    def __init__(
        self,
        filesystem: FileSystem,
        path: str,
        relative_path: str,
        size: int,
        cleanup: ExitStack | None = None,
    ) -> None:
        self._filesystem = filesystem
        self._path = path
        self._cleanup = cleanup
        self._copy: Path | None = None
        self.relative_path = relative_path
        self.size = size

    @property
    def name(self) -> str:
        return self.relative_path.rpartition("/")[2]

    def open(self) -> BinaryIO:
        return self._filesystem.open(self._path)

    def read_bytes(self) -> bytes:
        if type(self._filesystem) is LocalFileSystem:  # a subclass may open files its own way
            return self._filesystem.read_bytes(self._path)
        with self.open() as stream:
            return stream.read()

    def local_path(self) -> Path:
        if (path := self._filesystem.local_path(self._path)) is not None:
            return LocalPath(path)
        if self._copy is None or not self._copy.exists():
            self._copy = self._download()
        return self._copy

    def _download(self) -> Path:
        scratch = tempfile.TemporaryDirectory(prefix="jobflow-")
        copy = LocalPath(scratch.name, fitted(self.name))
        copy.scratch = scratch
        if self._cleanup is not None:
            self._cleanup.enter_context(scratch)
        with self.open() as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target, 1024 * 1024)
        return copy

    def __repr__(self) -> str:
        return f"<File {self.relative_path!r}>"


class Candidate(StoredFile):
    """A file that a readiness rule is asked about."""

    unchanged_for = timedelta(0)
