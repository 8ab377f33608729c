"""A message's parts, parsed within limits."""

import binascii
import re
from email import errors
from email.feedparser import BytesFeedParser
from email.message import Message
from email.parser import BytesHeaderParser
from email.policy import Compat32
from functools import partial
from typing import Any

from jobflow.pollers.mail import headers

MAX_PARTS = 1000
MAX_DEPTH = 40
#: Headers are read this far, since the standard library takes quadratic time on some long ones.
MAX_HEADER, MAX_CONTENT_HEADER = 32_768, 8192
MAX_PARAMETERS = 200
#: A line costs far more than its bytes. Beyond this many, a message may have one for each 50 bytes.
MAX_LINES = 1_000_000
#: A forwarded message is parsed anew. All of them together may be this many times the size of the first.
MAX_REPARSED = 4

FORWARDS = ("message/rfc822", "message/global")
#: What only encoded data looks like.
BASE64_RUN = re.compile(rb"(?<!\S)[A-Za-z0-9+/]{60}")

_CHUNK, _HEADER_BLOCK = 1 << 16, 1 << 20
_UNENCODED = re.compile(r"|binary|[78]-?bits?")
_UUENCODED = ("x-uuencode", "uuencode", "x-uue", "uue")
# Another character, a space between words, or a blank line that no more data follows.
_NOT_BASE64 = re.compile(
    rb"[^A-Za-z0-9+/=\s]|\S[ \t]++\S|(?<=\n)[ \t\r]*+\n(?!\s{0,8}(?:[A-Za-z0-9+/]{60}|[A-Za-z0-9+/]++=++\Z))"
)
_DOUBLE_SPACED = re.compile(rb"[A-Za-z0-9+/]{60,}+(\r?\n\r?\n)(?:[A-Za-z0-9+/]{4})++={0,2}(?:\1|\Z)")
# Lines of data, of which the last is short or padded, and after which no more data follows.
_CLOSED = re.compile(
    rb"(?:[A-Za-z0-9+/]{60,}+\r?\n)++(?:(?:[A-Za-z0-9+/]{4}){1,14}+|[A-Za-z0-9+/]++==?)\r?\n"
    rb"(?!(?:[A-Za-z0-9+/=]{4}\s*+)*+\Z)"
)
_FOOTER = re.compile(rb"[ \t\r]*\n\s*(?![A-Za-z0-9+/=]*\Z)|[-_*#]{2}|[ \t]*\S+[ \t]+\S+[ \t]+\S")


class UnreadableError(ValueError):
    """What a message, or a part of it, holds cannot be told with confidence."""


class LimitError(UnreadableError):
    """The message as a whole is past a limit."""


class _Policy(Compat32):
    """Gives each header as one line, as it was sent. The newer policies raise on many malformed headers."""

    def header_fetch_parse(self, name: str, value: str) -> str:
        of_content = name.lower() in ("content-type", "content-disposition")
        value = value[: MAX_CONTENT_HEADER if of_content else MAX_HEADER]
        if of_content and value.count(";") > MAX_PARAMETERS:
            raise LimitError(f"a header has over {MAX_PARAMETERS} parameters")
        if name.lower() == "content-transfer-encoding":
            # The decoder knows only the bare word, and passes anything else through undecoded.
            return "".join(re.findall(r"[\w-]+", re.sub(r"\([^()]*\)", " ", value))[:1])
        return value.replace("\r", "").replace("\n", "").strip()


