"""Errors gathered with their places, to be raised as one."""

import json
import re
from collections.abc import Iterable
from typing import TypeAlias

from jobflow.values.errors import ConfigError

#: The keys and indexes that lead to a value.
Place: TypeAlias = tuple[str | int, ...]


def format_place(place: Place) -> str:
    """As TOML would name it: `jobs."scan in".schedule[0]`."""
    text = ""
    for step in place:
        if isinstance(step, int):
            text += f"[{step}]"
        else:
            text += "." + (step if re.fullmatch(r"[\w-]+", step) else json.dumps(step, ensure_ascii=False))
    return text.removeprefix(".")


def abridged(text: str) -> str:
    """For a message. None of a long text is kept, since a secret that is cut short could not be masked."""
    return text if len(text) <= 80 else "<a long text>"


def without(secrets: Iterable[str], message: str) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        for spelling in (secret, repr(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]):
            # Not inside a word: a secret as short as "a" would otherwise leave nothing to read.
            message = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", "***", message, flags=re.I)
    return message


class Problems:
    """Gathers the errors of one file or definition, and keeps secrets out of their messages."""

    def __init__(self) -> None:
        self._found: dict[tuple[Place, str], None] = {}
        self._secrets: dict[Place, set[str]] = {}

    def add(self, place: Place, message: str) -> None:
        self._found[place, message] = None

    def hide(self, place: Place, secret: str) -> None:
        """Keep a value out of the messages about its place, and about all that contains it."""
        for length in range(len(place) + 1):
            self._secrets.setdefault(place[:length], set()).add(secret)

    def raise_any(self, subject: str) -> None:
        lines = []
        for place, message in self._found:
            # An error that is placed at one setting may quote its neighbours.
            message = without(self._secrets.get(place[:-1], ()), message)
            lines.append(f"{format_place(place)}: {message}" if place else message)
        if lines:
            count = "an error" if len(lines) == 1 else f"{len(lines)} errors"
            raise ConfigError("\n  ".join([f"{subject} has {count}:", *lines])) from None
