"""The filesystem calls on one FTP connection."""

import errno
import ftplib
import io
import posixpath
import re
import socket
import ssl
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

from jobflow.files.systems import ftp_listings
from jobflow.files.systems.failures import os_error
from jobflow.files.systems.streams import Download
from jobflow.protocols.filesystem import Entry
from jobflow.values.times import from_timestamp

#: ftplib passes every byte through in this encoding, so one odd name cannot fail a listing.
WIRE_ENCODING = "latin-1"

_BLOCK = 1 << 16
_SAYS_ABSENT = re.compile(
    r"5\d\d[ -](.*: )?(no such file or directory|the system cannot find the \w+ specified)\W*", re.I
)
#: How vsftpd, Pure-FTPd and ProFTPD say that they found no plain file, whatever the reason.
_SAYS_NO_FILE = re.compile(r"could not get file size|can't check for file existence|cannot be listed", re.I)
#: vsftpd answers no download of a file while it is being uploaded. After these seconds that is assumed.
_LOCK_WAIT = 1
# What a server may have put for a byte that it could not decode, or may trim or read as a separator.
_DOUBTFUL_NAME = re.compile(r"[?\\\ufffd\udc80-\udcff]|^\s|\s$")


def on_wire(text: str, encoding: str) -> str:
    return text.encode(encoding, "surrogateescape").decode(WIRE_ENCODING)


class _RefusedError(OSError):
    """A 5xx reply. It may mean that a path is missing, or that we may not touch it."""


