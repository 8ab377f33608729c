"""The checks of binary formats. Each raises `CutShortError` if the file is cut."""

import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import NamedTuple

from jobflow.files.formats.content import Content, CutShortError, Ending, TooComplexError

#: A gzip file may unpack to this many bytes, and 100 more for each of its own.
MAX_UNPACKED = 4 << 30

_PDF_GOES_ON = re.compile(rb"(\s|%[^\r\n]*+)*+(\d+\s+\d+\s+obj|xref|endstream|(\d+ \d+( o?b?)?|xre?)\Z)")
_LINEARIZED = re.compile(rb"<<(?=[^>]*/Linearized\b)[^>]*/L\s+(\d{1,20})")


def pdf(content: Content) -> Ending:
    """Each revision ends with a mark, and so does the first page of a linearized file."""
    end = content.end_of_last(b"%%EOF")
    if _PDF_GOES_ON.match(content.peek(end, 1024)):
        raise CutShortError
    if stated := _LINEARIZED.search(content.head[:1024]):
        length, marks = int(stated[1]), islice(content.backwards(b"%%EOF"), 2)
        if content.size < length or (end + len(b"\r\n") < length and len(list(marks)) < 2):
            raise CutShortError
    return content.ending_at(end)


def jpeg(content: Content) -> Ending:
    """The end mark counts only after the segments that lead to the image, which may hold thumbnails."""
    at = 2
    while (segment := content.peek(at, 8).ljust(8, b"\0"))[0] == 0xFF and segment[1] not in b"\xd9\xda":
        if segment[1] == 0xE0 and not segment[4:].isalpha():  # it should say JFIF, so its length is damaged
            break
        at += 1 if segment[1] == 0xFF else 2 + int.from_bytes(segment[2:4])
    end = content.end_of_last(b"\xff\xd9", after=at)
    if content.peek(end, 2) == b"\xff\xd8":  # cameras add further images
        raise CutShortError
    return content.ending_at(end)


def png(content: Content) -> Ending:
    """The end mark counts only after the other chunks, as far as those can be followed."""
    at = 8
    while (chunk := content.read(at, 8))[4:].isalpha() and chunk[4:] != b"IEND":
        at += 12 + int.from_bytes(chunk[:4])
    return content.ending_at(content.end_of_last(b"IEND\xaeB`\x82", after=at))


def gzip(content: Content) -> Ending:
    """Only unpacking finds the end of a member. What is unpacked is dropped at once."""
    member, end, room = zlib.decompressobj(wbits=31), 0, MAX_UNPACKED + 100 * content.size
    for data in content.chunks(16_384):  # which unpacks to 17 MB at the most
        while data:
            if member.eof:
                if not b"\x1f\x8b\x08".startswith(data[:3]):
                    return content.ending_at(end)
                member = zlib.decompressobj(wbits=31)
            try:
                room -= len(member.decompress(data))
            except zlib.error:  # as zeros in place of its end would cause
                raise CutShortError from None
            if room < 0:
                raise TooComplexError(f"it unpacks to over {MAX_UNPACKED >> 30} GiB, and 100 times its size")
            end, data = end + len(data) - len(member.unused_data), member.unused_data
    if not member.eof:
        raise CutShortError
    return Ending.WHOLE


def zip_archive(content: Content) -> Ending:
    """The end record must point to a directory just before it. That of an archive stored inside does not."""
    for at in content.backwards(b"PK\5\6"):
        with suppress(CutShortError):
            size, start, comment = struct.unpack("<IIH", content.read(at + 12, 10))
            locator = content.peek(max(0, at - 20), 16)
            if locator.startswith(b"PK\6\7"):
                is_own = content.read(int.from_bytes(locator[8:], "little"), 4) == b"PK\6\6"
            else:
                is_own = (start + size) % 2**32 == at % 2**32
            if is_own:
                return content.ending_at(at + 22 + comment)
    raise CutShortError


