"""One engine's looks at a hot folder: which files are ready, and taking them in order."""

import errno
import logging
import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

import attrs

from jobflow.files.handles import Candidate
from jobflow.files.intake import OvertakenError
from jobflow.files.names import join, leaf
from jobflow.files.readiness import BEING_WRITTEN, NotReady, Readiness, ask
from jobflow.files.steps import spread
from jobflow.files.verify import given_up
from jobflow.files.view import FolderView, views_of
from jobflow.model.filestore import FileContext
from jobflow.model.reports import PollReport, Wait
from jobflow.pollers.folder.backlog import Sighting
from jobflow.pollers.folder.markers import Markers
from jobflow.pollers.folder.scan_state import ScanState
from jobflow.pollers.folder.takers import Group, Taker
from jobflow.pollers.folder.units import Batch, Subfolders, Unit
from jobflow.protocols.filesystem import Entry, FileChangedError
from jobflow.state.codec import Stored
from jobflow.state.scopes import UNREADY, UnreadyFiles
from jobflow.values.data import describe_error
from jobflow.values.times import format_duration

logger = logging.getLogger(__name__)

#: Items taken before they are recorded, so that the first of a large backlog starts soon.
CHUNK, REMOTE_CHUNK = 250, 64
#: A listing of more entries than this is reused while it has files to give, for this many seconds an entry.
LARGE_LISTING, LISTING_LIFE = 1000, 0.001
#: The seconds, for each entry of a large listing, before a folder with nothing to take is listed again.
LISTING_REST = 0.00002
MAX_NAMED = 200
#: A listing of up to this many entries is quick enough to share a thread with other folders.
_SMALL = 100


@attrs.frozen(kw_only=True)
class Policy:
    """A `Folder`'s settings for which files to take, and in what order."""

    order: str
    limit: int | None
    ready: Readiness
    give_up_after: float  # infinite where there is no `failed` to put a file in
    batch: Batch | None


