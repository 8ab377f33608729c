"""One engine's looks at a hot folder: which files are ready, and taking them in order."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import attrs

from jobflow.core.context import Context
from jobflow.core.data import describe_error
from jobflow.core.notes import SIGHTINGS
from jobflow.core.poller import Found
from jobflow.core.reports import Intake, Wait
from jobflow.core.store import Note, NoteChange
from jobflow.files.handles import Candidate
from jobflow.files.keeper import QueueKeeper, given_up
from jobflow.files.names import join, leaf, parent
from jobflow.files.queue import Manifest, Move
from jobflow.files.readiness import Objection, Readiness, ask
from jobflow.files.view import FolderView, views_of
from jobflow.pollers.folder.sightings import Sighting, Sightings
from jobflow.pollers.folder.units import Batch, Subfolders, Unit

logger = logging.getLogger(__name__)

ORDERS: Mapping[str, Callable[[Sighting], Any]] = {
    "oldest": lambda seen: (seen.unit.modified, seen.unit.name),
    "newest": lambda seen: (-seen.unit.modified, seen.unit.name),
    "name": lambda seen: seen.unit.name,
    "name_descending": lambda seen: seen.unit.name,
}

#: Items taken before they are recorded, so that the first of a large backlog starts soon.
CHUNK, REMOTE_CHUNK = 250, 10
#: A listing of more entries than this is reused while it has files to give, for this many seconds an entry.
LARGE_LISTING, LISTING_LIFE = 1000, 0.001
#: The seconds, for each entry of a large listing, before a folder with nothing to take is listed again.
LISTING_REST = 0.00002
MAX_NAMED = 200


@attrs.frozen(kw_only=True)
class Policy:
    order: str
    limit: int | None
    ready: Readiness
    give_up_after: float
    batch: Batch | None


class Inbox:
    def __init__(self, view: FolderView, policy: Policy, context: Context) -> None:
        assert isinstance(context.keeper, QueueKeeper)
        self._view = view
        self._policy = policy
        self._context = context
        self._keeper = context.keeper
        self._seen = Sightings(view, policy.batch, policy.ready.marker_suffix, context.job.name)
        self._line: deque[Sighting] = deque()  # sorted, and not judged since the last listing
        self._young: list[Sighting] = []  # not yet quiet for long enough
        self._unready: list[Sighting] = []
        self._listed_at = -math.inf
        self._fresh = False  # whether this look made the listing
        self._note: Note | None = None

    async def look(self) -> None:
        context, keeper = self._context, self._keeper
        if self._note is None or keeper.needs_sweep():
            await keeper.connect(create=True)
            await keeper.recover()
            await self._load_sightings()

        found = await context.run_sync(self._take_some)
        if found is None:
            await keeper.connect(create=True)
            return context.look_again(0)
        await keeper.record(found)
        await self._save_sightings()
        context.report(self._intake())
        return self._plan_next_look()

    def _take_some(self) -> list[Found] | None:
        """Take the next items, or give None if the folder's marker is not in its place. It blocks."""
        if not self._keeper.marker.in_place():
            return None
        self._fresh = self._listing_is_due()
        if self._fresh:
            self._list()
        limit = self._policy.limit or (REMOTE_CHUNK if self._view.root.filesystem.remote else CHUNK)
        groups = self._groups(self._context.clock.monotonic())
        found: list[Found] = []
        while len(found) < limit and (group := next(groups, None)):
            found += self._take(*group)
        return found

    def _listing_is_due(self) -> bool:
        context, size = self._context, self._seen.listed
        one_off = context.slot.requested or context.job.schedule is not None
        if size <= LARGE_LISTING or (one_off and "listed" not in context.slot.memory):
            return True
        # A subfolder may have grown since, and must not be split.
        reusable = self._line and not isinstance(self._policy.batch, Subfolders)
        return context.clock.monotonic() - self._listed_at >= size * (
            LISTING_LIFE if reusable else LISTING_REST
        )

    def _list(self) -> None:
        clock, order = self._context.clock, self._policy.order
        others = views_of(list(self._context.jobs.values())) if self._view.recursive else {}
        excluded = self._view.excluded(others.values())
        self._seen.refresh(excluded, clock.monotonic)
        self._listed_at = clock.monotonic()
        self._context.slot.memory.setdefault("listed", self._listed_at)
        self._line = deque(
            sorted(self._seen.by_name.values(), key=ORDERS[order], reverse=order == "name_descending")
        )
        self._young, self._unready = [], []

    def _groups(self, now: float) -> Iterator[tuple[Sequence[Sighting], str | None]]:
        """The next items' files, each with the reason if it is to fail."""
        size = self._policy.batch if isinstance(self._policy.batch, int) else 1
        group: list[Sighting] = []
        while self._line:
            seen = self._line.popleft()
            if now - seen.since < self._policy.ready.quiet_seconds:
                self._young.append(seen)
            elif not self._fresh and not self._unchanged(seen.unit):
                self._seen.forget([seen])
            elif (objection := self._judge(seen, now - seen.since)) is None:
                group.append(seen)
                if len(group) == size:
                    yield group, None
                    group = []
            elif now - seen.since >= self._policy.give_up_after and not group:
                yield [seen], given_up(seen.unit.name, objection.reason, self._policy.give_up_after)
            else:
                self._unready.append(seen)
        if group:
            yield group, None

    def _unchanged(self, unit: Unit) -> bool:
        root = self._view.root
        with suppress(OSError):
            now = (root.filesystem.stat(join(root.path, file.name)) for file in unit.files)
            return all(
                e and e.fingerprint == file.fingerprint for e, file in zip(now, unit.files, strict=True)
            )
        return False

    def _judge(self, seen: Sighting, unchanged_for: float) -> Objection | None:
        if seen.objection is None or unchanged_for >= seen.objection.stands_until:
            seen.objection = next(filter(None, self._objections(seen.unit, unchanged_for)), None)
        return seen.objection

    def _objections(self, unit: Unit, unchanged_for: float) -> Iterator[Objection | None]:
        rule, root = self._policy.ready, self._view.root
        if unit.awaits:
            yield Objection(f"it waits for {unit.awaits}")
        if rule.marker_suffix:
            for name in _marked_names(unit):
                if name not in self._seen.markers:
                    yield Objection(f"it waits for its marker {leaf(name) + rule.marker_suffix!r}")
        for file in unit.files:
            yield ask(
                rule,
                Candidate(root.filesystem, join(root.path, file.name), file.name, file.size),
                unchanged_for,
            )

    def _take(self, group: Sequence[Sighting], failure: str | None) -> list[Found]:
        units = [seen.unit for seen in group]
        moves = [Move(file.name, file) for unit in units for file in unit.files]
        markers = (self._seen.markers.get(name) for unit in units for name in _marked_names(unit))
        moves += [Move(marker.name, marker, "marker") for marker in markers if marker]
        try:
            found = self._keeper.queue.take(Manifest(moves, together=len(units) == 1))
        except OSError as error:
            objection = Objection(f"it could not be taken ({describe_error(error)})")
            logger.debug(
                "Job %r leaves %r for now: %s", self._context.job.name, units[0].name, objection.reason
            )
            for seen in group:
                seen.objection = objection
            self._unready += group
            return []
        self._seen.forget(group)
        if units[0].is_folder:
            self._remove_emptied(units[0])
        if found is None or found.parcel is None:
            return []
        if failure is not None:  # so that an operator's retry cannot complete it as it is
            parcel = found.parcel._replace(unsettled_since=self._context.clock.time())
            found = attrs.evolve(found, failure=failure, parcel=parcel)
        return [found]

    def _remove_emptied(self, unit: Unit) -> None:
        root, folders = self._view.root, set()
        for file in unit.files:
            folder = file.name
            while folder := parent(folder):
                folders.add(folder)
        with suppress(OSError):
            for folder in sorted(folders, reverse=True):
                root.filesystem.remove_folder(join(root.path, folder))

    def _plan_next_look(self) -> None:
        """A slot lasts until all that its first listing showed is taken or judged unready."""
        context = self._context
        first_listing = context.slot.memory.get("listed", self._listed_at)
        if any(seen.since <= first_listing for seen in self._line):
            paced = self._policy.limit is not None and not context.slot.draining
            context.look_again(None if paced else 0)
        elif owed := [seen.since for seen in self._young if seen.since <= first_listing]:
            ready_at = min(owed) + self._policy.ready.quiet_seconds
            rested_at = self._listed_at + self._seen.listed * LISTING_REST
            context.look_again(max(ready_at, rested_at) - context.clock.monotonic())

    def _intake(self) -> Intake:
        offset, quiet = self._wall_offset(), self._policy.ready.quiet_seconds
        left = chain(
            (
                (file.name, Wait("not_ready", seen.objection.reason))
                for seen in self._unready
                for file in seen.unit.files
                if seen.objection
            ),
            (
                (
                    file.name,
                    Wait(
                        "not_ready",
                        "it has not been quiet for long enough",
                        round(seen.since + offset + quiet, 1),
                    ),
                )
                for seen in self._young
                for file in seen.unit.files
            ),
            self._seen.passed_over.items(),
            (
                (file.name, Wait("queued", "files ahead of it are being taken first"))
                for seen in self._line
                for file in seen.unit.files
            ),
        )
        reasons = Counter(wait.reason for wait in self._seen.passed_over.values())
        return Intake(
            unready=len(self._unready) + len(self._young),
            queued=len(self._line),
            other_case=reasons["other_case"],
            blocked=reasons["blocked"],
            stranded=self._keeper.stranded,
            left=dict(islice(left, MAX_NAMED)),
        )

    def _wall_offset(self) -> float:
        return self._context.clock.time() - self._context.clock.monotonic()

    async def _load_sightings(self) -> None:
        if self._note is None:
            name = self._context.job.name
            self._note = next(
                iter(await self._context.store.notes(SIGHTINGS, [name])), Note(SIGHTINGS, name, "{}")
            )
            self._seen.remember(self._note.value, self._wall_offset())

    async def _save_sightings(self) -> None:
        assert self._note is not None
        if self._line or (not self._unready and self._note.value == "{}"):
            return
        value = self._seen.remembered(self._unready, self._wall_offset())
        if value != self._note.value:
            change = NoteChange(self._note._replace(value=value))
            [self._note] = await self._context.store.write_notes([change], self._context.clock.time())


def _marked_names(unit: Unit) -> list[str]:
    return [unit.name] if unit.is_folder else [file.name for file in unit.files]