def compound_file(content: Content) -> Ending:
    """It is made of whole sectors, and its header says which have its directory and its first table."""
    shift, directory, table = struct.unpack("<H16xI24xI", content.read(30, 50))
    if not all(any(content.read((sector + 1) << min(shift, 12), 512)) for sector in (directory, table)):
        raise CutShortError
    return content.ending_at(content.size + -content.size % 512)


class _Field(NamedTuple):
    """Where the values of one tag of a TIFF directory are."""

    code: str  # of one value, for `struct`
    offset: int
    size: int

    def values(self, content: Content) -> Iterator[int]:
        return (value for (value,) in struct.iter_unpack(self.code, content.read(self.offset, self.size)))


# For each type of value, an unsigned integer of its size.
_TIFF_TYPES = dict(enumerate("xBBHIQBBHIQIQI")) | dict.fromkeys((16, 17, 18), "Q")
_COMPRESSION, _STRIPS = 259, 273
# The tags for where the pieces of an image start, and for how long they are: strips, tiles and old JPEG.
_PIECES = {_STRIPS: 279, 324: 325, 513: 514}
_SIDE_DIRECTORIES = (330, 34665, 34853)  # smaller images, Exif and GPS


def tiff(content: Content) -> Ending:
    """Each page has a directory, which points to its image and to the next page's."""
    order, is_big = "<" if content.head[:2] == b"II" else ">", b"+" in content.head[2:4]
    first = _Field(order + "Q", 8, 8) if is_big else _Field(order + "I", 4, 4)
    (offset,), end, seen = first.values(content), 0, {0}
    if not offset:  # writers fill it in last
        raise CutShortError
    while offset not in seen:
        seen.add(offset)
        fields, link = _tiff_directory(content, first, offset)
        end = max(end, _tiff_end(content, fields, link))
        for tag in fields.keys() & _SIDE_DIRECTORIES:
            with suppress(CutShortError):  # editors leave these dangling in whole files
                for side in fields[tag].values(content):
                    end = max(end, _tiff_end(content, *_tiff_directory(content, first, side)))
        (offset,) = link.values(content)
    # Uncompressed pixels may be zeros, so only time can tell those from a preallocated end.
    return content.ending_at(end) if any(content.peek(max(0, content.size - 256), 256)) else Ending.DOUBTFUL


def _tiff_directory(content: Content, pointer: _Field, offset: int) -> tuple[dict[int, _Field], _Field]:
    """Its fields by tag, and its link to the next directory. `pointer` is any link of this file."""
    order, word = pointer.code[0], pointer.code[1]
    header = _Field(pointer.code, offset, 8) if word == "Q" else _Field(order + "H", offset, 2)
    (count,), entry = header.values(content), struct.Struct(f"{order}HH{word}{word}")
    fields, at = {}, offset + header.size
    for tag, kind, number, value in entry.iter_unpack(content.read(at, count * entry.size)):
        at += entry.size
        code = order + _TIFF_TYPES.get(kind, "x")
        size = number * struct.calcsize(code)
        if "x" not in code:
            fields[tag] = _Field(code, value if size > pointer.size else at - pointer.size, size)
    # Zeros read as entries with no type, or as a directory with none that leaves room for them.
    if not kind if count else at + pointer.size < content.size:
        raise CutShortError
    return fields, pointer._replace(offset=at)


def _tiff_end(content: Content, fields: Mapping[int, _Field], link: _Field) -> int:
    """The end of all that a directory points to."""
    end = max(field.offset + field.size for field in (link, *fields.values()))
    is_compressed = _COMPRESSION in fields and any(code > 1 for code in fields[_COMPRESSION].values(content))
    for tag in fields.keys() & _PIECES:
        lengths = fields[_PIECES[tag]].values(content) if _PIECES[tag] in fields else ()
        for start, length in zip(fields[tag].values(content), chain(lengths, repeat(0)), strict=False):
            if tag == _STRIPS and not start:
                raise CutShortError
            end = max(end, start + length)
            # Zeros are pixels too, but no compression ends in many.
            is_last = is_compressed and start + length == content.size and length >= 16
            if is_last and not any(content.read(max(start, content.size - 256), min(length, 256))):
                raise CutShortError
    if end > content.size:
        raise CutShortError
    return end
