"""Finding a message's bodies and attachments. Damage counts only where it may hide a file that is wanted."""

import mimetypes
import posixpath
import re
from collections.abc import Iterator
from email import errors
from typing import NamedTuple

from jobflow.files.formats import extension_for
from jobflow.files.patterns import Patterns
from jobflow.pollers.mail import headers, wrappers
from jobflow.pollers.mail.mime import BASE64_RUN, FORWARDS, LimitError, Parser, Part, UnreadableError
from jobflow.pollers.mail.names import safe_name

BODIES = {"text/plain": "text", "text/html": "html"}

_VAGUE_TYPES = ("application/octet-stream", "text/plain")
# The file is encoded together with a Mac's own data, or is not in the message at all.
_NOT_THE_FILE = ("application/applefile", "application/mac-binhex40", "message/external-body")
_PART_HEADERS = re.compile(rb"^--\S[^\n]{0,80}\n((?:[^\r\n][^\n]{0,1000}\n){1,20})", re.MULTILINE)
_ANY_TEXT = re.compile(rb"^[ \t]*[^-\s]", re.MULTILINE)
_UUENCODED = re.compile(rb"^begin [0-7]{3,4} ([^\r\n]{1,255})\r?\n[!-M]", re.MULTILINE)


class Attachment(NamedTuple):
    """A file that matches the pattern."""

    name: str
    sent_as: str
    kind: str
    content: bytes


