"""One IMAP connection, and the few commands that a look needs."""

import base64
import imaplib
import io
import re
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from jobflow.pollers.mail.settings import MailSettings
from jobflow.values.data import describe_error, storable
from jobflow.values.errors import JobflowError

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: Servers limit the length of a command.
_UIDS_PER_COMMAND = 500
#: The most bytes in a line from the server. A search gives all its UIDs on one line.
_MAX_LINE = 20 * 1024 * 1024
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


class MailError(JobflowError):
    """The server is out of reach or refused something. It holds no credential, and has no cause."""


class LoginRefusedError(MailError):
    """The server has said no to the username, and the password or token."""


class Numbering(NamedTuple):
    """How the server numbers the messages of a mailbox: its UIDVALIDITY and UIDNEXT."""

    validity: int  # a UID means the same message for as long as this stays the same
    next_uid: int | None


class Envelope(NamedTuple):
    """What the server says of a message without sending it."""

    uid: int
    size: int
    deleted: bool
    received: datetime | None


class _Client(imaplib.IMAP4):
    """imaplib's client, on a socket that is already connected, and with a higher limit on a line's length.

    It does its own reading, because imaplib's limit of 1 MB can only be raised for the whole process.
    """

    def __init__(self, connection: socket.socket, host: str, port: int) -> None:
        self._connection = connection
        self._incoming = connection.makefile("rb")
        super().__init__(host, port)

    def _create_socket(self, timeout: float | None) -> socket.socket:
        return self._connection

    def _reader(self) -> io.BufferedReader:
        if self._connection is not self.sock:  # STARTTLS has replaced the socket
            self._incoming.close()
            self._connection, self._incoming = self.sock, self.sock.makefile("rb")
        return self._incoming

    def read(self, size: int) -> bytes:
        return self._reader().read(size)

    def readline(self) -> bytes:
        line = self._reader().readline(_MAX_LINE + 1)
        if len(line) > _MAX_LINE:
            raise self.error(f"it sent a line of over {_MAX_LINE:,} bytes.")
        return line

    def shutdown(self) -> None:
        self._incoming.close()
        super().shutdown()


