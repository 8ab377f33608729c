"""The keys that a source goes on listing, for a job that has no slots to say when they may run again.

Each has a note, which outlives its item's record. The note is written after the item is added, so a crash
between the two may repeat the task once, and cannot lose it.
"""

import hashlib
import json
from collections.abc import Mapping

from jobflow.model.context import Slot
from jobflow.protocols.clock import Clock
from jobflow.protocols.store import Store
from jobflow.state.codec import Stored
from jobflow.state.scopes import LISTED, Listing
from jobflow.values.plain import unstructure


def digest_of(data: object) -> str:
    return hashlib.blake2b(
        json.dumps(data, sort_keys=True, default=unstructure).encode(), digest_size=16
    ).hexdigest()


class ListedKeys:
    """A copy of one job's notes, which only the engine that polls it writes."""

    def __init__(self, store: Store, clock: Clock, job: str) -> None:
        self._store = store
        self._clock = clock
        self._scope = LISTED.of(job)
        self._notes: dict[str, Stored[Listing]] | None = None  # None while the copy may be out of date
        self._in_this_slot: dict[str, str | None] = {}  # with the digest that each first had, if one is known

    def begin_slot(self, slot: Slot) -> None:
        self._in_this_slot = {}
        if slot.requested:
            self._notes = None

    async def _loaded(self) -> dict[str, Stored[Listing]]:
        if self._notes is None:
            self._notes = {note.name: note for note in await self._scope.read(self._store)}
        return self._notes

    async def unchanged(self, digests: Mapping[str, str | None]) -> dict[str, str]:
        """Note that these keys are listed. Gives the item of each that has been all along, unchanged."""
        notes, items = await self._loaded(), {}
        for key, digest in digests.items():
            first = self._in_this_slot[key] = self._in_this_slot.get(key) or digest
            if key in notes and first in (None, notes[key].value.data):
                items[key] = notes[key].value.item
        return items

    async def remember(self, items: Mapping[str, str]) -> None:
        """These keys have just made these items."""
        notes, self._notes = await self._loaded(), None
        changes = [
            (notes.get(key) or self._scope.absent(key)).changed_to(
                Listing(item, self._in_this_slot[key] or "")
            )
            for key, item in items.items()
        ]
        written = await self._store.write_notes(changes, self._clock.time())
        notes.update((note.name, self._scope.decode(note)) for note in written if note)
        self._notes = notes if all(written) else None

    async def end_slot(self) -> None:
        """The source has been read to its end, so it no longer lists the other keys."""
        notes = await self._loaded()
        if gone := notes.keys() - self._in_this_slot.keys():
            await self._store.delete_notes([notes[key].to_delete() for key in sorted(gone)])
            for key in gone:
                del notes[key]
