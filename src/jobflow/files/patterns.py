"""File name patterns: `*` and `?`, and nothing else."""

import fnmatch
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TypeAlias

import attrs

from jobflow.files.names import composed
from jobflow.values.errors import ConfigError

PatternText: TypeAlias = str | Iterable[str]

MAX_PATTERN_LENGTH = 255

#: Hidden files, what programs write on their way, and what file managers and servers keep for themselves.
TEMPORARY = (
    *(".*", "~$*", "*~", "*.tmp", "*.temp", "*.swp", "*.lock"),
    # Downloads, uploads and sync tools.
    *("*.part", "*.partial", "*.filepart", "*.crdownload", "*.download", "*.opdownload", "*.crswap"),
    *("*.!sync", "*.!ut", "*.!qb", "*.aria2", "*._COPYING_", "*.driveupload", "*.drivedownload"),
    *("*.incomplete", "*.inprogress", "*.uploading", "_temporary", "DfsrPrivate"),
    # Recycle bins and snapshots.
    *("$RECYCLE.BIN", "RECYCLER", "#recycle", "@Recycle", "@Recycle.bin", "Network Trash Folder"),
    *("#snapshot", "~snapshot", "@Recently-Snapshot", "@GMT-*", "lost+found"),
    *("Thumbs.db", "ehthumbs.db", "desktop.ini", "System Volume Information"),
    *("@eaDir", "@tmp", "@sharebin", "__MACOSX", "Temporary Items"),
)


def split_patterns(text: PatternText, name: str = "pattern") -> tuple[str, ...]:
    """Read comma-separated patterns, or a list, whose entries may hold commas."""
    if "://" in str(text):  # not quoted, since it may hold a password
        raise ConfigError(f"{name}= holds a URL. Give the folder as the location, and only names here.")
    if isinstance(text, str):
        globs = tuple(filter(None, (part.strip() for part in text.split(","))))
    else:
        globs = tuple(text) if isinstance(text, Iterable) else ()
    if not globs or not all(isinstance(glob, str) and 0 < len(glob) <= MAX_PATTERN_LENGTH for glob in globs):
        raise ConfigError(f"{name}={text!r} is not allowed. Use '*', '*.xml, *.pdf' or a list of patterns.")
    for glob in globs:
        if re.search(r"/|\\\*", glob):
            raise ConfigError(
                f"{name}={glob!r} holds a path. Match names, and use recursive=True for subfolders."
            )
        if isinstance(text, str) and re.search(r"[^\s*][;| ] *\*\.|\.\{", glob) and re.match(r"\*\.", glob):
            raise ConfigError(
                f"{name}={text!r} looks like several patterns. Separate them with commas: '*.xml, *.pdf'. "
                "If it is one, put it in a list."
            )
    return globs


@lru_cache(maxsize=256)  # every folder has the long list of temporary names
def _compile(globs: tuple[str, ...], flags: int) -> re.Pattern[str]:
    translated = (fnmatch.translate(composed(glob).replace("[", "[[]")) for glob in globs)
    return re.compile("|".join(translated) or "(?!)", flags)


@attrs.frozen
class Patterns:
    """A list of name patterns, in which only * and ? are special."""

    globs: tuple[str, ...]
    ignore_case: bool = False
    _exact: re.Pattern[str] = attrs.field(init=False, eq=False, repr=False)
    _any_case: re.Pattern[str] = attrs.field(init=False, eq=False, repr=False)

    @_exact.default
    def _compile_exact(self) -> re.Pattern[str]:
        return _compile(self.globs, re.IGNORECASE if self.ignore_case else 0)

    @_any_case.default
    def _compile_any_case(self) -> re.Pattern[str]:
        return _compile(self.globs, re.IGNORECASE)

    def matches(self, name: str) -> bool:
        return self._exact.match(composed(name)) is not None

    def matches_in_any_case(self, name: str) -> bool:
        return self._any_case.match(composed(name)) is not None

    def common_name(self, other: "Patterns") -> str | None:
        """A name that both match, or None if there is none."""
        strict, lenient = (other, self) if self.ignore_case else (self, other)
        for first in strict.globs:
            for second in lenient.globs:
                name = _common_name(composed(first), composed(second), lenient.ignore_case)
                if name is not None:
                    # A leading star may match nothing, but ".xml" would be a hidden file.
                    return "a" + name if first[0] == second[0] == "*" and name[:1] in ("", ".") else name
        return None

    def covers(self, other: "Patterns") -> bool:
        """Whether it is plain from the text that this matches every name that `other` does."""
        if "*" in self.globs:
            return True
        return set(other.globs) <= set(self.globs) and self.ignore_case >= other.ignore_case

    def __str__(self) -> str:
        return ", ".join(self.globs)


def _common_name(first: str, second: str, fold_second: bool) -> str | None:
    """Walk both patterns at once, breadth first, so the name that is found is short."""

    def steps(i: int, j: int) -> Iterator[tuple[int, int, str]]:
        a, b = first[i : i + 1], second[j : j + 1]
        if a == "*":
            yield i + 1, j, ""
        if b == "*":
            yield i, j + 1, ""
        if a and b:
            literals = [char for char in (a, b) if char not in "*?"]
            if len(literals) < 2 or re.fullmatch(re.escape(b), a, re.IGNORECASE if fold_second else 0):
                yield i + (a != "*"), j + (b != "*"), literals[0] if literals else "a"

    queue, seen = deque([(0, 0, "")]), {(0, 0)}
    while queue:
        i, j, name = queue.popleft()
        if (i, j) == (len(first), len(second)):
            return name
        for next_i, next_j, char in steps(i, j):
            if (next_i, next_j) not in seen:
                seen.add((next_i, next_j))
                queue.append((next_i, next_j, name + char))
    return None