class ImapSession:
    """One IMAP connection. Its commands block, and are made through `call`. Any thread may `close` it."""

    _client: _Client

    def __init__(self, settings: MailSettings, secret: str) -> None:
        self._settings = settings
        self._secret = secret
        self._capabilities: Sequence[str] = ()
        self._sockets: list[socket.socket] = []  # the first stays usable while TLS takes over the others
        self._busy = threading.Lock()
        self._closed = False

    def call(self, doing: str, command: Callable[[*Args], T], *args: *Args) -> T:
        try:
            with self._busy:
                return command(*args)
        except (OSError, ValueError, imaplib.IMAP4.error) as error:
            cause = self._describe(error)
            # UNAVAILABLE is the server's code for having been unable to check.
            is_no = type(error) is imaplib.IMAP4.error and "[UNAVAILABLE]" not in cause
            kind = LoginRefusedError if is_no and command == self.log_in else MailError
        finally:
            if self._closed:
                self.close()
        # Raised outside `except`, so that the original error, which may quote a password, is not attached.
        raise kind(f"{self._settings.address} failed while {doing}: {cause}")

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"it did not answer within {self._settings.timeout.total_seconds():g} s."
        said = error.args[0] if isinstance(error, imaplib.IMAP4.error) and error.args else None
        text = said.decode(errors="replace") if isinstance(said, bytes) else str(said or error)
        secret = self._secret
        forms = [base64.b64encode(self._sasl()).decode(), _quoted(secret)[1:-1], secret]
        for form in forms:
            for spelling in (repr(form.encode())[2:-1], form):
                text = text.replace(spelling, "***")
        if isinstance(error, ssl.SSLCertVerificationError):
            text += " For a private authority, give its certificate as ca_file=."
        elif isinstance(error, ssl.SSLError) and self._settings.tls == "implicit":
            text += " If this port starts in plain text, use tls='starttls'."
        return storable(text, 1000) if text else describe_error(error)

    def close(self) -> None:
        """Never waits. A command in progress is cut off, and its thread lets go of the connection."""
        self._closed = True
        for connection in self._sockets[:1]:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if self._busy.acquire(blocking=False):
            with suppress(AttributeError, OSError):
                self._client.shutdown()
            while self._sockets:
                self._sockets.pop().close()
            self._busy.release()

    def connect(self) -> None:
        settings = self._settings
        trust = None if settings.tls == "none" else _trust(settings.ca_file)
        server = settings.host, settings.server_port
        self._sockets.append(socket.create_connection(server, settings.timeout.total_seconds()))
        if self._closed:
            raise ConnectionAbortedError("The engine is leaving.")
        self._sockets[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets.append(self._sockets[0].dup())
        if trust and settings.tls == "implicit":
            self._sockets.append(trust.wrap_socket(self._sockets[-1], server_hostname=settings.host))
        self._client = _Client(self._sockets[-1], *server)
        if settings.tls == "starttls":
            self._client.starttls(trust)  # which raises if the server does not offer it

    def _sasl(self) -> bytes:
        username, secret = self._settings.username, self._secret
        if self._settings.token is not None:
            return f"user={username}\1auth=Bearer {secret}\1\1".encode()
        return f"\0{username}\0{secret}".encode()

    def log_in(self) -> None:
        client, settings = self._client, self._settings
        if settings.token is not None or "AUTH=PLAIN" in client.capabilities:
            # A second challenge describes a refusal, and wants an empty answer.
            answers = iter([self._sasl()])
            client.authenticate(
                "PLAIN" if settings.token is None else "XOAUTH2", lambda _: next(answers, b"")
            )
        elif (settings.username + self._secret).isascii():
            client.login(_quoted(settings.username), self._secret)
        else:
            raise imaplib.IMAP4.error("it lacks AUTH=PLAIN, so the username and password must be ASCII.")
        self._capabilities = _accepted(client.capability())[-1].decode().upper().split()

    def select(self) -> Numbering:
        settings = self._settings
        untouched = settings.mark is None and settings.move_to is None
        _accepted(self._client.select(_name(settings.mailbox), readonly=untouched))
        validity, next_uid = (self._client.response(code)[1][-1] for code in ("UIDVALIDITY", "UIDNEXT"))
        if not validity:
            raise imaplib.IMAP4.error("it gives no UIDVALIDITY, so its messages cannot be told apart.")
        return Numbering(int(validity), int(next_uid) if next_uid else None)

    def uids_after(self, last: int, since: date | None) -> list[int]:
        day = ["SINCE", f"{since.day}-{_MONTHS[since.month - 1]}-{since.year:04}"] if since else []
        uids = self._search(f"{last + 1}:*", *day)
        return sorted(uid for uid in uids if uid > last)  # `n:*` includes the last message, even below n

    def _search(self, uids: str, *criteria: str) -> set[int]:
        lines = _accepted(self._client.uid("SEARCH", "UID", uids, *criteria))
        return {int(uid) for line in lines if line for uid in line.split()}

    def envelopes(self, uids: Sequence[int]) -> list[Envelope]:
        """For those of the messages that are still there."""
        found: dict[int, Envelope] = {}
        for chunk in _sets(uids):
            lines = _accepted(self._client.uid("FETCH", chunk, "(UID RFC822.SIZE FLAGS INTERNALDATE)"))
            found |= {envelope.uid: envelope for envelope in map(_envelope, lines) if envelope}
        # A server may leave a message out of its answer, so search for those before taking them as gone.
        for chunk in _sets([uid for uid in uids if uid not in found]):
            found |= {uid: Envelope(uid, 0, False, None) for uid in self._search(chunk)}
        return [found[uid] for uid in uids if uid in found]

    def download(self, uid: int, limit: int) -> bytes:
        """The first `limit` bytes of a message. Its flags stay as they are."""
        part = f"(BODY.PEEK[]<0.{min(limit, 2**31 - 1)}>)"
        for line in _accepted(self._client.uid("FETCH", str(uid), part)):
            if isinstance(line, tuple) and line[1]:
                return bytes(line[1])
        raise imaplib.IMAP4.error("it sent nothing.")

    def mark(self, uids: Sequence[int], flag: str) -> None:
        for chunk in _sets(uids):
            _accepted(self._client.uid("STORE", chunk, "+FLAGS.SILENT", f"({flag})"))

    def move(self, uids: Sequence[int], mailbox: str) -> None:
        client, target = self._client, _name(mailbox)
        command = "MOVE" if "MOVE" in self._capabilities else "COPY"
        for chunk in _sets(uids):
            answer = client.uid(command, chunk, target)
            if answer[0] != "OK" and client.create(target)[0] == "OK":
                client.subscribe(target)  # or mail programs would not show it
                answer = client.uid(command, chunk, target)
            _accepted(answer)
            if command == "COPY":
                _accepted(client.uid("STORE", chunk, "+FLAGS.SILENT", r"(\Deleted)"))
                if "UIDPLUS" in self._capabilities:  # a plain EXPUNGE would take other people's mail too
                    _accepted(client.uid("EXPUNGE", chunk))

    def log_out(self) -> None:
        with suppress(OSError, imaplib.IMAP4.error):
            self._client.logout()  # without CLOSE, which expunges


def _trust(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise OSError(f"ca_file={ca_file!r} cannot be read as PEM certificates: {error}") from None


def _accepted(answer: tuple[str, list[Any]]) -> list[Any]:
    status, lines = answer
    if status != "OK":
        raise imaplib.IMAP4.error(lines[-1] or status)
    return lines


def _name(mailbox: str) -> str:
    """A mailbox's name as a command takes it: quoted, and in the modified UTF-7 of RFC 3501, 5.1.3."""

    def shifted(run: re.Match[str]) -> str:
        return "&" + base64.b64encode(run[0].encode("utf-16-be"), b"+,").decode().rstrip("=") + "-"

    return _quoted(re.sub(r"[^ -~]+", shifted, mailbox.replace("&", "&-")))


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _sets(uids: Sequence[int]) -> Iterator[str]:
    for start in range(0, len(uids), _UIDS_PER_COMMAND):
        yield ",".join(map(str, uids[start : start + _UIDS_PER_COMMAND]))


def _envelope(line: object) -> Envelope | None:
    """Parse a line of a FETCH answer. None for an unasked one, sent when another client changes a flag."""
    text = line.decode(errors="replace").upper() if isinstance(line, bytes) else ""
    facts = re.sub(r"FLAGS \([^)]*\)", "", text)  # anyone can invent a flag, such as UID
    uid, size = re.search(r"UID (\d+)", facts), re.search(r"RFC822\.SIZE (\d+)", facts)
    if not uid or not size:
        return None
    received = None
    if stamp := re.search(r'INTERNALDATE "([^"]+)"', facts):
        with suppress(ValueError, OverflowError):
            received = parsedate_to_datetime(stamp[1])
            received = received.replace(tzinfo=received.tzinfo or UTC).astimezone(UTC)
    return Envelope(int(uid[1]), int(size[1]), "\\DELETED" in text, received)