class Unpacker:
    """Goes through one message. Raises `LimitError` for one that is past a limit."""

    def __init__(self, raw: bytes, patterns: Patterns) -> None:
        self._patterns = patterns
        self._parser = Parser(len(raw))
        self.bodies: list[Part] = []
        self.attachments: list[Attachment] = []
        self.ignored: list[str] = []
        self.damage: list[str] = []  # a clause for each part that may be, or may hide, a file that matches
        self._visit(self._parser.parse(raw), is_forwarded=False)

    def _visit(self, part: Part, is_forwarded: bool) -> None:
        try:
            if part.kind == "message/partial":
                raise UnreadableError("it is one piece of a message that its sender has split")
            if part.kind == "multipart/encrypted":
                raise UnreadableError("it is encrypted")
            if part.is_multipart():
                self._visit_children(part, is_forwarded)
            elif part.kind.startswith("multipart/"):
                # Plain text is all that such a message has. Beside other parts, only encoded data matters.
                self._require_no_parts_in(part.content(), BASE64_RUN if part.depth else _ANY_TEXT)
            elif part.has(errors.MissingHeaderBodySeparatorDefect) and self._lost_headers_matter(part):
                raise UnreadableError(f"the headers of {part.label} are broken")
            elif part.kind in BODIES and not part.names and part.get_content_disposition() != "attachment":
                self._visit_body(part, is_forwarded)
            else:
                self._visit_attachment(part, is_forwarded)
        except LimitError:
            raise
        except UnreadableError as error:
            self.damage.append(str(error))

    def _visit_children(self, part: Part, is_forwarded: bool) -> None:
        children = [child for child in part.get_payload() if isinstance(child, Part)]
        is_report = part.kind.startswith("message/")
        if children:
            children[-1].cut_off = part.has(errors.CloseBoundaryNotFoundDefect)
        for child in children:
            self._visit(child, is_forwarded or is_report)
        for text in filter(None, (part.preamble, part.epilogue)):
            self._require_no_parts_in(text.encode("ascii", "surrogateescape"))

    def _visit_body(self, part: Part, is_forwarded: bool) -> None:
        if not is_forwarded:
            self.bodies.append(part)
        text = part.content()
        # Old programs put their files in the text.
        for start in _UUENCODED.finditer(text):
            end = re.compile(rb"\nend\b|\Z").search(text, start.end())
            assert end is not None
            head = b"Content-Type: application/octet-stream; name=%s\nContent-Transfer-Encoding: uue\n\n"
            inner = self._parser.parse(head % start[1] + text[start.start() : end.end()], part)
            inner.cut_off = not end[0]
            self._visit(inner, is_forwarded)
        self._require_no_parts_in(text)

    def _visit_attachment(self, part: Part, is_forwarded: bool) -> None:
        kind, names = part.kind, part.names
        sent_as = next(iter(names), "")
        name = self._match(kind, names) or self._match_by_content(part)
        wrapper = wrappers.wrapper_of(kind, safe_name(sent_as))
        # These are how mail travels, and no file that anybody attached. So a star does not ask for them.
        is_envelope = kind in FORWARDS or wrapper == "winmail" or (wrapper == "smime" and not _inner(sent_as))
        if is_envelope and self._patterns.matches("any name"):
            name = None
        if name is not None:
            self._take(part, name)
        elif not is_envelope:
            self.ignored.append(safe_name(sent_as) or f"attachment{next(_extensions(kind), '')}")
        if wrapper is not None:
            known = len(self.damage)
            try:
                self._open(part, wrapper, is_forwarded)
            except UnreadableError as error:
                if name is None or isinstance(error, LimitError):
                    raise
            if name is not None:  # the handler gets it whole
                del self.damage[known:]

    def _take(self, part: Part, name: str) -> None:
        content = part.exact_content()
        if content.startswith(wrappers.APPLE_DOUBLE):
            return
        if part.kind in _NOT_THE_FILE:
            raise UnreadableError(f"{part.label} was sent as {part.kind}, and not as the file itself")
        self.attachments.append(Attachment(name, next(iter(part.names), ""), part.kind, content))
        if part.cut_off:
            raise UnreadableError(f"it has no proper end, so {name!r} may be cut short")

    def _open(self, part: Part, wrapper: wrappers.Wrapper, is_forwarded: bool) -> None:
        if wrapper == "message":
            self._visit(self._parser.parse(part.exact_content(), part), is_forwarded=True)
        elif wrapper != "smime":
            wrappers.require_nothing_inside(wrapper, part.exact_content(), part.label, self._patterns)
        elif signed := wrappers.signed_content(part.exact_content(), part.label):
            if name := _inner(next(iter(part.names), "")):
                head = (
                    b"Content-Type: application/octet-stream; name=%s\n\n" % name.replace(";", "_").encode()
                )
                inner = self._parser.parse(head, part)
                inner.set_payload(signed.decode("ascii", "surrogateescape"))
            else:
                inner = self._parser.parse(signed, part)
            self._visit(inner, is_forwarded)

    def _match(self, kind: str, given: list[str]) -> str | None:
        """The name under which a part matches: one that it was given, or that with its type's extension."""
        names = list(filter(None, map(safe_name, given)))
        extensions = [] if names and kind in _VAGUE_TYPES else [*_extensions(kind), ""]
        typed = (next(iter(names), "attachment") + extension for extension in extensions)
        return next(filter(self._patterns.matches, (*names, *typed)), None)

    def _match_by_content(self, part: Part) -> str | None:
        """For a part whose name and type say nothing."""
        name = next(filter(None, map(safe_name, part.names)), "attachment")
        known = mimetypes.types_map.get(posixpath.splitext(name.lower())[1], _VAGUE_TYPES[0])
        if known != _VAGUE_TYPES[0] or (
            part.kind not in _VAGUE_TYPES and mimetypes.guess_extension(part.kind)
        ):
            return None
        kind = mimetypes.types_map.get(extension_for(part.content()))
        return self._match(kind, [name]) if kind else None

    def _is_wanted(self, block: bytes) -> bool:
        """Whether these headers, which the parser took for text, are those of a part that matters."""
        text = ";".join(block.decode("ascii", "surrogateescape").splitlines())
        declared = re.search(r"(?i)content-type:\s*(\S+)", text)
        kind, names = declared and headers.media_type(declared[1]), headers.file_names(text)
        if not names and (kind is None or kind in BODIES or kind.startswith("multipart/")):
            return False
        kind = kind or _VAGUE_TYPES[0]
        wrapper = wrappers.wrapper_of(kind, next(iter(names), ""))
        return bool(self._match(kind, names) or (wrapper and kind not in FORWARDS))

    def _lost_headers_matter(self, part: Part) -> bool:
        return self._is_wanted(re.split(rb"\n\r?\n", part.raw[:8192], maxsplit=1)[0])

    def _require_no_parts_in(self, text: bytes, suspect: re.Pattern[bytes] | None = None) -> None:
        """For text that may be parts with an undeclared boundary. If it has no headers, `suspect` decides."""
        blocks = (match[1] for match in _PART_HEADERS.finditer(text) if b"content-" in match[1].lower())
        has_parts = False
        for block in blocks:
            if self._is_wanted(block):
                break
            has_parts = True
        else:
            if has_parts or not (suspect and suspect.search(text)):
                return
        raise UnreadableError("the boundary between its parts is missing")


def _extensions(kind: str) -> Iterator[str]:
    if kind.endswith("/xml"):  # the standard library's first choice for application/xml is .xsl
        yield ".xml"
    elif kind in _VAGUE_TYPES:
        yield from filter(None, [mimetypes.guess_extension(kind)])
    else:
        yield from mimetypes.guess_all_extensions(kind) or re.findall(r"^\.\w{2,4}$", _as_extension(kind))


def _as_extension(kind: str) -> str:
    """For the types that senders make up, such as image/jpg and application/x-pdf."""
    return "." + kind.partition("/")[2].removeprefix("x-")


def _inner(name: str) -> str | None:
    """The name of the file in `a.xml.p7m`. A signed message has no such name."""
    stem, extension = posixpath.splitext(safe_name(name))
    return stem if extension.lower() == ".p7m" and posixpath.splitext(stem)[1] else None
