"""A message's parts, parsed within limits."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from email import errors
from email.feedparser import BytesFeedParser
from email.header import decode_header
from email.message import Message
from email.parser import BytesHeaderParser
from email.policy import Compat32

MAX_PARTS = 1000
MAX_DEPTH = 40
#: Headers are read this far, since the standard library takes quadratic time on some long ones.
MAX_HEADER, MAX_CONTENT_HEADER = 32_768, 8192
MAX_PARAMETERS = 200
#: A line costs far more than its bytes. Beyond this many, a message may have one for each 50 bytes.
MAX_LINES = 1_000_000

_CHUNK, _HEADER_BLOCK = 1 << 16, 1 << 20
_MESSAGES = ("message/rfc822", "message/global")
_ENCODED_MESSAGE = "application/x-encoded-message"
_NOT_CHARSETS = ("punycode", "idna", "unicode-escape", "raw-unicode-escape")  # the first is quadratic
_ENCODED_WORDS = re.compile(r"(?:=\?[^?\s]+\?[bq]\?[ -<>@-~=]*\?=(?:\s+(?==\?))?)+", re.IGNORECASE)
_UNENCODED = re.compile(r"|binary|[78]-?bits?")
_UUENCODED = ("x-uuencode", "uuencode", "x-uue", "uue")
_BASE64_AFTER_END = re.compile(r"=\s*[A-Za-z0-9+/]")


class UnreadableError(ValueError):
    """The message's attachments cannot be told with confidence."""


def text_of(content: bytes, charset: str | None) -> str:
    with suppress(LookupError, ValueError):  # senders make up charsets
        if charset and codecs.lookup(charset).name not in _NOT_CHARSETS:
            return content.decode(charset, "replace")
    return content.decode("utf-8", "replace")


def decoded(header: str) -> str:
    """A header's text, with its `=?charset?...?=` words decoded. A broken one stays as it is."""

    def words(match: re.Match[str]) -> str:
        try:
            pieces = decode_header(match[0])
        except errors.HeaderParseError:
            return match[0]
        return "".join(text_of(p, charset) if isinstance(p, bytes) else p for p, charset in pieces)

    return _ENCODED_WORDS.sub(words, header)


class _Policy(Compat32):
    """Gives each header as one line of UTF-8 text. The newer policies raise on many malformed headers."""

    def header_fetch_parse(self, name: str, value: str) -> str:
        of_content = name.lower() in ("content-type", "content-disposition")
        value = value[: MAX_CONTENT_HEADER if of_content else MAX_HEADER]
        if of_content and value.count(";") > MAX_PARAMETERS:
            raise UnreadableError(f"a header has over {MAX_PARAMETERS} parameters")
        text = value.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
        if name.lower() == "content-transfer-encoding":
            # The decoder knows only the bare word, and passes anything else through undecoded.
            return "".join(re.findall(r"[\w-]+", re.sub(r"\([^()]*\)", " ", text))[:1])
        return text.replace("\r", "").replace("\n", "").strip()


