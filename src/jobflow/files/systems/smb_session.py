"""The filesystem calls on one SMB connection. Paths are `/share/folder/name`.

Most calls open a file, act and close it in one compound request, and so take one round trip.
"""

import errno
import posixpath
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, TypeAlias

from smbprotocol import file_info
from smbprotocol.exceptions import NoMoreFiles, NoSuchFile, SMBException, SMBResponseException
from smbprotocol.file_info import FileAttributes, FileInformationClass
from smbprotocol.header import NtStatus
from smbprotocol.open import (
    CreateDisposition,
    CreateOptions,
    ImpersonationLevel,
    Open,
    ShareAccess,
    SMB2SetInfoRequest,
)
from smbprotocol.open import FilePipePrinterAccessMask as Access
from smbprotocol.tree import TreeConnect

from jobflow.files.systems.failures import os_error
from jobflow.files.systems.streams import Download
from jobflow.files.systems.windows_names import from_windows, to_windows
from jobflow.protocols.filesystem import Entry

#: A message, and the function that reads its answer.
_Request: TypeAlias = tuple[Any, Callable[[Any], Any]]

_BLOCK = 1 << 20
_READERS = ShareAccess.FILE_SHARE_READ
_ALL_BUT_WRITERS = _READERS | ShareAccess.FILE_SHARE_DELETE
_ALL = _ALL_BUT_WRITERS | ShareAccess.FILE_SHARE_WRITE
_ITSELF = CreateOptions.FILE_OPEN_REPARSE_POINT
_FOLDER, _FILE = CreateOptions.FILE_DIRECTORY_FILE, CreateOptions.FILE_NON_DIRECTORY_FILE
#: In a reparse tag, the bit of links and junctions. Deduplicated files have a tag without it.
_NAME_SURROGATE = 0x20000000
_SECONDS_FROM_1601 = 11_644_473_600
_LISTING_CLASS = FileInformationClass.FILE_FULL_DIRECTORY_INFORMATION
# These two are read here, since smbprotocol drops the last digit of a time, and is slow on a long listing.
_OPENED = struct.Struct("<24x Q 16x Q I")  # last written, size, attributes
_LISTED = struct.Struct("<I 20x Q 8x Q 8x I I I")  # next entry, the same three, name's length, reparse tag
_ERRNOS = {
    NtStatus.STATUS_OBJECT_NAME_NOT_FOUND: errno.ENOENT,
    NtStatus.STATUS_OBJECT_PATH_NOT_FOUND: errno.ENOENT,
    NtStatus.STATUS_DELETE_PENDING: errno.ENOENT,
    NtStatus.STATUS_OBJECT_NAME_COLLISION: errno.EEXIST,
    NtStatus.STATUS_NOT_A_DIRECTORY: errno.ENOTDIR,
    NtStatus.STATUS_FILE_IS_A_DIRECTORY: errno.EISDIR,
    NtStatus.STATUS_DIRECTORY_NOT_EMPTY: errno.ENOTEMPTY,
    NtStatus.STATUS_SHARING_VIOLATION: errno.EBUSY,
    NtStatus.STATUS_ACCESS_DENIED: errno.EACCES,
    NtStatus.STATUS_CANNOT_DELETE: errno.EPERM,
    0xC00000D4: errno.EXDEV,  # NOT_SAME_DEVICE
}
#: USER_SESSION_DELETED, NETWORK_SESSION_EXPIRED and NETWORK_NAME_DELETED, which only a new login mends.
_LOGGED_OUT = (0xC0000203, 0xC000035C, 0xC00000C9)


