"""Finding a message's bodies and attachments. Damage counts only where it may hide a file that is wanted."""

import io
import mimetypes
import posixpath
import re
from collections.abc import Iterator
from email import errors
from typing import NamedTuple

from jobflow.files.formats import Ending, extension_for, judge
from jobflow.files.patterns import Patterns
from jobflow.files.safe_names import safe_name
from jobflow.pollers.mail import headers, wrappers
from jobflow.pollers.mail.mime import BASE64_RUN, FORWARDS, LimitError, Parser, Part, UnreadableError

BODIES = {"text/plain": "text", "text/html": "html"}

_UNKNOWN = "application/octet-stream"
_VAGUE_TYPES = (_UNKNOWN, "text/plain")
# The file is encoded together with a Mac's own data, or is not in the message at all.
_NOT_THE_FILE = ("application/applefile", "application/mac-binhex40", "message/external-body")
# Not after a line such as "--- Original message ---", which opens a quotation.
_PART_HEADERS = re.compile(
    rb"^--(?![^\n]{1,80}? [^\n]{0,80}--\r?$)\S[^\n]{0,80}\n((?:[^\r\n][^\n]{0,1000}\n){1,20})", re.MULTILINE
)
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
        self._visit(message := self._parser.parse(raw), is_forwarded=False)
        is_cut = message.kind == "multipart/mixed" and message.has(errors.CloseBoundaryNotFoundDefect)
        if is_cut and not (self.attachments or self.damage):
            self.damage.append("it has no proper end, so an attachment may be missing")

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
            elif _is_body(part):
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
        if wrappers.PGP_MESSAGE.search(text):
            raise UnreadableError("it is encrypted")
        # Old programs put their files in the text.
        for start in _UUENCODED.finditer(text):
            end = re.compile(rb"\nend\b|\Z").search(text, start.end())
            assert end is not None
            name = headers.text_of(start[1], None)
            inner = self._parser.file(name, text[start.start() : end.end()], part, "uue")
            inner.cut_off = not end[0]
            self._visit(inner, is_forwarded)
        self._require_no_parts_in(text)

    def _visit_attachment(self, part: Part, is_forwarded: bool) -> None:
        kind, names, content = part.kind, list(filter(None, map(safe_name, part.names))), part.content()
        name = next(filter(None, (self._match(each, names) for each in _kinds(kind, names, content))), None)
        wrapper = wrappers.wrapper_of(kind, names, content)
        del content  # it may be large, and is decoded anew with more care
        # These are how mail travels, and no file that anybody attached. So a star does not ask for them.
        is_envelope = kind in FORWARDS or wrapper == "winmail" or (wrapper == "smime" and not _inner(part))
        if is_envelope and self._patterns.matches("any name"):
            name = None
        if name is not None:
            self._take(part, name)
        elif not is_envelope:
            self.ignored.append(safe_name(part.name) or f"attachment{next(_extensions(kind), '')}")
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
        if content.startswith(wrappers.APPLE_SINGLE):
            raise UnreadableError(
                f"{part.label} was sent as application/applefile, and not as the file itself"
            )
        if part.kind in _NOT_THE_FILE:
            raise UnreadableError(f"{part.label} was sent as {part.kind}, and not as the file itself")
        self.attachments.append(Attachment(name, part.name, part.kind, content))
        # A message of one part has no boundary to show its end.
        is_open_ended = not part.depth and not part.raw.endswith((b"\n", b"="))
        if part.cut_off or (is_open_ended and judge(io.BytesIO(content), name)[0] is Ending.CUT):
            raise UnreadableError(f"it has no proper end, so {name!r} may be cut short")

    def _open(self, part: Part, wrapper: wrappers.Wrapper, is_forwarded: bool) -> None:
        if wrapper == "message":
            self._visit(self._parser.parse(part.exact_content(), part), is_forwarded=True)
        elif wrapper != "smime":
            wrappers.require_nothing_inside(wrapper, part, self._patterns)
        elif signed := wrappers.signed_content(part.exact_content(), part.label):
            if _inner(part) is None and wrappers.wrapper_of("", [], signed) == "message":
                self._visit(self._parser.parse(signed, part), is_forwarded)
            else:
                name = posixpath.splitext(safe_name(part.name))[0]
                self._visit(self._parser.file(name, signed, part), is_forwarded)

    def _match(self, kind: str, given: list[str]) -> str | None:
        """The name under which a part matches: one that it was given, or that with its type's extension."""
        names = list(filter(None, map(safe_name, given)))
        extensions = [] if names and kind in _VAGUE_TYPES else [*_extensions(kind), ""]
        typed = (next(iter(names), "attachment") + extension for extension in extensions)
        return next(filter(self._patterns.matches, (*names, *typed)), None)

    def _is_wanted(self, block: bytes) -> bool:
        """Whether these headers, which the parser took for text, are those of a part that matters."""
        text = ";".join(block.decode("ascii", "surrogateescape").splitlines())
        declared = re.search(r"(?i)content-type:\s*(\S+)", text)
        kind, names = declared and headers.media_type(declared[1]), headers.file_names(text)
        if not names and (kind is None or kind in BODIES or kind.startswith("multipart/")):
            return False
        kind = kind or _UNKNOWN
        wrapper = wrappers.wrapper_of(kind, names)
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


def _is_body(part: Part) -> bool:
    """A part with no valid type counts as plain text, whatever it holds."""
    if part.kind not in BODIES or part.names or part.get_content_disposition() == "attachment":
        return False
    return extension_for(part.content()) in ("", ".xml", ".json")


def _kinds(declared: str, names: list[str], content: bytes) -> list[str]:
    """The types that an attachment may have. Only its content can overrule a known extension."""
    extension = extension_for(content)
    named = mimetypes.types_map.get(posixpath.splitext(names[0].lower())[1]) if names else None
    if named not in (None, _UNKNOWN):
        return [declared if extension in _extensions(declared) else _UNKNOWN]
    if extension and (declared in _VAGUE_TYPES or not mimetypes.guess_extension(declared)):
        return [declared, mimetypes.types_map.get(extension, _UNKNOWN)]
    return [declared]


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


def _inner(part: Part) -> str | None:
    return wrappers.inner_name(safe_name(part.name))
