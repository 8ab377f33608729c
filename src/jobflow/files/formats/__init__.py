"""Telling from a file's structure that it is cut short. Each check takes linear time, and a few megabytes."""

import io
import posixpath
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from jobflow.files.formats import binary, text
from jobflow.files.formats.content import Content, CutShortError, Ending, TooComplexError

__all__ = ["Ending", "extension_for", "judge"]

_NEVER = b"(?!)"


class Format(NamedTuple):
    """A format that shows a cut."""

    name: str
    check: Callable[[Content], Ending]
    extensions: tuple[str, ...]
    signature: bytes  # a pattern for a start that shows the format, whatever the file's name
    start: bytes = _NEVER  # one for other starts, which count under the name of any format here
    own_start: bytes = _NEVER  # one for those that count only under its own


_OFFICE = (".docx", ".docm", ".xlsx", ".xlsm", ".pptx", ".odt", ".ods", ".odp")
FORMATS = (
    Format("PDF", binary.pdf, (".pdf",), rb"%PDF", rb".{1,1024}%PDF-"),
    Format("TIFF", binary.tiff, (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]"),
    Format("JPEG", binary.jpeg, (".jpg", ".jpeg", ".jpe", ".jfif"), rb"\xff\xd8\xff"),
    Format("PNG", binary.png, (".png",), rb"\x89PNG"),
    Format("gzip", binary.gzip, (".gz", ".tgz"), rb"\x1f\x8b\x08"),
    Format("ZIP", binary.zip_archive, (".zip", *_OFFICE), b"(PK00|PK\7\x08)?PK\3\4|PK\5\6"),
    # An Office file that has a password is one of these, and no ZIP.
    Format("a compound file", binary.compound_file, (), _NEVER, rb"\xd0\xcf\x11\xe0.{24}\xfe\xff"),
    Format(
        "XML",
        text.xml,
        (".xml",),
        rb"\s*<(\?xml|\?x?m?\Z|(?!html)[\w:.-]+\s[^<>]*xmlns)",
        rb"(?i)\s*<(?!(!doctype )?html)",
        rb"\s*<",
    ),
    Format(
        "JSON",
        text.json,
        (".json",),
        rb'\s*(\{\s*"|\[\s*([\[{"]|-?[\d.]+\s*,))',
        rb"\s*(\{|\[\s*[^\s\]]*\s*\])",
        rb'\s*(\[|/[/*]|(-?\d[\d.eE+-]*|true|false|null|"(\\.|[^"\\])*"?)\s*\Z)',
    ),
)
_BY_EXTENSION = {extension: each for each in FORMATS for extension in each.extensions}
# Their first cell may be any text.
_TABLES = (".csv", ".tsv")


def judge(stream: BinaryIO, name: str) -> tuple[Ending, str]:
    """How a file ends, and a clause that says so if it is not plainly whole."""
    content, extension = Content(stream), posixpath.splitext(name)[1].lower()
    named = _BY_EXTENSION.get(extension)
    kind = _format_of(content, named)
    unlike = Ending.CUT, f"its name says {named and named.name}, but it does not start like that"
    if kind is None or (extension in _TABLES and kind.name in ("XML", "JSON")):
        return unlike if named else (Ending.WHOLE, "")
    try:
        ending = kind.check(content)
    except CutShortError:
        return Ending.CUT, f"it starts like {kind.name} but is cut short"
    except TooComplexError as error:
        return Ending.CUT, f"it cannot be checked as {kind.name}: {error}. Use Quiet(check_content=False)"
    if ending is Ending.DAMAGED and named not in (None, kind):
        return unlike
    return ending, f"it ends in bytes that may be no part of the {kind.name}"


def _format_of(content: Content, named: Format | None) -> Format | None:
    tries = [(each, each.signature) for each in FORMATS]
    if named:
        tries += [(named, named.own_start), *((each, each.start) for each in (named, *FORMATS))]
    return next((each for each, pattern in tries if content.starts_like(pattern)), None)


def extension_for(start: bytes) -> str:
    """The usual extension of the format that some content starts like, if any."""
    kind = _format_of(Content(io.BytesIO(start)), None)
    return kind.extensions[0] if kind else ""