class Inbox:
    """Lists a folder, judges what it finds, and gives the ready files to a `Taker`."""

    def __init__(self, view: FolderView, policy: Policy, taker: Taker, context: FileContext) -> None:
        self._view = view
        self._policy = policy
        self._context = context
        self._taker = taker
        self._seen = ScanState(view, policy.batch, policy.ready.marker_suffix, context.job.name, taker.is_new)
        # The names in the backlog:
        self._line: deque[str] = deque()  # sorted, and not judged since the last listing
        self._young: list[str] = []  # not yet quiet for long enough
        self._unready: list[str] = []
        self._young_since = math.inf
        self._listed_at = -math.inf
        self._fresh = False  # whether this look made the listing
        self._trouble: str | None = None  # with a file of the last listing, for a person to see to
        self._note: Stored[UnreadyFiles] | None = None

    @property
    def subfolders(self) -> Sequence[str]:
        return self._seen.subfolders

    async def look(self) -> None:
        context, taker = self._context, self._taker
        try:
            await taker.prepare()
            await self._load_unready()
            await self._take_some()
        except BaseException as error:
            self._listed_at = -math.inf
            if isinstance(error, OvertakenError):
                return context.look_again(0.1)  # the engine may be slow to hear that it has lost the lock
            raise
        await self._save_unready()
        context.report(self._intake())
        if self._trouble is not None:
            context.warn(self._trouble)
        quick = not self._view.root.filesystem.remote and self._seen.listed <= _SMALL
        if quick and self._seen.is_settled and taker.is_tidy:
            context.rest_while(lambda: taker.is_tidy and taker.is_connected() and self._seen.is_as_listed())
        return self._plan_next_look()

    async def _take_some(self) -> None:
        run_sync = self._context.run_sync
        room = self._policy.limit or (REMOTE_CHUNK if self._view.root.filesystem.remote else CHUNK)
        await run_sync(self._refresh)
        if not (groups := await self._next_groups(room)):
            await self._taker.review(self._seen)
        while groups:
            errors = await self._taker.take(groups, self._seen.markers)
            self._seen.forget(
                s for g, error in zip(groups, errors, strict=True) if not error for s in g.sightings
            )
            refused = [(group, error) for group, error in zip(groups, errors, strict=True) if error]
            # Files that cannot be taken must not use up the room of those behind them.
            if refused:
                await run_sync(self._put_back_all, refused)
            groups = await self._next_groups(len(refused))

    async def _next_groups(self, room: int) -> list[Group]:
        """The files for up to so many items. The first ones are examined together, to overlap round trips."""
        if not (room and self._line):
            return []
        context, backlog, now = self._context, self._seen.backlog, self._context.clock.monotonic()
        latest = now - self._policy.ready.quiet_seconds
        first = [name for name in islice(self._line, room) if backlog.since(name) <= latest]
        found = await spread(context, self._view.root.filesystem, first, partial(self._examine, now=now))
        examined = {}
        for name, result in zip(first, found, strict=True):
            if isinstance(result, Exception):
                raise result
            examined[name] = result
        return await context.run_sync(lambda: list(islice(self._groups(now, examined), room)))

    def _examine(self, name: str, now: float) -> Sighting | None:
        """The file with its objection, if it has one. None if it has changed since the listing. It blocks."""
        seen = self._seen.backlog[name]
        if not self._fresh and not self._unchanged(seen.unit):
            return None
        self._judge(seen, now)
        return seen

    def _refresh(self) -> None:
        if not self._taker.is_connected():
            raise OvertakenError  # by a change of folder, which the next look will come to
        self._fresh = self._listing_is_due()
        if self._fresh:
            self._list()

    def _put_back_all(self, refused: Sequence[tuple[Group, Exception]]) -> None:
        self._taker.require()
        for group, error in refused:
            self._put_back(group.sightings, error)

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
        clock = self._context.clock
        others = views_of(list(self._context.jobs.values())) if self._view.recursive else {}
        excluded = self._view.excluded(others.values(), self._context.shared_places if others else ())
        self._seen.refresh(excluded, clock.monotonic)
        self._listed_at = clock.monotonic()
        self._context.slot.memory.setdefault("listed", self._listed_at)
        self._line = deque(self._seen.backlog.in_order(self._policy.order))
        self._young, self._unready, self._young_since = [], [], math.inf
        self._trouble = None

    def _groups(self, now: float, examined: Mapping[str, Sighting | None]) -> Iterator[Group]:
        size = self._policy.batch if isinstance(self._policy.batch, int) else 1
        group: list[Sighting] = []
        backlog, quiet = self._seen.backlog, self._policy.ready.quiet_seconds
        while self._line:
            name = self._line.popleft()
            if now - backlog.since(name) < quiet:
                self._young.append(name)
                self._young_since = min(self._young_since, backlog.since(name))
                continue
            seen = examined[name] if name in examined else self._examine(name, now)
            if seen is None:
                backlog.discard(name)
            elif (objection := seen.objection) is None:
                group.append(seen)
                if len(group) == size:
                    yield Group(group)
                    group = []
            elif self._is_hopeless(seen, objection, now) and not group:
                failure = given_up(seen.unit.name, objection.reason, self._policy.give_up_after)
                yield Group([seen], failure, self._lacks(seen.unit))
            else:
                self._leave(seen)
        if group:
            yield Group(group)

    def _leave(self, seen: Sighting) -> None:
        self._seen.backlog.put(seen)
        self._unready.append(seen.unit.name)

    def _unchanged(self, unit: Unit) -> bool:
        root = self._view.root
        try:
            for file in unit.files:
                entry = root.filesystem.stat(join(root.path, file.name))
                if entry is None or entry.fingerprint != file.fingerprint:
                    return False
        except OSError:
            return False
        return True

    def _is_hopeless(self, seen: Sighting, objection: NotReady, now: float) -> bool:
        # One error in reading a file that has waited its turn for an hour is no reason to fail it.
        since = seen.objected_since if objection.is_error else seen.since
        if now - since < self._policy.give_up_after or self._taker.objection(seen.unit, Markers()):
            return False
        is_busy = objection.reason == BEING_WRITTEN.reason
        if has_writer := is_busy or any(self._candidate(file).has_writer() for file in seen.unit.files):
            span = format_duration(self._policy.give_up_after)
            self._trouble = f"{seen.unit.name!r} has not changed for {span}, but {BEING_WRITTEN.reason}."
        return not has_writer

    def _candidate(self, file: Entry) -> Candidate:
        root = self._view.root
        return Candidate(root.filesystem, join(root.path, file.name), file.name, file.size)

    def _lacks(self, unit: Unit) -> tuple[str, ...]:
        suffix = self._policy.ready.marker_suffix
        return (
            *unit.lacks,
            *([name + suffix for name in self._seen.markers.unmarked(unit)] if suffix else ()),
        )

    def _judge(self, seen: Sighting, now: float) -> None:
        unchanged_for = now - seen.since
        if seen.objection is None or unchanged_for >= seen.objection.stands_until:
            seen.objection = next(filter(None, self._objections(seen.unit, unchanged_for)), None)
            seen.objected_since = min(seen.objected_since, now) if seen.objection else math.inf
            if seen.objection and seen.objection.is_error:
                self._taker.require()  # in an outage, each further file would cost a timeout

    def _objections(self, unit: Unit, unchanged_for: float) -> Iterator[NotReady | None]:
        rule, markers = self._policy.ready, self._seen.markers
        yield self._taker.objection(unit, markers)
        if unit.lacks:
            yield NotReady(f"it waits for {' and '.join(map(repr, unit.lacks))}")
        if rule.marker_suffix:
            for name in markers.unmarked(unit):
                again = " to be written again, since that came before it" if markers.is_stale(name) else ""
                yield NotReady(f"it waits for its marker {leaf(name) + rule.marker_suffix!r}{again}")
        for file in unit.files:
            yield ask(rule, self._candidate(file), unchanged_for)

    def _put_back(self, group: Sequence[Sighting], error: Exception) -> None:
        if not isinstance(error, OSError):
            raise error
        if isinstance(error, FileChangedError):
            intact = [seen for seen in group if self._unchanged(seen.unit)]
            if len(intact) < len(group):  # the others need not wait for the next listing
                self._seen.forget(seen for seen in group if seen not in intact)
                self._line.extendleft(seen.unit.name for seen in reversed(intact))
                return
        elif error.errno != errno.EBUSY:
            self._trouble = (
                f"files cannot be moved out of {self._view.root.address!r}. {describe_error(error)}"
            )
        objection = NotReady(f"it could not be taken ({describe_error(error)})")
        name = group[0].unit.name
        logger.debug("Job %r leaves %r for now: %s", self._context.job.name, name, objection.reason)
        for seen in group:
            seen.objection = objection
            self._leave(seen)

    def _plan_next_look(self) -> None:
        """A slot lasts until all that its first listing showed is taken or judged unready."""
        context, since = self._context, self._seen.backlog.since
        first_listing = context.slot.memory.get("listed", self._listed_at)
        if any(since(name) <= first_listing for name in self._line):
            paced = self._policy.limit is not None and not context.slot.draining
            context.look_again(None if paced else 0)
        elif self._young_since <= first_listing:
            ready_at = self._young_since + self._policy.ready.quiet_seconds
            rested_at = self._listed_at + self._seen.listed * LISTING_REST
            context.look_again(max(ready_at, rested_at) - context.clock.monotonic())

    def _intake(self) -> PollReport:
        reasons = Counter(wait.reason for wait in self._seen.passed_over.values())
        return PollReport(
            unready=len(self._unready) + len(self._young),
            queued=len(self._line),
            other_case=reasons["other_case"],
            blocked=reasons["blocked"],
            stranded=self._taker.stranded,
            left=dict(islice(self._left(), MAX_NAMED)),
        )

    def _left(self) -> Iterator[tuple[str, Wait]]:
        """Each file that was seen and not taken, and why. Those that may need a person come early."""
        backlog, quiet = self._seen.backlog, self._policy.ready.quiet_seconds

        def files(name: str, wait: Wait) -> Iterator[tuple[str, Wait]]:
            return ((file.name, wait) for file in backlog[name].unit.files)

        for name in self._unready:
            if objection := backlog[name].objection:
                yield from files(name, Wait("not_ready", objection.reason))
        for name in self._young:
            ready_at = round(backlog.since(name) + self._wall_offset() + quiet, 1)
            yield from files(name, Wait("not_ready", "it has not been quiet for long enough", ready_at))
        yield from self._seen.passed_over.items()
        for name in self._line:
            yield from files(name, Wait("queued", "files ahead of it are being taken first"))

    def _wall_offset(self) -> float:
        return self._context.clock.time() - self._context.clock.monotonic()

    async def _load_unready(self) -> None:
        if self._note is None:
            self._note = await UNREADY.get(self._context.store, self._context.stored_as)
            self._seen.remember(self._note.value, self._wall_offset())

    async def _save_unready(self) -> None:
        assert self._note is not None
        if (
            not self._line
            and (value := self._seen.remembered(self._unready, self._wall_offset())) != self._note.value
        ):
            self._note = await self._note.write(self._context.store, value, self._context.clock.time())
