"""Telling from its content that a PDF, ZIP, XML or JSON file is cut short."""

import codecs
import io
import re
from collections.abc import Iterator
from enum import Enum
from typing import BinaryIO

_CHUNK = 1024 * 1024
_SIGNATURES = (b"%PDF-", b"PK\x03\x04")
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# These may open with a tag that they never close.
_LOOSE_MARKUP = (".htm", ".html", ".log", ".md", ".ofx", ".qfx", ".sgml", ".txt")
_JSON_OUTSIDE_STRINGS = re.compile(r"[\s\d{}\[\],:.+\-Eaeflnrstu]*")


class Ending(Enum):
    """What a file's last bytes say about whether it was written to its end."""

    WHOLE = "whole"  # or of a format that does not show a cut
    DOUBTFUL = "doubtful"
    CUT = "cut"


def ending(stream: BinaryIO, name: str) -> tuple[Ending, str]:
    """How a file ends, and the format that it starts like. Reads in pieces, whatever its size."""
    head = stream.read(1024)
    if any(signature.startswith(head) for signature in _SIGNATURES):
        return Ending.CUT, "PDF" if head.startswith(b"%") else "ZIP"
    if head.startswith(b"%PDF-"):
        return _pdf_ending(stream), "PDF"
    if head.startswith(b"PK\x03\x04"):
        return _zip_ending(stream), "ZIP"

    encoding = "utf-16" if head.startswith(_UTF16_MARKS) else "utf-8-sig"
    start = head.decode(encoding, "replace").lstrip().lower()
    stream.seek(0)
    loose = name.lower().endswith(_LOOSE_MARKUP) or start.startswith(("<html", "<!doctype html"))
    if start.startswith("<?xml") or (start.startswith("<") and not loose):
        return _xml_ending(stream, encoding), "XML"
    if start.startswith(("{", "[")):
        return _json_ending(stream, encoding), "JSON"
    return Ending.WHOLE, ""


def _pdf_ending(stream: BinaryIO) -> Ending:
    stream.seek(max(0, stream.seek(0, io.SEEK_END) - 64 * 1024))
    tail = stream.read().rstrip(b" \t\r\n\f\0")
    if tail.endswith(b"%%EOF"):
        return Ending.WHOLE
    # Some producers append bytes after the mark, but a cut in a later revision looks the same.
    return Ending.DOUBTFUL if b"%%EOF" in tail[-1024:] else Ending.CUT


def _zip_ending(stream: BinaryIO) -> Ending:
    import zipfile

    try:
        with zipfile.ZipFile(stream) as archive:
            # A directory that does not reach back to the first byte is that of an archive stored inside.
            whole = any(member.header_offset == 0 for member in archive.infolist())
    except (zipfile.BadZipFile, ValueError):
        return Ending.CUT
    except NotImplementedError:  # a directory from a newer version of the format is still a directory
        return Ending.WHOLE
    return Ending.WHOLE if whole else Ending.DOUBTFUL


def _text(stream: BinaryIO, encoding: str) -> Iterator[str]:
    # Only the structure matters, and that is ASCII in every encoding that gets here.
    return map(
        codecs.getincrementaldecoder(encoding)("replace").decode, iter(lambda: stream.read(_CHUNK), b"")
    )


def _xml_ending(stream: BinaryIO, encoding: str) -> Ending:
    from xml.parsers import expat

    at_end_of_input = {
        expat.errors.XML_ERROR_NO_ELEMENTS,
        expat.errors.XML_ERROR_UNCLOSED_TOKEN,
        expat.errors.XML_ERROR_UNCLOSED_CDATA_SECTION,
    }
    parser, chunks = expat.ParserCreate(), _text(stream, encoding)
    try:
        parser.Parse(next(chunks, "").lstrip().replace("\ufffd", "_"))
        for chunk in chunks:
            parser.Parse(chunk.replace("\ufffd", "_"))
        parser.Parse("", True)
    except expat.ExpatError as error:
        # Any other error is the handler's business.
        return Ending.CUT if expat.ErrorString(error.code) in at_end_of_input else Ending.WHOLE
    return Ending.WHOLE


def _json_ending(stream: BinaryIO, encoding: str) -> Ending:
    depth, in_string, escape = 0, False, ""
    for chunk in _text(stream, encoding):
        text = re.sub(r"(?s)\\.", "", escape + chunk)
        escape = "\\" if text.endswith("\\") else ""
        parts = text.removesuffix("\\").split('"')
        outside = "".join(parts[in_string::2])
        if not _JSON_OUTSIDE_STRINGS.fullmatch(outside):
            return Ending.WHOLE  # it only started like JSON
        depth += outside.count("{") + outside.count("[") - outside.count("}") - outside.count("]")
        in_string ^= len(parts) % 2 == 0
    return Ending.CUT if in_string or depth > 0 else Ending.WHOLE
