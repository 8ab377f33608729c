"""A file as the checks of its format read it: in small pieces, and within a budget."""

import io
import json
import re
from collections.abc import Iterator
from enum import Enum
from typing import BinaryIO

from jobflow.files.systems.local import CHUNK

MAX_READS = 1_000_000
_HEAD, _SHORT_PADDING, _MIB = 4096, 1024, 1 << 20


class Ending(Enum):
    """What a file's structure says about whether it was written to its end."""

    WHOLE = "whole"  # or of a format that does not show a cut
    DAMAGED = "damaged"  # in a way that no cut explains, which is the handler's business
    DOUBTFUL = "doubtful"  # whole, unless what follows its end is the start of more
    CUT = "cut"


class CutShortError(Exception):
    """The file ends, or turns to zeros, before its structure does."""


class TooComplexError(Exception):
    """Checking the file would take more time or memory than its size accounts for."""


class Content:
    """An open file."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        head = self.head = stream.read(_HEAD)
        self.size = len(head) if len(head) < _HEAD else stream.seek(0, io.SEEK_END)
        self.encoding = json.detect_encoding(head)  # by a byte order mark, or by the zeros of UTF-16
        self._head_as_text = head.decode(self.encoding, "ignore").encode()
        self._reads_left, self._bytes_left = MAX_READS, 4 * self.size + _MIB

    def starts_like(self, pattern: bytes) -> bool:
        """As bytes, or as Unicode text with no byte order mark."""
        heads = [self.head] if self.encoding == "utf-8" else [self.head, self._head_as_text]
        return any(re.match(pattern, head, re.DOTALL) for head in heads)

    def peek(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes."""
        self._reads_left -= 1
        if self._reads_left < 0 or self._bytes_left < 0 or count > 8 * _MIB:
            raise TooComplexError("it has too many parts")
        self._stream.seek(min(offset, self.size))
        self._bytes_left -= len(data := self._stream.read(count))
        return data

    def read(self, offset: int, count: int) -> bytes:
        """Bytes that the file's structure says are there."""
        if offset + count > self.size or len(data := self.peek(offset, count)) < count:
            raise CutShortError
        return data

    def chunks(self, size: int = CHUNK) -> Iterator[bytes]:
        self._stream.seek(0)
        return iter(lambda: self._stream.read(size), b"")

    def backwards(self, mark: bytes, after: int = 0) -> Iterator[int]:
        """The offset of each occurrence of a mark, from the last one."""
        end, step = self.size, _HEAD
        while end > after:
            start = max(after, end - step)
            data = self.peek(start, end - start + len(mark) - 1)
            at = len(data)
            while (at := data.rfind(mark, 0, at + len(mark) - 1)) >= 0:
                yield start + at
            end, step = start, _MIB

    def end_of_last(self, mark: bytes, after: int = 0) -> int:
        for offset in self.backwards(mark, after):
            return offset + len(mark)
        raise CutShortError

    def ending_at(self, end: int) -> Ending:
        """For a file whose structure ends at that offset."""
        if end > self.size:
            raise CutShortError
        is_padding = self.size - end <= _SHORT_PADDING and not self.peek(end, _HEAD).strip(b" \t\r\n\f\0\x1a")
        return Ending.WHOLE if is_padding else Ending.DOUBTFUL