class FtpSession:
    """One logged-in FTP connection, with the file operations that the connection pool calls."""

    def __init__(self, ftp: ftplib.FTP, encoding: str) -> None:
        self.closed = False
        self._ftp = ftp
        self._encoding = encoding
        features = ""
        with suppress(_RefusedError):
            features = self._command("FEAT").upper()
        if "UTF8" in features and encoding.lower().replace("-", "") == "utf8":
            with suppress(_RefusedError):
                self._command("OPTS UTF8 ON")
        self._has_facts = "MLST" in features
        self._sets_times = "MFMT" in features
        self._lock_wait: float | None = None
        with suppress(_RefusedError):
            began = time.monotonic()
            if not self._has_facts and "vsFTPd" in self._command("STAT"):
                self._lock_wait = _LOCK_WAIT + 10 * (time.monotonic() - began)
        self._command("TYPE I")

    def close(self) -> None:
        self.closed = True
        with suppress(OSError):
            self._ftp.close()

    def ping(self) -> None:
        with suppress(_RefusedError):
            self._command("NOOP")

    def list(self, folder: str) -> Sequence[Entry]:
        with self._explaining(folder):
            entries = self._listing(folder)
        if not self._has_facts:
            entries = [self._dated(folder, entry) if entry.kind == "file" else entry for entry in entries]
        elif entries:
            # MLSD may describe a link as its target, and a FIFO as a file. LIST tells.
            with suppress(_RefusedError, ValueError):
                odd = {entry.name: entry for entry in self._columns() if entry.kind in ("link", "other")}
                entries = [odd.get(entry.name, entry) for entry in entries]
        counts = Counter(entry.name for entry in entries)
        return [
            entry
            if counts[entry.name] == 1 and self._is_addressable(folder, entry)
            else Entry(entry.name, "unsafe")
            for entry in {entry.name: entry for entry in entries}.values()
        ]

    def stat(self, path: str) -> Entry | None:
        folder, name = posixpath.split(path)
        if not name:
            return Entry("", "folder")
        try:
            return self._described(path)._replace(name=name)
        except _RefusedError as refusal:
            if _SAYS_ABSENT.fullmatch(str(refusal)):
                return None
            if _SAYS_NO_FILE.search(str(refusal)):  # an archive may be far too large to list for each name
                if self._can_enter(path):
                    return Entry(name, "folder")
                if self._can_enter(folder):
                    return None
        # Only the folder's listing can tell a missing file from a forbidden one.
        try:
            with self._explaining(folder):
                entry = next((entry for entry in self._listing(folder) if entry.name == name), None)
        except FileNotFoundError:
            return None
        return self._dated(folder, entry) if entry and entry.kind == "file" and not self._has_facts else entry

    def _can_enter(self, folder: str) -> bool:
        with suppress(_RefusedError):
            return bool(self._command("CWD", folder))
        return False

    @contextmanager
    def _unless_locked(self, path: str) -> Iterator[None]:
        assert self._ftp.sock is not None
        sock, usual = self._ftp.sock, self._ftp.sock.gettimeout()
        sock.settimeout(self._lock_wait or usual)
        try:
            yield
        except TimeoutError:
            if self._lock_wait is None:
                raise
            raise os_error(errno.EBUSY, path) from None
        finally:
            sock.settimeout(usual)

    def download(self, path: str, offset: int) -> Download:
        with self._explaining(path), self._exchange(), self._unless_locked(path):
            data = self._ftp.transfercmd(f"RETR {self._sent(path)}", offset or None)

        def read(count: int) -> bytes:
            try:
                with self._exchange():
                    return data.recv(count)
            finally:
                if self.closed:
                    data.close()

        def close() -> None:
            # The reader counts the bytes, so the reply adds nothing. After an early close it is an error.
            with self._exchange(), suppress(ftplib.error_temp, ftplib.error_perm):
                data.close()
                self._ftp.getresp()

        return Download(read, close)

    def write(self, path: str, content: BinaryIO) -> None:
        with self._explaining(posixpath.dirname(path)), self._exchange():
            with self._ftp.transfercmd(f"STOR {self._sent(path)}") as data:
                while chunk := content.read(_BLOCK):
                    data.sendall(chunk)
                _finish_tls(data)
            self._ftp.voidresp()

    def make_folder(self, folder: str) -> None:
        self._command("MKD", folder)

    def move(self, source: str, target: str) -> None:
        self._sent(target)
        with self._explaining(source, posixpath.dirname(target)):
            self._command("RNFR", source)
            self._command("RNTO", target)

    def publish(self, source: str, target: str) -> None:
        raise io.UnsupportedOperation("FTP cannot rename a file without the risk of replacing one")

    def remove(self, path: str) -> None:
        with self._explaining(path):
            self._command("DELE", path)

    def remove_folder(self, folder: str) -> None:
        self._command("RMD", folder)

    def copy_metadata(self, path: str, like: Entry) -> None:
        if like.modified and self._sets_times:  # FTP has no standard command for a mode
            with suppress(_RefusedError, OverflowError, ValueError):
                self._command(f"MFMT {from_timestamp(like.modified):%Y%m%d%H%M%S}", path)

    def _listing(self, folder: str) -> Sequence[Entry]:
        # Given a path, LIST would take it as a pattern, and list a missing folder as empty.
        self._command("CWD", folder)
        if self._has_facts:
            return ftp_listings.parse(self._text("MLSD"), ftp_listings.from_facts)
        return self._columns()

    def _columns(self) -> Sequence[Entry]:
        try:
            text = self._text("LIST -a")  # or names that start with a dot are hidden
        except _RefusedError:
            text = self._text("LIST")
        return ftp_listings.parse(text, ftp_listings.from_columns)

    def _text(self, command: str) -> str:
        with self._exchange():
            with self._ftp.transfercmd(command) as data:
                content = b"".join(iter(lambda: data.recv(_BLOCK), b""))
                _finish_tls(data)
            verdict = self._ftp.voidresp()
        if "truncated" in verdict.lower():  # as by Pure-FTPd, at 10,000 names
            raise OSError(f"The server has cut its listing short. Raise its limit. It says: {verdict}")
        if "failed to open" in verdict.lower():  # how vsftpd ends its empty listing of a forbidden folder
            raise _RefusedError(verdict)
        return content.decode(self._encoding, "surrogateescape")

    def _described(self, path: str) -> Entry:
        """What the server says of one path, under the name that it gives."""
        name = posixpath.basename(path)
        if not self._has_facts:
            size = int(self._command("SIZE", path).split()[1])
            return ftp_listings.file_entry(name, size, self._time(path))
        reply = self._command("MLST", path)
        for line in reply.split("\n")[1:]:
            if entry := ftp_listings.from_facts(line.removeprefix(" ")):
                return entry._replace(name=posixpath.basename(entry.name))
        raise _RefusedError(reply)

    def _dated(self, folder: str, entry: Entry) -> Entry:
        return ftp_listings.file_entry(entry.name, entry.size, self._time(posixpath.join(folder, entry.name)))

    def _time(self, path: str) -> str:
        with suppress(_RefusedError):
            return self._command("MDTM", path).split()[1]
        return ""

    def _is_addressable(self, folder: str, entry: Entry) -> bool:
        if entry.kind != "file" or not _DOUBTFUL_NAME.search(entry.name):
            return True
        try:
            return self._described(posixpath.join(folder, entry.name)).name == entry.name
        except _RefusedError:
            return False

    def _sent(self, path: str) -> str:
        if not re.search(r"[\r\n\0]", path):
            with suppress(UnicodeEncodeError):
                return on_wire(path, self._encoding)
        raise OSError(errno.EINVAL, "FTP cannot carry this name", path)

    def _command(self, verb: str, path: str | None = None) -> str:
        line = verb if path is None else f"{verb} {self._sent(path)}"
        with self._exchange():
            return self._ftp.sendcmd(line).encode(WIRE_ENCODING).decode(self._encoding, "surrogateescape")

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        try:
            yield
        except ftplib.error_perm as refusal:
            raise _RefusedError(str(refusal)) from None
        except BaseException as error:
            # Some servers answer 450 where others say 550. Every other trouble may have left a reply unread.
            if isinstance(error, ftplib.error_temp) and str(error).startswith("450"):
                raise _RefusedError(str(error)) from None
            self.close()
            if isinstance(error, EOFError):
                raise ConnectionError("The server closed the connection") from None
            raise

    @contextmanager
    def _explaining(self, *needed: str) -> Iterator[None]:
        """Turn a refusal into `FileNotFoundError`, if one of the paths is proven to be missing."""
        try:
            yield
        except _RefusedError as refusal:
            for path in needed:
                if self.stat(path) is None:
                    raise os_error(errno.ENOENT, path) from None
            if "cross-device" in str(refusal).lower():
                raise os_error(errno.EXDEV, needed[0]) from None
            raise OSError(f"The server refused {needed[0]!r}: {refusal}") from None


def _finish_tls(data: socket.socket) -> None:
    """Tell the server that the data is whole. Some just hang up in answer, and the reply then decides."""
    if isinstance(data, ssl.SSLSocket):
        with suppress(ssl.SSLError, ConnectionError):
            data.unwrap()
