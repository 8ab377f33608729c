"""The units that wait in a folder, kept so that a hundred thousand of them do not stop the event loop.

A full garbage collection stops every thread while it walks all objects, but it passes over flat tuples of
text and numbers. So that is what is kept here, and a `Sighting` is made only while it is looked at.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import attrs

from jobflow.files.readiness import NotReady
from jobflow.pollers.folder.units import Unit
from jobflow.protocols.filesystem import Entry
from jobflow.runtime.threads import sorted_gently

#: Each order's key, from a unit's name and its time of modification.
ORDERS: Mapping[str, Callable[[str, float], Any]] = {
    "oldest": lambda name, modified: (modified, name),
    "newest": lambda name, modified: (-modified, name),
    "name": lambda name, modified: name,
    "name_descending": lambda name, modified: name,
}

# A row is six values of the sighting, then the fields of its `NotReady`, then the fields of each file.
_NO_OBJECTION = (None,) * len(NotReady._fields)
_OBJECTION, _FILES, _WIDTH = 6, 6 + len(NotReady._fields), len(Entry._fields)


@attrs.define(eq=False)
class Sighting:
    """A unit that was seen and not yet taken: since when it is unchanged, and why it is not ready."""

    unit: Unit
    since: float  # on our monotonic clock: a file's own times may be a year old, or another host's
    objection: NotReady | None = None
    objected_since: float = math.inf


class Backlog:
    """Sightings by their units' names. Each read gives a copy, so `put` it back after a change."""

    def __init__(self) -> None:
        self._rows: dict[str, tuple[Any, ...]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, name: str) -> Sighting:
        row = self._rows[name]
        since, modified, fingerprint, is_folder, lacks, objected_since = row[:_OBJECTION]
        files = tuple([Entry._make(row[at : at + _WIDTH]) for at in range(_FILES, len(row), _WIDTH)])
        objection = None if row[_OBJECTION] is None else NotReady._make(row[_OBJECTION:_FILES])
        unit = Unit(name, files, fingerprint, modified, is_folder, lacks)
        return Sighting(unit, since, objection, objected_since)

    def get(self, name: str) -> Sighting | None:
        return self[name] if name in self._rows else None

    def put(self, seen: Sighting) -> None:
        name, files, fingerprint, modified, is_folder, lacks = seen.unit
        facts = seen.since, modified, fingerprint, is_folder, lacks, seen.objected_since
        self._rows[name] = (*facts, *(seen.objection or _NO_OBJECTION), *chain.from_iterable(files))

    def discard(self, name: str) -> None:
        self._rows.pop(name, None)

    def since(self, name: str) -> float:
        return self._rows[name][0]  # type: ignore[no-any-return]

    def in_order(self, order: str) -> Iterator[str]:
        key, rows = ORDERS[order], self._rows
        names = sorted_gently(rows, lambda name: key(name, rows[name][1]))
        return reversed(list(names)) if order == "name_descending" else names
