"""Names that Windows and its shares refuse, written with private-use characters.

This is the mapping of Services for Macintosh, so macOS and Linux clients of a share show the original names.
"""

import re

_ANYWHERE = {code: 0xF000 + code for code in range(1, 32)} | {
    ord(character): code for code, character in enumerate('"*:<>?\\|', 0xF020)
}
_AT_THE_END = {" ": "\uf028", ".": "\uf029"}
_BACK = {mapped: code for code, mapped in _ANYWHERE.items()} | {
    ord(v): ord(k) for k, v in _AT_THE_END.items()
}


def to_windows(segment: str) -> str:
    if segment in (".", ".."):
        return segment
    return re.sub(r"[ .]\Z", lambda end: _AT_THE_END[end[0]], segment.translate(_ANYWHERE))


def from_windows(segment: str) -> str:
    """A name that the mapping cannot have made stays as it is."""
    original = segment.translate(_BACK)
    return original if to_windows(original) == segment else segment
