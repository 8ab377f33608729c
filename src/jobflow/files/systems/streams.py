"""Reading files as streams: a seekable file over downloads that only run forward, and a file's hash."""

import errno
import hashlib
import io
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from jobflow.files.systems.local import CHUNK
from jobflow.protocols.filesystem import FileSystem

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# Each read may be a round trip. The first after a seek is smaller, since it is often a mere look at a header.
_FIRST_READ, _LARGEST_READ = 1 << 18, 1 << 20


class Download(NamedTuple):
    """A transfer in progress, which can only be read forward or closed."""

    read: Callable[[int], bytes]  # up to so many bytes; none at the end
    close: Callable[[], None]


def reader(start: Callable[[int], Download], size: int) -> BinaryIO:
    """A file of `size` bytes. `start(offset)` begins a download, and raises if the file has changed."""
    if size > _FIRST_READ:
        return io.BufferedReader(_Reader(start, size), _LARGEST_READ)
    with _Reader(start, size) as small:  # at once, so that no seek costs another download
        return io.BytesIO(small.readall())


class _Reader(io.RawIOBase):
    """A raw file that serves a seek by starting a new download at that offset."""

    _download: Download | None = None

    def __init__(self, start: Callable[[int], Download], size: int) -> None:
        self._start = start
        self._size = size
        self._position = self._sought = 0
        self._download = start(0)  # started at once, so that errors are raised by `open`

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Cannot seek to before the start of a file")
        if position != self._position:
            self._stop()
            self._position = self._sought = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = self._read(min(len(view), _FIRST_READ if self._position == self._sought else _LARGEST_READ))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._read(_LARGEST_READ), b""))

    def close(self) -> None:
        self._stop()
        super().close()

    def _read(self, count: int) -> bytes:
        count = min(count, self._size - self._position)
        if count <= 0:
            return b""
        if self._download:
            try:
                return self._next(self._download, count)
            except TimeoutError:
                raise
            except OSError:
                pass  # servers drop a download while a handler thinks, so take it up again
        self._download = self._start(self._position)
        return self._next(self._download, count)

    def _next(self, download: Download, count: int) -> bytes:
        try:
            data = download.read(count)
            if not data:
                raise OSError(f"The download ended after {self._position} of {self._size} bytes")
        except OSError:
            self._stop()
            raise
        self._position += len(data)
        return data

    def _stop(self) -> None:
        download, self._download = self._download, None
        if download:
            with suppress(OSError):  # nothing that was read depends on it
                download.close()


def content_hash(filesystem: FileSystem, path: str) -> bytes:
    """A file's SHA-256."""
    content = hashlib.sha256()
    with filesystem.open(path) as stream:
        while chunk := stream.read(CHUNK):
            content.update(chunk)
    return content.digest()