class Part(Message):
    """One MIME part, which limits its own nesting and tolerates malformed headers and encodings."""

    depth = 0
    cut_off = False  # the message ends inside it

    def attach(self, payload: "Message | str") -> None:
        assert isinstance(payload, Part)
        payload.depth = self.depth + 1
        if payload.depth > MAX_DEPTH:
            raise UnreadableError(f"its parts are nested over {MAX_DEPTH} deep")
        super().attach(payload)

    def get_content_type(self) -> str:
        # Some programs encode a forwarded message, which the parser would take for its plain text.
        declared = super().get_content_type()
        encoded = declared in _MESSAGES and self._encoding in ("base64", "quoted-printable")
        return _ENCODED_MESSAGE if encoded else declared

    @property
    def _encoding(self) -> str:
        return str(self.get("content-transfer-encoding", "")).lower()

    @property
    def name(self) -> str:
        given = self.get_param("filename", "", "content-disposition") or self.get_param("name", "")
        if isinstance(given, tuple):  # percent-encoded, and given as a character for each byte
            charset, _, text = given
            given = text_of(text.encode("latin-1", "replace"), charset)
        return decoded(given)

    def content(self) -> bytes:
        content = self.get_payload(decode=True)
        return content if isinstance(content, bytes) else b""

    def exact_content(self) -> bytes:
        """`content`, unless the decoder passed it through undecoded or stopped in the middle of it."""
        content, encoding, name = self.content(), self._encoding, repr(self.name[:100] or "a part")
        if self.has(errors.MissingHeaderBodySeparatorDefect):  # the rest of them would pass for content
            raise UnreadableError(f"the headers of {name} are broken")
        if encoding == "base64":
            if self.has(errors.InvalidBase64LengthDefect) or _BASE64_AFTER_END.search(
                str(self.get_payload())
            ):
                raise UnreadableError(f"the base64 of {name} is broken")
        elif encoding in _UUENCODED:
            if content and content.decode("ascii", "replace") == self.get_payload():
                raise UnreadableError(f"the uuencoding of {name} is broken")
        elif encoding != "quoted-printable" and not _UNENCODED.fullmatch(encoding):
            raise UnreadableError(f"{name} has the unknown transfer encoding {encoding[:40]!r}")
        return content

    def has(self, defect: type[errors.MessageDefect]) -> bool:
        return any(isinstance(found, defect) for found in self.defects)


def _check_lines(raw: bytes) -> None:
    if max(raw.count(b"\n"), raw.count(b"\r")) > MAX_LINES + len(raw) // 50:
        raise UnreadableError(f"it has over {MAX_LINES:,} very short lines")


def parse_headers(raw: bytes) -> Message:
    """The headers alone, which can often be read when the rest cannot."""
    end = re.search(rb"\n\r?\n", raw)
    return BytesHeaderParser(policy=_Policy()).parsebytes(raw[: end.start() if end else None][:_HEADER_BLOCK])


class Parser:
    """Parses one message and those that it forwards, with one set of limits for them all."""

    def __init__(self) -> None:
        self._parts = 0

    def parse(self, raw: bytes, depth: int = 0) -> Part:
        def new_part(policy: _Policy) -> Part:
            self._parts += 1
            if self._parts > MAX_PARTS:
                raise UnreadableError(f"it has over {MAX_PARTS} parts")
            part = Part(policy)
            part.depth = depth
            return part

        _check_lines(raw)
        parser = BytesFeedParser(policy=_Policy(message_factory=new_part))  # type: ignore[arg-type]
        for start in range(0, len(raw), _CHUNK):
            parser.feed(raw[start : start + _CHUNK])
        message = parser.close()
        assert isinstance(message, Part)
        return message

    def leaves(self, part: Part, *, forwarded: bool = False) -> Iterator[tuple[Part, bool]]:
        """The parts that hold content, in order, each with whether it is inside a forwarded message."""
        if part.get_content_type() == _ENCODED_MESSAGE:
            if part.depth >= MAX_DEPTH:
                raise UnreadableError(f"its parts are nested over {MAX_DEPTH} deep")
            inner = self.parse(part.exact_content(), part.depth + MAX_DEPTH // 4)  # each is parsed anew
            inner.cut_off = part.cut_off
            yield from self.leaves(inner, forwarded=True)
        elif part.is_multipart():
            children = [child for child in part.get_payload() if isinstance(child, Part)]
            is_message = part.get_content_maintype() == "message"
            if children:
                children[-1].cut_off = (
                    part.cut_off if is_message else part.has(errors.CloseBoundaryNotFoundDefect)
                )
            for child in children:
                yield from self.leaves(child, forwarded=forwarded or is_message)
        elif part.get_content_maintype() == "multipart":
            raise UnreadableError("the boundary between its parts is missing")
        else:
            yield part, forwarded
