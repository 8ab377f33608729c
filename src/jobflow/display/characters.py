"""Escaping untrusted text for display, and measuring its width."""

from unicodedata import category, east_asian_width

_JOINERS = "\u200c\u200d"  # part of the spelling of Persian, of Indic scripts and of emoji
_GAP = "..."


def visible(text: str) -> str:
    """Spell out what a terminal would obey, what reorders text, and what UTF-8 or XML cannot hold."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in _JOINERS or category(char) == "Zs" else ascii(char)[1:-1]
        for char in text
    )


def indented(text: str) -> str:
    """`visible` text of several lines, set in so that none can pass for a line of what surrounds it."""
    return "\n".join(f"  {visible(line)}" for line in text.rstrip().split("\n"))


def width(text: str) -> int:
    """The columns that visible text takes in a terminal."""
    return len(text) if text.isascii() else sum(map(_width, text))


def _width(char: str) -> int:
    if category(char) in ("Mn", "Me", "Cf") or "\u1160" <= char <= "\u11ff":  # the latter join a syllable
        return 0
    return 2 if east_asian_width(char) in "WF" else 1


def fitted(text: str, columns: int) -> str:
    """Visible text of at most that width. The middle goes, since names differ most at their ends."""
    if len(text) > 8 * columns:
        text = text[: 4 * columns] + text[-4 * columns :]
    elif width(visible(text)) <= columns:
        return visible(text)
    text, room = visible(text), columns - len(_GAP)
    return _start_of(text, room - room // 3) + _GAP + _start_of(text[::-1], room // 3)[::-1]


def _start_of(text: str, columns: int) -> str:
    for index, char in enumerate(text):
        columns -= _width(char)
        if columns < 0:
            return text[:index]
    return text
