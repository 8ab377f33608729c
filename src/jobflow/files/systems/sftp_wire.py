"""SFTP version 3 packets on an SSH channel.

paramiko's own client fails a whole listing on one name that is not UTF-8, hides status codes, and
prefetches without a bound.
"""

import errno
import itertools
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum

import paramiko

from jobflow.files.systems.failures import os_error

_LARGEST_PACKET = 1 << 22
_INIT, _VERSION, _STATUS = 1, 2, 101
_OK, _END, _NO_SUCH_FILE, _PERMISSION_DENIED = range(4)


class Request(IntEnum):
    """The packet types of the SFTP requests that are used here."""

    OPEN = 3
    CLOSE = 4
    READ = 5
    WRITE = 6
    LSTAT = 7
    SETSTAT = 9
    OPENDIR = 11
    READDIR = 12
    REMOVE = 13
    MKDIR = 14
    RMDIR = 15
    REALPATH = 16
    RENAME = 18
    EXTENDED = 200


class Offset(int):
    """A number that is sent in 64 bits, where others take 32."""


Field = bytes | int


@contextmanager
def deadline(seconds: float, hang_up: Callable[[], None]) -> Iterator[None]:
    """End a wait that has no timeout of its own, by closing the connection under it."""
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        hang_up()

    timer = threading.Timer(seconds, expire)
    timer.daemon = True
    timer.start()
    try:
        yield
    except Exception:
        if expired.is_set():
            raise TimeoutError(f"no answer in {seconds:g} s") from None
        raise
    finally:
        timer.cancel()


class Wire:
    """Sends SFTP requests on an SSH channel and matches the answers to them, within a timeout."""

    def __init__(self, channel: paramiko.Channel, hang_up: Callable[[], None], timeout: float) -> None:
        self.closed = False
        self._channel = channel
        self._hang_up = hang_up
        self._timeout = timeout
        self._numbers = itertools.cycle(range(1 << 16))
        channel.settimeout(timeout)
        channel.sendall(_packet(_INIT, [3]))
        kind, version, rest = self._receive()
        if (kind, version) != (_VERSION, 3):
            raise ConnectionError("The server does not speak SFTP version 3")
        self.extensions = set()
        while rest.get_remainder():
            self.extensions.add(rest.get_binary())
            rest.get_binary()

    def close(self) -> None:
        self.closed = True
        self._hang_up()

    def ask(self, subject: str, request: Request, *fields: Field) -> paramiko.Message:
        """The answer to one request. `subject` is the path to name in an error."""
        return self.ask_all(subject, request, [fields])[0] or paramiko.Message()

    def ask_all(
        self, subject: str, request: Request, each: Iterable[Iterable[Field]]
    ) -> list[paramiko.Message | None]:
        """Send requests without waiting between them. An answer is None at the end of a file or a folder."""
        packets = {(number := next(self._numbers)): _packet(request, [number, *fields]) for fields in each}
        try:
            self._send(b"".join(packets.values()))
            received = (self._receive() for _ in packets)
            by_number = {number: (kind, body) for kind, number, body in received}
            answers = [by_number[number] for number in packets]
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"no answer in {self._timeout:g} s") from None
            raise
        return [_checked(subject, body) if kind == _STATUS else body for kind, body in answers]

    def _send(self, data: bytes) -> None:
        if len(data) < 1 << 13:
            self._channel.sendall(data)
            return
        with deadline(self._timeout, self._hang_up):  # on a full socket, paramiko waits for ever
            for start in range(0, len(data), 1 << 16):
                self._channel.sendall(data[start : start + (1 << 16)])

    def _receive(self) -> tuple[int, int, paramiko.Message]:
        length, kind, number = struct.unpack(">IBI", self._exactly(9))
        if not 5 <= length <= _LARGEST_PACKET:
            raise ConnectionError("The server's answer is not SFTP. A login script may be printing text.")
        return kind, number, paramiko.Message(self._exactly(length - 5))

    def _exactly(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self._channel.recv(count - len(data))):
                raise ConnectionError("The server closed the connection")
            data += more
        return data


def _packet(kind: int, fields: Iterable[Field]) -> bytes:
    parts = [bytes([kind])]
    for field in fields:
        if isinstance(field, bytes):
            parts += [len(field).to_bytes(4), field]
        else:
            parts.append(field.to_bytes(8 if isinstance(field, Offset) else 4))
    body = b"".join(parts)
    return len(body).to_bytes(4) + body


def _checked(subject: str, status: paramiko.Message) -> paramiko.Message | None:
    code = status.get_int()
    if code == _OK:
        return status
    if code == _END:
        return None
    if code in (_NO_SUCH_FILE, _PERMISSION_DENIED):
        raise os_error(errno.ENOENT if code == _NO_SUCH_FILE else errno.EACCES, subject)
    raise OSError(f"The server refused {subject!r}: {status.get_binary().decode(errors='replace')}")
