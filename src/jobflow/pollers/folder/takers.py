"""The two ways to make items of ready files: moving them into the queue, or noting which version they are."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import attrs

from jobflow.core.context import Context
from jobflow.core.data import Tag, describe_error
from jobflow.core.filesystem import Entry
from jobflow.core.ids import new_ids
from jobflow.core.parcel import Parcel
from jobflow.core.poller import Found
from jobflow.core.store import Record
from jobflow.files.duplicates import Duplicates
from jobflow.files.in_place import InPlaceKeeper
from jobflow.files.keeper import QueueKeeper
from jobflow.files.listing import make_durable
from jobflow.files.names import join, parent
from jobflow.files.queue import Manifest, Move, piece_of
from jobflow.files.readiness import Objection
from jobflow.files.systems import Place
from jobflow.pollers.folder.ledger import Ledger, Version, key_of
from jobflow.pollers.folder.sightings import Sightings
from jobflow.pollers.folder.units import Unit


class Taker(Protocol):
    """Apart from the async ones, its methods block."""

    @property
    def stranded(self) -> int: ...

    @property
    def is_tidy(self) -> bool:
        """Whether `prepare` has nothing to make up for."""

    async def prepare(self) -> None:
        """Make up for a crash, an outage or another engine's turn."""

    def is_connected(self) -> bool:
        """Whether the folder is the one that was prepared for."""

    def require(self) -> None:
        """Raise if the whole folder is out of reach."""

    def is_new(self, unit: Unit) -> bool: ...

    def objection(self, unit: Unit, markers: Mapping[str, Entry]) -> Objection | None: ...

    def take(
        self, units: Sequence[Unit], markers: Mapping[str, Entry], failure: str | None
    ) -> Found | None: ...

    async def record(self, found: Sequence[Found], seen: Sightings) -> bool:
        """Store what was taken. False means that the last listing must not be used any further."""

    def interrupted(self) -> None:
        """Files may have been taken that are not recorded."""


class QueueTaker:
    def __init__(self, keeper: QueueKeeper, context: Context) -> None:
        self._keeper = keeper
        self._queue = keeper.queue
        self._context = context
        self._connected = False

    @property
    def stranded(self) -> int:
        return self._keeper.stranded

    @property
    def is_tidy(self) -> bool:
        return not self._queue.untidy

    async def prepare(self) -> None:
        if not self._connected or self._keeper.needs_sweep():
            await self._keeper.connect(create=True)
            await self._keeper.recover()
            self._connected = True

    def is_connected(self) -> bool:
        self._connected = self._keeper.marker.in_place()
        return self._connected

    def require(self) -> None:
        self._keeper.marker.require()

    def is_new(self, unit: Unit) -> bool:
        return True

    def objection(self, unit: Unit, markers: Mapping[str, Entry]) -> Objection | None:
        if self._queue.claimed and any(file.name in self._queue.claimed for file in unit.files):
            cause = f" ({describe_error(self._queue.obstacle)})" if self._queue.obstacle else ""
            return Objection(f"the rest of its batch is taken, and it could not be yet{cause}", is_error=True)
        return None

    def take(self, units: Sequence[Unit], markers: Mapping[str, Entry], failure: str | None) -> Found | None:
        moves = []
        for unit in units:
            moves += [Move(file.name, file) for file in unit.files]
            moves += [Move(marker.name, marker, "marker") for marker in unit.markers_in(markers)]
        found = self._queue.take(Manifest(moves, together=len(units) == 1), verify=len(moves) > 1)
        if units[0].is_folder:
            self._remove_emptied(units[0])
        if found is None or found.parcel is None:
            return None
        if failure is not None:  # so that an operator's retry cannot complete it as it is
            parcel = found.parcel._replace(unsettled_since=self._context.clock.time())
            found = attrs.evolve(found, failure=failure, parcel=parcel)
        return found

    def _remove_emptied(self, unit: Unit) -> None:
        root, folders = self._queue.root, set()
        for file in unit.files:
            folder = file.name
            while folder := parent(folder):
                folders.add(folder)
        with suppress(OSError):
            for folder in sorted(folders, reverse=True):
                root.filesystem.remove_folder(join(root.path, folder))

    async def record(self, found: Sequence[Found], seen: Sightings) -> bool:
        if found:
            # Or a power cut could leave records whose files are back in the inbox.
            await self._context.run_sync(
                make_durable, self._queue.filesystem, self._queue.path, self._queue.root.path
            )
            await self._keeper.record(found)
        return True

    def interrupted(self) -> None:
        self._queue.untidy = True


class InPlaceTaker:
    stranded = 0
    is_tidy = True

    def __init__(
        self,
        keeper: InPlaceKeeper,
        root: Place,
        context: Context,
        *,
        priority: int,
        tags: Mapping[str, Tag] | None,
        deduplicate: bool,
    ) -> None:
        self._context = context
        self._priority = priority
        self._tags = tags
        self._ledger = Ledger(context)
        self._duplicates = Duplicates(context, root.filesystem, keeper.path_of) if deduplicate else None
        self._taken: dict[str, Version] = {}
        self._new_id = new_ids()
        self._keeper = keeper

    async def prepare(self) -> None:
        slot = self._context.slot
        await self._ledger.open(doubt=slot.requested and "opened" not in slot.memory)
        slot.memory["opened"], self._taken = True, {}

    def is_connected(self) -> bool:
        return True

    def require(self) -> None:
        self._keeper.require()

    def is_new(self, unit: Unit) -> bool:
        known = self._ledger.version_of(unit.name)
        return known is None or known.files != _stamp(unit.files)

    def objection(self, unit: Unit, markers: Mapping[str, Entry]) -> Objection | None:
        known = self._ledger.version_of(unit.name)
        if known is not None and known.markers and known.markers == _stamp(unit.markers_in(markers)):
            return Objection("its marker is still the one that announced its last version")
        return None

    def take(self, units: Sequence[Unit], markers: Mapping[str, Entry], failure: str | None) -> Found | None:
        units = [unit for unit in units if self.is_new(unit)]  # the listing may be older than the ledger
        for unit in units:
            self._taken[unit.name] = Version(_stamp(unit.files), _stamp(unit.markers_in(markers)))
        pieces = tuple(piece_of(file) for unit in units for file in unit.files)
        return Found(id=self._new_id(), parcel=Parcel("", pieces)) if pieces else None

    async def record(self, found: Sequence[Found], seen: Sightings) -> bool:
        if found:
            if self._duplicates is not None:
                found = await self._duplicates.mark(found)
            return await self._ledger.add(self._taken, [self._record_of(each) for each in found])
        if seen.is_complete:
            await self._ledger.review(seen.names)
        return True

    def _record_of(self, found: Found) -> Record:
        return self._context.record_of(attrs.evolve(found, priority=self._priority, tags=self._tags))

    def interrupted(self) -> None:
        """Nothing was moved, so the next listing finds it again."""


def _stamp(files: Sequence[Entry]) -> str:
    # Not the inode: a share may give out others each time that it is mounted.
    return key_of(repr([(file.name, file.fingerprint, file.modified) for file in files])) if files else ""