class Part(Message):
    """One MIME part, which limits its own nesting and tolerates malformed headers and encodings."""

    depth = 0
    cut_off = False  # the message ends inside it
    _payload: Any

    def attach(self, payload: "Message | str") -> None:
        assert isinstance(payload, Part)
        payload.depth = _deeper(self.depth)
        super().attach(payload)

    @property
    def kind(self) -> str:
        """Its declared media type."""
        return headers.media_type(self.get("content-type", "")) or self.get_default_type()

    def get_content_type(self) -> str:
        # The parser would not keep the bytes of these, nor decode them.
        is_opaque = self.kind in (*FORWARDS, "message/partial", "message/external-body")
        return "application/octet-stream" if is_opaque else self.kind

    def get_boundary(self, failobj: Any = None) -> Any:
        return self.parameter("boundary").rstrip() or failobj

    def parameter(self, name: str) -> str:
        return next(iter(headers.forms_of(name, headers.parameters(self.get("content-type", "")))), "")

    @property
    def names(self) -> list[str]:
        fields = (self.get(field, "") for field in ("content-disposition", "content-type"))
        return [name for field in fields for name in headers.file_names(field) if name]

    @property
    def name(self) -> str:
        return next(iter(self.names), "")

    @property
    def label(self) -> str:
        """What to call it in a reason."""
        return repr((self.name or f"a part of the type {self.kind}")[:100])

    @property
    def raw(self) -> bytes:
        """Its content before decoding."""
        return self._payload.encode("ascii", "surrogateescape") if isinstance(self._payload, str) else b""

    def content(self) -> bytes:
        """As much of it as can be decoded."""
        content = self.get_payload(decode=True)
        return content if isinstance(content, bytes) else b""

    def exact_content(self) -> bytes:
        """The bytes that were attached. The standard decoder passes over damage, or gives up in silence."""
        encoding = str(self.get("content-transfer-encoding", "")).lower()
        if self.has(errors.MissingHeaderBodySeparatorDefect):  # the rest of them would pass for content
            raise UnreadableError(f"the headers of {self.label} are broken")
        if encoding == "base64":
            try:
                return _from_base64(self.raw.strip())
            except binascii.Error:
                raise UnreadableError(f"the base64 of {self.label} is broken") from None
        content = self.content()
        if encoding in _UUENCODED:
            if content and content == self.raw:
                raise UnreadableError(f"the uuencoding of {self.label} is broken")
        elif encoding != "quoted-printable" and not _UNENCODED.fullmatch(encoding):
            raise UnreadableError(f"{self.label} has the unknown transfer encoding {encoding[:40]!r}")
        return content

    def has(self, defect: type[errors.MessageDefect]) -> bool:
        return any(isinstance(found, defect) for found in self.defects)


def _from_base64(text: bytes) -> bytes:
    """Without any footer that a gateway has added to a message of one part."""
    if spaced := _DOUBLE_SPACED.match(text):
        text = text.replace(spaced[1], b"\n")
    if (closed := _CLOSED.match(text)) and not BASE64_RUN.search(text, closed.end()):
        text = closed[0]
    elif stray := _NOT_BASE64.search(text):
        end = text.rfind(b"\n", 0, stray.start()) + 1
        if not end or not _FOOTER.match(text, end) or BASE64_RUN.search(text, end):
            raise binascii.Error
        text = text[:end]
    text = text.translate(None, b" \t\r\n").rstrip(b"=")
    return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)


def _deeper(depth: int) -> int:
    if depth >= MAX_DEPTH:
        raise LimitError(f"its parts are nested over {MAX_DEPTH} deep")
    return depth + 1


def parse_headers(raw: bytes) -> Message:
    """The headers alone, which can often be read when the rest cannot."""
    end = re.search(rb"\n\r?\n", raw)
    return BytesHeaderParser(policy=_Policy()).parsebytes(raw[: end.start() if end else None][:_HEADER_BLOCK])


class Parser:
    """Parses one message and those that are inside it, with one set of limits for them all."""

    def __init__(self, size: int) -> None:
        self._parts = 0
        self._bytes_left = (1 + MAX_REPARSED) * size + (16 << 20)

    def _new_part(self, inside: Part | None, policy: _Policy) -> Part:
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise LimitError(f"it has over {MAX_PARTS} parts")
        part = Part(policy)
        part.depth = 0 if inside is None else _deeper(inside.depth)
        return part

    def file(self, name: str, content: bytes, inside: Part, encoding: str = "binary") -> Part:
        """A file that was found within a part, as if it were attached."""
        part = self._new_part(inside, _Policy())
        part.add_header("Content-Type", "application/octet-stream", name=("utf-8", "", name))
        part["Content-Transfer-Encoding"] = encoding
        part.set_payload(content.decode("ascii", "surrogateescape"))
        part.cut_off = inside.cut_off
        return part

    def parse(self, raw: bytes, inside: Part | None = None) -> Part:
        self._bytes_left -= len(raw)
        if self._bytes_left < 0:
            raise LimitError(f"it is large, and forwarded within itself over {MAX_REPARSED} times")
        if max(raw.count(b"\n"), raw.count(b"\r")) > MAX_LINES + len(raw) // 50:
            raise LimitError(f"it has over {MAX_LINES:,} very short lines")
        parser = BytesFeedParser(policy=_Policy(message_factory=partial(self._new_part, inside)))
        for start in range(0, len(raw), _CHUNK):
            parser.feed(raw[start : start + _CHUNK])
        message = parser.close()
        assert isinstance(message, Part)
        message.cut_off = inside is not None and inside.cut_off
        return message
