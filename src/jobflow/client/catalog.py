"""The jobs that a store knows, and their states."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeAlias

from jobflow.core.clock import Clock
from jobflow.core.errors import NotFoundError, did_you_mean
from jobflow.core.job import Job
from jobflow.core.notes import JOBS, JobEntry
from jobflow.core.store import Note, NoteChange, Store
from jobflow.files.view import view_of

Edit: TypeAlias = Callable[[JobEntry | None], JobEntry]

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
    source: Literal["code", "stored"] = "code",
    state: str = "active",
    definition: dict[str, Any] | None = None,
) -> JobEntry:
    """A job's outline. It keeps its state and its place in its schedule, unless that schedule is new."""
    schedule = None if job.schedule is None else str(job.schedule)
    since = active_since = now
    if earlier is not None:
        unchanged = earlier.schedule == schedule
        state = earlier.state if unchanged or earlier.state != "finished" else "active"
        since, active_since = earlier.since if unchanged else now, earlier.active_since
    view, listened = view_of(job), earlier.events if earlier else {}
    return JobEntry(
        source=source,
        state=state,
        since=since,
        active_since=active_since,
        schedule=schedule,
        events={
            event: listened.get(event, now) for event in sorted(job.schedule.events if job.schedule else ())
        },
        poller=None if job.poller is None else str(job.poller),
        patterns=view.patterns.globs if view else (),
        ignore_case=view.patterns.ignore_case if view else False,
        manual=job.is_manual,
        then=job.then,
        concurrency=job.concurrency,
        definition=definition,
    )


class Catalog:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._revisions: dict[str, int] = {}
        self.entries: dict[str, JobEntry] = {}
        self.removed: dict[str, JobEntry] = {}
        self.revision = 0
        self.on_change: Callable[[Collection[str]], None] = lambda names: None

    def require(self, name: str) -> JobEntry:
        if name not in self.entries:
            raise NotFoundError(f"There is no job named {name!r}.{did_you_mean(name, self.entries)}")
        return self.entries[name]

    def is_active(self, name: str) -> bool:
        entry = self.entries.get(name)
        return entry is not None and entry.state == "active"

    async def refresh(self) -> None:
        notes = await self._store.notes(JOBS, after=self.revision)
        self._learn({note: JobEntry.decode(note) for note in notes if self._is_news(note)})
        self.revision = max(self.revision, notes[-1].revision) if notes else self.revision

    def _is_news(self, note: Note) -> bool:
        return note.revision > self._revisions.get(note.name, 0)

    def _learn(self, news: Mapping[Note, JobEntry]) -> None:
        for note, entry in news.items():
            self._revisions[note.name] = note.revision
            if entry.source == "removed":
                self.entries.pop(note.name, None)
                self.removed[note.name] = entry
            else:
                self.removed.pop(note.name, None)
                self.entries[note.name] = entry
        if news:
            self.on_change([note.name for note in news])

    async def edit(self, edits: Mapping[str, Edit]) -> None:
        """Apply each edit to the latest entry, again if someone else got there first."""
        while edits:
            await self.refresh()
            wanted = {name: edit(self.entries.get(name)) for name, edit in edits.items()}
            changes = [
                NoteChange(Note(JOBS, name, entry.encode(), self._revisions.get(name, 0)))
                for name, entry in wanted.items()
                if entry != self.entries.get(name)
            ]
            written = await self._store.write_notes(changes, self._clock.time()) if changes else ()
            self._learn({note: wanted[note.name] for note in written if note and self._is_news(note)})
            lost = (change.note.name for change, note in zip(changes, written, strict=True) if note is None)
            edits = {name: edits[name] for name in lost}
