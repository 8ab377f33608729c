"""The filesystem calls on one SFTP connection."""

import errno
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from stat import S_IFMT
from typing import BinaryIO

import paramiko

from jobflow.files.systems.failures import os_error
from jobflow.files.systems.local import kind_of
from jobflow.files.systems.sftp_wire import Offset, Request, Wire
from jobflow.files.systems.streams import Download
from jobflow.protocols.filesystem import Entry

#: Paths under this one start at the folder in which the account logs in.
HOME = "/~"

_BLOCK = 32_768  # the most that every server must accept
_BLOCKS_AT_ONCE = 32
_READ, _WRITE_ANEW = 0x01, 0x02 | 0x08 | 0x10
_NO_ATTRIBUTES = 0
_HAS_SIZE, _HAS_OWNER, _HAS_MODE, _HAS_TIMES, _HAS_MORE = 1, 2, 4, 8, 1 << 31
_POSIX_RENAME, _FSYNC, _STATVFS = b"posix-rename@openssh.com", b"fsync@openssh.com", b"statvfs@openssh.com"


class SftpSession:
    """One logged-in SFTP connection, with the file operations that the connection pool calls."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    @property
    def closed(self) -> bool:
        return self._wire.closed

    def close(self) -> None:
        self._wire.close()

    def ping(self) -> None:
        try:
            self._wire.ask(".", Request.REALPATH, b".")
        except OSError:
            if self.closed:  # a refusal proves the connection as well as an answer does
                raise

    def list(self, folder: str) -> Sequence[Entry]:
        entries = []
        with self._handle(folder, Request.OPENDIR) as handle:
            while page := self._wire.ask_all(folder, Request.READDIR, [[handle]])[0]:
                for _ in range(page.get_int()):
                    name = page.get_binary().decode(errors="surrogateescape")
                    page.get_binary()  # the line that `ls -l` would print
                    entry = _entry(name, page)
                    if "/" in name or not name:
                        entries.append(Entry(name, "unsafe"))
                    elif name not in (".", ".."):
                        entries.append(entry)
        return entries

    def stat(self, path: str) -> Entry | None:
        try:
            return _entry(posixpath.basename(path), self._wire.ask(path, Request.LSTAT, _sent(path)))
        except FileNotFoundError:
            return None

    def download(self, path: str, offset: int) -> Download:
        handle = self._wire.ask(path, Request.OPEN, _sent(path), _READ, _NO_ATTRIBUTES).get_binary()
        block = _BLOCK

        def read(count: int) -> bytes:
            nonlocal offset, block
            sizes = {
                start: min(block, offset + count - start) for start in range(offset, offset + count, block)
            }
            asked = [(handle, Offset(start), size) for start, size in sizes.items()][:_BLOCKS_AT_ONCE]
            parts = []
            for (_, _, size), answer in zip(
                asked, self._wire.ask_all(path, Request.READ, asked), strict=True
            ):
                parts.append(part := answer.get_binary()[:size] if answer else b"")
                offset += len(part)
                if len(part) < size:  # the later parts would leave a gap
                    block = len(part) or block
                    break
            return b"".join(parts)

        return Download(read, lambda: self._release(path, handle))

    def write(self, path: str, content: BinaryIO) -> None:
        with suppress(FileNotFoundError, PermissionError):
            self.remove(path)  # it may be a second link to a published file
        with self._handle(path, Request.OPEN, _WRITE_ANEW, _NO_ATTRIBUTES) as handle:
            offset = 0
            while chunk := content.read(_BLOCK * _BLOCKS_AT_ONCE):
                starts = range(0, len(chunk), _BLOCK)
                blocks = [(handle, Offset(offset + start), chunk[start : start + _BLOCK]) for start in starts]
                self._wire.ask_all(path, Request.WRITE, blocks)
                offset += len(chunk)
            if _FSYNC in self._wire.extensions:
                self._wire.ask(path, Request.EXTENDED, _FSYNC, handle)

    def make_folder(self, folder: str) -> None:
        self._wire.ask(folder, Request.MKDIR, _sent(folder), _NO_ATTRIBUTES)

    def move(self, source: str, target: str) -> None:
        with self._explaining_rename(source, target):
            # OpenSSH's plain rename is a link and an unlink, and a new upload could land between them.
            if _POSIX_RENAME in self._wire.extensions:
                self._wire.ask(source, Request.EXTENDED, _POSIX_RENAME, _sent(source), _sent(target))
            else:
                self._wire.ask(source, Request.RENAME, _sent(source), _sent(target))

    def publish(self, source: str, target: str) -> None:
        # By the protocol, a plain rename never replaces. Looking first helps on a server where it does.
        if self.stat(target):
            raise os_error(errno.EEXIST, target) if self.stat(source) else os_error(errno.ENOENT, source)
        with self._explaining_rename(source, target):
            self._wire.ask(source, Request.RENAME, _sent(source), _sent(target))

    def remove(self, path: str) -> None:
        self._wire.ask(path, Request.REMOVE, _sent(path))

    def remove_folder(self, folder: str) -> None:
        self._wire.ask(folder, Request.RMDIR, _sent(folder))

    def copy_metadata(self, path: str, like: Entry) -> None:
        # Two requests, as a server may refuse one and allow the other.
        if 0 < like.modified < 1 << 32:
            self._set(path, _HAS_TIMES, int(like.modified), int(like.modified))
        if mode := like.mode & 0o777:
            self._set(path, _HAS_MODE, mode)

    def _set(self, path: str, *attributes: int) -> None:
        try:
            self._wire.ask(path, Request.SETSTAT, _sent(path), *attributes)
        except OSError as error:
            if self.closed or isinstance(error, FileNotFoundError):  # any other answer is a refusal
                raise

    @contextmanager
    def _explaining_rename(self, source: str, target: str) -> Iterator[None]:
        """Find out what a bare "Failure" meant."""
        try:
            yield
        except OSError as error:
            if self.closed or error.errno:
                raise
            if not self.stat(source):
                raise os_error(errno.ENOENT, source) from None
            if self.stat(target):
                raise os_error(errno.EEXIST, target) from None
            if _STATVFS in self._wire.extensions and self._device(source) != self._device(target):
                raise os_error(errno.EXDEV, source) from None
            raise

    def _device(self, path: str) -> int:
        figures = self._wire.ask(path, Request.EXTENDED, _STATVFS, _sent(posixpath.dirname(path)))
        figures.get_bytes(8 * 8)  # block and inode counts come before f_fsid
        return figures.get_int64()

    @contextmanager
    def _handle(self, path: str, request: Request, *fields: int) -> Iterator[bytes]:
        handle = self._wire.ask(path, request, _sent(path), *fields).get_binary()
        try:
            yield handle
        finally:
            self._release(path, handle)

    def _release(self, path: str, handle: bytes) -> None:
        if not self.closed:
            self._wire.ask(path, Request.CLOSE, handle)


def _sent(path: str) -> bytes:
    if f"{path}/".startswith(f"{HOME}/"):
        path = path.removeprefix(HOME).lstrip("/") or "."
    return path.encode(errors="surrogateescape")


def _entry(name: str, attributes: paramiko.Message) -> Entry:
    present = attributes.get_int()
    size = attributes.get_int64() if present & _HAS_SIZE else 0
    if present & _HAS_OWNER:
        attributes.get_bytes(8)
    mode = attributes.get_int() if present & _HAS_MODE else 0
    _, modified = (attributes.get_int(), attributes.get_int()) if present & _HAS_TIMES else (0, 0)
    for _ in range(2 * attributes.get_int() if present & _HAS_MORE else 0):
        attributes.get_binary()
    # Some servers send permissions without a type for their files.
    kind = kind_of(mode) if S_IFMT(mode) else "file"
    return Entry(name, kind, size, float(modified), f"{size}-{modified}", mode=mode & 0o777)
