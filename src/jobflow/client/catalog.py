"""The jobs that a store knows, and their states."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, TypeAlias

from jobflow.files.census import places_of
from jobflow.files.patterns import TEMPORARY
from jobflow.files.view import view_of
from jobflow.model.job import Job
from jobflow.model.notes import JobEntry, Position
from jobflow.model.reports import Profile
from jobflow.model.schedule import Schedule
from jobflow.model.slots import next_slot
from jobflow.protocols.clock import Clock
from jobflow.protocols.store import Note, NoteChange, Revision, Store
from jobflow.runtime.threads import Threads
from jobflow.state.codec import Stored
from jobflow.state.scopes import JOBS, POSITIONS
from jobflow.values.calendar import TICK
from jobflow.values.errors import NotFoundError, did_you_mean
from jobflow.values.times import from_timestamp

Edit: TypeAlias = Callable[[str, JobEntry | None], JobEntry]

#: The engine's own upkeep, as `status` lists it.
SYSTEM_JOBS = {
    "jobflow.leases": "renews this engine's lease and returns the items of dead engines",
    "jobflow.filing": "finishes pending filings and deletes filed inputs whose time is up",
    "jobflow.pruning": "deletes old finished records",
}


def entry_for(
    job: Job,
    earlier: JobEntry | None,
    now: float,
    *,
    position: Position | None = None,
    source: Literal["code", "stored"] = "code",
    state: str = "active",
    definition: dict[str, Any] | None = None,
) -> JobEntry:
    """The catalog entry for a job. It keeps its state and its place in its schedule, unless that has changed.

    `position` is needed only for an earlier entry without a schedule identity: see `Catalog.old_positions`.
    """
    identity = None if job.schedule is None else job.schedule.identity
    since = active_since = now
    if earlier is not None:
        if job.schedule is not None and _lacks_identity(earlier):
            unchanged = _continues(job.schedule, earlier, position or Position(), now)
        else:
            unchanged = earlier.schedule_identity == identity and not _lacks_identity(earlier)
        state = earlier.state if unchanged or earlier.state != "finished" else "active"
        since, active_since = earlier.since if unchanged else now, earlier.active_since
    view, listened = view_of(job), earlier.events if earlier else {}
    events = sorted(job.schedule.events) if job.schedule else ()
    return JobEntry(
        source=source,
        state=state,
        since=since,
        active_since=active_since,
        schedule=None if job.schedule is None else str(job.schedule),
        events={event: listened.get(event, now) for event in events},
        poller=None if job.poller is None else str(job.poller),
        patterns=view.patterns.globs if view else (),
        ignore_case=view.patterns.ignore_case if view else False,
        damage=earlier and earlier.damage,
        manual=job.is_manual,
        then=job.then,
        concurrency=job.concurrency,
        formerly=job.formerly,
        stored_as=earlier and earlier.stored_as,
        rate=job.rate,
        ordered_by=job.ordered_by,
        definition=definition,
        schedule_identity=identity,
        ran_out=earlier.ran_out if earlier and state == "finished" else None,
        folders=tuple(place.address for place in places_of(job)),
        ignore=view.ignore.globs if view and view.ignore.globs != TEMPORARY else None,
    )


def running_then(job: str, entry: JobEntry | None, live: Iterable[Profile | None]) -> str | None:
    """A job's `then` by the code of the live engines. The entry has that of whichever started last."""
    stated = entry.then if entry else None
    running = [each.then.get(job) for each in live if each and (job in each.run or job in each.jobs)]
    return running[0] if running and stated not in running else stated


def _entry(stored: Stored[JobEntry]) -> JobEntry:
    return stored.value._replace(damage=stored.error) if stored.error else stored.value


def _lacks_identity(entry: JobEntry) -> bool:
    """Whether the entry has a schedule, and was stored by a release that recorded only its wording."""
    return entry.schedule is not None and entry.schedule_identity is None


def _continues(schedule: Schedule, earlier: JobEntry, position: Position, now: float) -> bool:
    """Whether `schedule` is the one of an entry that has no identity.

    The same wording proves that it is. Other wording proves nothing, so the schedule must then have the same
    events and lead to the stored next slot. If that cannot be tested it counts as the same: the worst result
    is a catch-up run, where a wrong restart would lose a run.
    """
    if str(schedule) == earlier.schedule:
        return True
    if schedule.events != set(earlier.events):
        return False
    finished, expected = earlier.state == "finished", from_timestamp(position.next_slot)
    if not (position.through or expected or earlier.events or finished):
        return True  # no engine has worked out a slot for it yet
    after = from_timestamp(max(position.through, earlier.since, earlier.active_since))
    if expected is not None:
        after = min(after, expected - TICK)  # the stored slot may since have run, or fallen in a hold
    try:
        schedule = schedule.anchored(from_timestamp(earlier.since))
        return next_slot(schedule, after) == expected and (
            not finished or schedule.ended_by(from_timestamp(now))
        )
    except Exception:  # the scheduler reports a schedule that raises, and it must not stop other jobs
        return True


