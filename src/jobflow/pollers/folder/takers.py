"""The two ways to make items of ready files: moving them into the spool, or noting which version they are."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol
from unicodedata import normalize

from jobflow.files.in_place import InPlaceFiles
from jobflow.files.intake import OvertakenError, Take
from jobflow.files.names import folders_of, spellings
from jobflow.files.readiness import NotReady
from jobflow.files.spool import Manifest, Move, ref_of
from jobflow.files.store import FileStore
from jobflow.model.fileset import FileSet
from jobflow.model.filestore import FileContext
from jobflow.model.found import Found
from jobflow.pollers.folder.backlog import Sighting
from jobflow.pollers.folder.markers import Markers
from jobflow.pollers.folder.scan_state import ScanState
from jobflow.pollers.folder.seen_versions import SeenVersions, key_of
from jobflow.pollers.folder.units import Unit
from jobflow.protocols.filesystem import Entry
from jobflow.protocols.store import Note, Record
from jobflow.runtime.ids import new_ids
from jobflow.state.scopes import Version
from jobflow.values.data import Tag, describe_error


class Group(NamedTuple):
    """The files for one item."""

    sightings: Sequence[Sighting]
    failure: str | None = None  # why the item is to fail at once
    lacks: tuple[str, ...] = ()  # the markers and companions that never came

    @property
    def units(self) -> list[Unit]:
        return [seen.unit for seen in self.sightings]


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

    def objection(self, unit: Unit, markers: Markers) -> NotReady | None: ...

    async def take(self, groups: Sequence[Group], markers: Markers) -> Sequence[Exception | None]:
        """Make an item of each group, or give its error. Raises `OvertakenError` if the listing is stale."""

    async def review(self, seen: ScanState) -> None:
        """Called after a look that found nothing to take."""


class SpoolTaker:
    """Hands files over to the job's `FileStore`."""

    def __init__(self, files: FileStore, context: FileContext) -> None:
        self._files = files
        self._context = context
        self._connected = False

    @property
    def stranded(self) -> int:
        return self._files.intake.stranded

    @property
    def is_tidy(self) -> bool:
        return not self._files.spool.needs_recovery

    async def prepare(self) -> None:
        if not self._connected or self._files.needs_sweep():
            await self._files.sweep()
            self._connected = True

    def is_connected(self) -> bool:
        self._connected = self._files.sentinel.in_place()
        return self._connected

    def require(self) -> None:
        self._files.sentinel.require()

    def is_new(self, unit: Unit) -> bool:
        return True

    def objection(self, unit: Unit, markers: Markers) -> NotReady | None:
        intake = self._files.intake
        if intake.claimed and any(file.name in intake.claimed for file in unit.files):
            cause = f" ({describe_error(intake.obstacle)})" if intake.obstacle else ""
            return NotReady(f"the rest of its batch is taken, and it could not be yet{cause}", is_error=True)
        return None

    async def take(self, groups: Sequence[Group], markers: Markers) -> Sequence[Exception | None]:
        takes = []
        for group in groups:
            moves = []
            for unit in group.units:
                moves += [Move(file.name, file) for file in unit.files]
                moves += [Move(marker.name, marker, "marker") for marker in markers.of(unit)]
            manifest = Manifest(moves, together=len(group.sightings) == 1, lacks=group.lacks)
            takes.append(Take(manifest, group.failure))
        errors = await self._files.intake.take(takes)
        if subfolders := [unit for group in groups for unit in group.units if unit.is_folder]:
            await self._context.run_sync(self._remove_emptied, subfolders)
        return errors

    def _remove_emptied(self, units: Sequence[Unit]) -> None:
        root = self._files.spool.root
        folders = {path for unit in units for file in unit.files for path in folders_of(root.path, file.name)}
        for folder in sorted(folders - {root.path}, reverse=True):
            with suppress(OSError):
                root.filesystem.remove_folder(folder)

    async def review(self, seen: ScanState) -> None:
        """What was taken has left the folder, so there is nothing to remember or forget."""


class InPlaceTaker:
    """Makes an item of each version of a file, and moves nothing."""

    stranded = 0
    is_tidy = True

    def __init__(
        self,
        files: InPlaceFiles,
        context: FileContext,
        priority: int,
        tags: Mapping[str, Tag] | None,
        *,
        deduplicate: bool,
    ) -> None:
        self._files = files
        self._context = context
        self._found = Found(priority=priority, tags=tags)
        self._deduplicate = deduplicate
        self._seen_versions = SeenVersions(context)
        self._new_id = new_ids()

    async def prepare(self) -> None:
        slot = self._context.slot
        await self._seen_versions.open(recheck=slot.requested and "opened" not in slot.memory)
        slot.memory["opened"] = True

    def is_connected(self) -> bool:
        return True

    def require(self) -> None:
        self._files.require()

    def is_new(self, unit: Unit) -> bool:
        return not any(map(self._has_had, _in_each_form(unit)))

    def _has_had(self, unit: Unit) -> bool:
        known = self._seen_versions.version_of(unit.name)
        return known is not None and known.files == _stamp(unit.files)

    def objection(self, unit: Unit, markers: Markers) -> NotReady | None:
        known = self._seen_versions.version_of(unit.name)
        if known is not None and known.markers and known.markers == _stamp(markers.of(unit)):
            return NotReady("its marker is still the one that announced its last version")
        return None

    async def take(self, groups: Sequence[Group], markers: Markers) -> Sequence[Exception | None]:
        context = self._context
        versions, records = await context.run_sync(self._describe, groups, markers)
        claims: list[Note] = []
        if self._deduplicate:
            records, claims = await self._files.duplicates.mark(records)
        if records and not await self._seen_versions.add(versions, records, claims):
            raise OvertakenError
        context.announce(records)
        return [None] * len(groups)

    def _describe(self, groups: Sequence[Group], markers: Markers) -> tuple[dict[str, Version], list[Record]]:
        versions, records = dict[str, Version](), []
        for group in groups:
            units = list(filter(self.is_new, group.units))  # the listing may be older than the seen versions
            versions |= {u.name: Version(_stamp(u.files), _stamp(markers.of(u))) for u in units}
            if refs := tuple(ref_of(file) for unit in units for file in unit.files):
                records.append(self._context.record_of(self._found, self._new_id(), FileSet("", refs)))
        return versions, records

    async def review(self, seen: ScanState) -> None:
        if seen.is_complete:
            await self._seen_versions.review(seen.names)


def _in_each_form(unit: Unit) -> Iterator[Unit]:
    """A share may list its names in another Unicode form once it is mounted anew."""
    yield unit
    if not all(file.name.isascii() for file in unit.files):
        for form in ("NFC", "NFD"):
            files = tuple(file._replace(name=normalize(form, file.name)) for file in unit.files)
            for name in spellings(unit.name):
                yield unit._replace(name=name, files=files)


def _stamp(files: Sequence[Entry]) -> str:
    # Not the inode: a share may give out others each time that it is mounted.
    return key_of(repr([(file.name, file.fingerprint, file.modified) for file in files])) if files else ""