class SmbSession:
    """One logged-in SMB connection, with the file operations that the connection pool calls."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._connection = session.connection
        self._shares: dict[str, Any] = {}

    @property
    def closed(self) -> bool:
        return not self._connection.transport.connected

    def close(self) -> None:
        with suppress(OSError):
            self._connection.transport.close()

    def ping(self) -> None:
        with self._exchange("/"):
            self._connection.echo(self._session.session_id)

    def list(self, folder: str, pattern: str = "*") -> Sequence[Entry]:
        """From the listing alone, so that no entry that is locked or forbidden can stop it."""
        handle = self._handle(folder)
        entries: list[Entry] = []
        with self._exchange(folder):
            self._send(handle, _opening(handle, Access.FILE_READ_DATA, _FOLDER))
            try:
                with suppress(NoMoreFiles, NoSuchFile):
                    while True:
                        query = handle.query_directory(pattern, _LISTING_CLASS, send=False)[0]
                        [answer] = self._send(handle, (query, self._connection.receive))
                        entries += _listed(answer[8:])
            except SMBResponseException:
                handle.close()
                raise
            handle.close()
        return [entry for entry in entries if entry.name not in (".", "..")]

    def stat(self, path: str) -> Entry | None:
        folder, name = posixpath.split(path)
        if not name:
            return Entry("", "folder")
        try:
            written, size, attributes = _OPENED.unpack_from(
                self._act(path, Access.FILE_READ_ATTRIBUTES, _ITSELF)
            )
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            if folder == "/":
                raise
        else:
            if not attributes & FileAttributes.FILE_ATTRIBUTE_REPARSE_POINT:
                return _entry(name, attributes, size, written)
        # Its folder's listing tells what kind of reparse point it is, and describes a file that is forbidden.
        return next(iter(self.list(folder, to_windows(name))), None)

    def download(self, path: str, offset: int) -> Download:
        if not offset:
            # This fails while there is a writer. The handle that reads locks nobody out.
            self._act(path, Access.FILE_READ_DATA, _FILE, sharing=_ALL_BUT_WRITERS)
        handle, block = self._handle(path), min(_BLOCK, self._connection.max_read_size)
        with self._exchange(path):
            self._send(handle, _opening(handle, Access.FILE_READ_DATA, _FILE))

        def read(count: int) -> bytes:
            nonlocal offset
            with self._exchange(path):
                data: bytes = handle.read(offset, min(count, block))
            offset += len(data)
            return data

        def close() -> None:
            with self._exchange(path):
                handle.close()

        return Download(read, close)

    def write(self, path: str, content: BinaryIO) -> None:
        handle, offset, block = self._handle(path), 0, min(_BLOCK, self._connection.max_write_size)
        try:
            with self._exchange(path):
                replacing = CreateDisposition.FILE_OVERWRITE_IF
                self._send(handle, _opening(handle, Access.FILE_WRITE_DATA, _FILE, replacing))
            while chunk := content.read(block):
                with self._exchange(path):
                    if handle.write(chunk, offset) != len(chunk):
                        raise os_error(errno.ENOSPC, path)
                offset += len(chunk)
            with self._exchange(path):
                self._send(handle, handle.flush(send=False), handle.close(send=False))
        except BaseException:
            if handle.connected:
                self.close()  # and the server closes the file
            raise

    def make_folder(self, folder: str) -> None:
        self._act(folder, Access.FILE_READ_ATTRIBUTES, _FOLDER, disposition=CreateDisposition.FILE_CREATE)

    def move(self, source: str, target: str) -> None:
        self._rename(source, target, replace=True)

    def publish(self, source: str, target: str) -> None:
        self._rename(source, target, replace=False)

    def _rename(self, source: str, target: str, *, replace: bool) -> None:
        share, name = _split(target)
        if share != _split(source)[0]:
            raise os_error(errno.EXDEV, source)
        renaming = _information(file_info.FileRenameInformation, replace_if_exists=replace, file_name=name)
        for pause in (0.01, 0.05, None):  # another engine's rename holds the file only for a moment
            try:
                # Sharing it with readers alone, this waits for any writer, and no two can rename it in turn.
                self._act(source, Access.DELETE, _ITSELF, renaming, sharing=_READERS)
                return
            except OSError as error:
                if error.errno != errno.EBUSY or pause is None:
                    raise
                time.sleep(pause)

    def remove(self, path: str) -> None:
        try:
            self._delete(path, _FILE)
        except PermissionError as error:
            if error.errno != errno.EPERM:
                raise
            writable = FileAttributes.FILE_ATTRIBUTE_NORMAL
            self._set(path, file_attributes=writable)
            self._delete(path, _FILE)

    def remove_folder(self, folder: str) -> None:
        self._delete(folder, _FOLDER)

    def _delete(self, path: str, kind: int) -> None:
        deleting = _information(file_info.FileDispositionInformation, delete_pending=True)
        self._act(path, Access.DELETE, kind | _ITSELF, deleting)

    def copy_metadata(self, path: str, like: Entry) -> None:
        if (ticks := round((like.modified + _SECONDS_FROM_1601) * 10**6) * 10) > 0 and like.modified:
            with suppress(PermissionError):
                self._set(path, last_write_time=ticks)

    def _set(self, path: str, **fields: int) -> None:
        self._act(
            path, Access.FILE_WRITE_ATTRIBUTES, _FILE, _information(file_info.FileBasicInformation, **fields)
        )

    def _act(self, path: str, access: int, options: int, *changes: Any, **opening: int) -> bytes:
        """Open, change and close. Gives the answer to the opening."""
        handle = self._handle(path)
        with self._exchange(path):
            setting = ((_setting(handle, change), self._connection.receive) for change in changes)
            first, last = _opening(handle, access, options, **opening), handle.close(send=False)
            return self._send(handle, first, *setting, last)[0]

    def _send(self, handle: Any, *requests: _Request) -> Sequence[bytes]:
        """Gives the answers. It reads them all, so that none is left behind, before it raises a refusal."""
        messages, share, refusals = [message for message, _ in requests], handle.tree_connect, []
        sent = self._connection.send_compound(
            messages, self._session.session_id, share.tree_connect_id, related=len(messages) > 1
        )
        for (_, read), request in zip(requests, sent, strict=True):
            try:
                read(request)
            except SMBResponseException as refusal:
                refusals.append(refusal)
        if refusals:
            raise refusals[0]
        return [request.response["data"].get_value() for request in sent]

    def _handle(self, path: str) -> Any:
        share, name = _split(path)
        if share not in self._shares:
            tree = TreeConnect(self._session, rf"\\{self._connection.server_name}\{share}")
            with self._exchange(f"/{share}"):
                tree.connect(require_secure_negotiate=self._connection.require_signing)
            tree.is_dfs_share = False  # so that paths start at the share, and no referral is followed
            self._shares[share] = tree
        return Open(self._shares[share], name)

    @contextmanager
    def _exchange(self, path: str) -> Iterator[None]:
        try:
            yield
        except SMBResponseException as refusal:
            if code := _ERRNOS.get(refusal.status):
                raise os_error(code, path) from None
            if refusal.status in _LOGGED_OUT:
                self.close()
            raise (ConnectionError if self.closed else OSError)(f"{path!r}: {refusal}") from None
        except BaseException as error:
            has_hung_up = self.closed
            self.close()
            if has_hung_up or isinstance(error, SMBException):
                raise ConnectionError("The server closed the connection") from None
            raise


def _split(path: str) -> tuple[str, str]:
    share, *names = path.lstrip("/").split("/")
    return share.lower(), "\\".join(map(to_windows, names))


def _opening(
    handle: Any,
    access: int,
    options: int,
    disposition: int = CreateDisposition.FILE_OPEN,
    sharing: int = _ALL,
) -> _Request:
    request: _Request = handle.create(
        ImpersonationLevel.Impersonation, access, 0, sharing, disposition, options, send=False
    )
    return request


def _information(kind: Any, **fields: object) -> Any:
    information = kind()
    for name, value in fields.items():
        information[name] = value
    return information


def _setting(handle: Any, information: Any) -> Any:
    return _information(
        SMB2SetInfoRequest,
        info_type=information.INFO_TYPE,
        file_info_class=information.INFO_CLASS,
        file_id=handle.file_id,
        buffer=information,
    )


def _listed(answer: bytes) -> Iterator[Entry]:
    start, step = 0, 1
    while step:
        step, written, size, attributes, length, tag = _LISTED.unpack_from(answer, start)
        raw, start = answer[start + _LISTED.size : start + _LISTED.size + length], start + step
        name = raw.decode("utf-16-le", "replace")
        if name.encode("utf-16-le") != raw:
            yield Entry(name, "unsafe")
        elif attributes & FileAttributes.FILE_ATTRIBUTE_REPARSE_POINT and tag & _NAME_SURROGATE:
            yield Entry(from_windows(name), "link")
        else:
            yield _entry(from_windows(name), attributes, size, written)


def _entry(name: str, attributes: int, size: int, ticks: int) -> Entry:
    if attributes & FileAttributes.FILE_ATTRIBUTE_DIRECTORY:
        return Entry(name, "folder")
    modified = (ticks - _SECONDS_FROM_1601 * 10**7) / 10**7
    return Entry(name, "file", size, modified, f"{size}-{modified}")
