"""From a name that a sender or an item gave to a file name that any filesystem takes as plain text."""

import re
from collections import Counter

from jobflow.files.names import DEVICE, composed, fitted

# Separators, what Windows and its shares refuse, controls, and the marks that disguise an extension.
_UNSAFE = re.compile(r'[/\\:*?"<>|\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]')


def harmless(text: str) -> str:
    """Text that can be a piece of one name."""
    return _UNSAFE.sub("_", composed(text))


def safe_name(name: str) -> str:
    """One path segment that is not hidden, and so not one of ours. Empty if nothing is left of the name."""
    name = harmless(name.strip()).rstrip(". ")
    return f"_{name}" if name.startswith(".") or DEVICE.match(name) else name


class Namer:
    """Numbers the repeats among one item's names, even those that differ only in letter case."""

    def __init__(self, *reserved: str) -> None:
        self._given = {name.casefold() for name in reserved}
        self._repeats: Counter[str] = Counter()

    def unique(self, name: str) -> str:
        candidate = fitted(name)
        while candidate.casefold() in self._given:
            self._repeats[name] += 1
            candidate = fitted(name, insert=f" ({self._repeats[name] + 1})")
        self._given.add(candidate.casefold())
        return candidate