class Catalog:
    """A copy of the store's job entries, which `refresh` brings up to date."""

    def __init__(self, store: Store, clock: Clock, threads: Threads) -> None:
        self._store = store
        self._clock = clock
        self._threads = threads
        self._revisions: dict[str, int] = {}
        self._follower: Callable[[Collection[str]], None] | None = None
        self.entries: dict[str, JobEntry] = {}
        self.removed: dict[str, JobEntry] = {}
        self.revision = 0

    def follow(self, follower: Callable[[Collection[str]], None] | None) -> None:
        """Have one function called with the names of the jobs whose entries have changed."""
        self._follower = follower

    def require(self, name: str) -> JobEntry:
        if name not in self.entries:
            raise NotFoundError(f"There is no job named {name!r}.{did_you_mean(name, self.entries)}")
        return self.entries[name]

    def current(self, name: str) -> str:
        """The present name of a job that may have been renamed."""
        for _ in self.removed:
            if (entry := self.removed.get(name)) is None or entry.renamed_to is None:
                break
            name = entry.renamed_to
        return name

    def stored_as(self, name: str) -> str:
        entry = self.entries.get(name) or self.removed.get(name)
        return (entry and entry.stored_as) or name

    def is_active(self, name: str) -> bool:
        entry = self.entries.get(name)
        return entry is not None and entry.state == "active"

    async def old_positions(self, names: Iterable[str]) -> dict[str, Position]:
        """The positions of those jobs whose entries have no schedule identity yet, for `entry_for`."""
        old = [name for name in names if name in self.entries and _lacks_identity(self.entries[name])]
        return {note.name: note.value for note in await POSITIONS.read(self._store, old)} if old else {}

    async def refresh(self) -> None:
        notes = await self._store.notes(JOBS.name, after=self.revision)

        def decode() -> dict[str, JobEntry]:
            return {note.name: _entry(JOBS.decode(note)) for note in notes if self._is_news(note)}

        self._learn(notes, await self._threads.run_if_large(len(notes), decode))
        self.revision = max(self.revision, notes[-1].revision) if notes else self.revision

    def _is_news(self, note: Note) -> bool:
        return note.revision > self._revisions.get(note.name, 0)

    def _learn(self, notes: Iterable[Note], entries: Mapping[str, JobEntry]) -> None:
        news = list(filter(self._is_news, notes))
        for note in news:
            entry = entries[note.name]
            if entry.source == "removed":
                self.entries.pop(note.name, None)
                self.removed[note.name] = entry
            else:
                self.removed.pop(note.name, None)
                self.entries[note.name] = entry
            self._revisions[note.name] = note.revision
        if news and self._follower:
            self._follower([note.name for note in news])

    async def declare_orders(self) -> None:
        """Tell the store each job's `ordered_by`, by the latest entries. Older ones could undo an order."""
        while True:
            tags = {job: entry.ordered_by for job, entry in self.entries.items() if entry.ordered_by}
            if await self._store.order(tags, as_of=Revision(JOBS.name, self.revision)):
                return
            await self.refresh()

    async def edit(self, names: Collection[str], edit: Edit) -> None:
        """Apply the edit to each job's latest entry, again if someone else got there first."""
        while names:
            await self.refresh()
            changes, wanted = await self._threads.run_if_large(len(names), self._changes, names, edit)
            written = await self._store.write_notes(changes, self._clock.time()) if changes else ()
            self._learn([note for note in written if note], wanted)
            for note in filter(None, written):  # with no gap before them, these need not be read back
                if note.revision == self.revision + 1:
                    self.revision = note.revision
            names = [name for name, note in zip(wanted, written, strict=True) if note is None]

    def _changes(self, names: Iterable[str], edit: Edit) -> tuple[list[NoteChange], dict[str, JobEntry]]:
        changes, wanted = [], {}
        for name in names:
            # The revision first: if the entry is newer, the write is refused and the edit is repeated.
            revision, earlier = self._revisions.get(name, 0), self.entries.get(name)
            entry = edit(name, earlier)
            if entry.stored_as is None and name in self.removed and self.removed[name].renamed_to:
                # Its successor has its folder and notes.
                entry = entry._replace(stored_as=f"{name} {revision}")
            elif earlier is None and name in self.removed:
                entry = entry._replace(stored_as=entry.stored_as or self.removed[name].stored_as)
            if entry != earlier:
                wanted[name] = entry
                changes.append(Stored(JOBS, name, entry, revision).changed_to(entry))
        return changes, wanted
