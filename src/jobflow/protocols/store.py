"""The storage seam: the values that a store takes and returns, and what it must guarantee.

Times are seconds since the epoch. Text never holds NUL or a lone surrogate.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, NoReturn, Protocol

from jobflow.values.data import NO_DATA, NO_TAGS, Tag

#: A waiting record with this many crashes is a suspect, and is only claimed when asked for.
SUSPECT_CRASHES = 2
#: The seconds before a failed call to the store is repeated.
STORE_RETRY = 0.25


class Record(NamedTuple):
    """An item as it is stored. An update cannot change the fields from `id` to `trace`.

    A `waiting` record is *ready* if its `due` had come when it was written, or at a later `survey`.

    A part is *open* until it has ended, and while its `file_state` is "filing" or "publishing". A waiting
    record that `waits_for` "parts" is due as soon as it has no open part: the transaction that writes it, or
    closes its last part, sets its `due` to that time and makes it ready. Its version stays.

    A record of an ordered job may be *behind* others, and is then not ready: see `Store.order`.
    """

    id: str
    origin: str  # the job that it arrived in, which scopes its key and keeps its files
    created: float
    priority: int
    key: str | None
    slot: float | None
    trace: str | None  # the submitter's tracing context

    job: str
    state: str
    due: float
    data: str = NO_DATA  # JSON
    tags: str = NO_TAGS  # a JSON object of strings, integers and booleans
    attempt: int = 0  # attempts started in this step
    failures: int = 0  # those of them that count against the retry policy
    crashes: int = 0
    error: str | None = None
    reason: str | None = None  # why it is delayed or held
    waits_for: str | None = None  # a code for that while it is delayed, such as "retry_delay" or "parts"
    failed_in: str | None = None  # the step that failed, while an `on_error` job has the item
    station: str | None = None  # the engine that claimed it last or, while it is held, the person who has
    started: float | None = None
    deadline: float | None = None  # when the running attempt times out, or that claim lapses
    ended: float | None = None  # set exactly while the state is done, failed or cancelled
    files: str | None = None  # JSON
    file_state: str | None = None  # set exactly when `files` is
    finalize_at: float | None = None  # when its files are next to be moved or deleted
    history: str = ""  # JSON lines
    parent: str | None = None  # the id of the item that it is a part of, which never changes
    journal: str | None = None  # JSON; opaque to the store
    entered: float | None = None  # when it reached its present step, if that was after it was created
    initial: str | None = None  # the data that it arrived with, once that has changed
    names: str | None = None  # a JSON array of short texts that stand for its files' names, to find it by

    seq: int = 0  # set by the store: the order of arrival, never reused
    version: int = 0  # set by the store: one more with each claim and update, so it is an attempt's token

    def as_updated(self) -> "Record":
        """What the store holds once it has accepted this as an update."""
        return self._replace(version=self.version + 1)


_PLACES = {name: place for place, name in enumerate(Record._fields)}


def _replace(record: Record, /, **changes: object) -> Record:
    """A named tuple's own method visits every field, and each rule changes only a few of many."""
    values = list(record)
    for name, value in changes.items():
        values[_PLACES[name]] = value  # type: ignore[call-overload]
    return tuple.__new__(Record, values)


Record._replace = _replace  # type: ignore[assignment, method-assign]


class Identity(NamedTuple):
    """Tells one store from another, so that each knows its own files in a shared folder."""

    id: str  # 8 random hex digits, chosen when the store was created
    place: str | None  # where it lives, without credentials; None if it dies with the process


class Claim(NamedTuple):
    """A request for up to `limit` ready records of one job."""

    job: str
    limit: int
    concurrency: int | None = None  # never leave more than this many running, over all stations
    timeout: float | None = None
    suspects: bool = False  # take suspects instead of the others


class Exchange(NamedTuple):
    """The result of `Store.exchange`."""

    stale: Collection[str]  # the ids of the records whose updates were refused
    claimed: Sequence[Record]


class Survey(NamedTuple):
    """Where there is work, and which notes have changed."""

    ready: Mapping[str, int]  # each job with ready records, suspects aside, and their top priority
    suspects: Collection[str]  # each job with ready suspects
    next_due: float | None  # when the first record that is not ready yet will be
    revisions: Mapping[str, int]  # the highest note revision in each scope asked for, or 0


class Where(NamedTuple):
    """Which records to find. Every field that is set must hold."""

    job: str | None = None
    origin: str | None = None
    states: Collection[str] | None = None
    ready: bool = False
    station: str | None = None
    keys: Collection[str] | None = None
    finalize_by: float | None = None  # `finalize_at` is set and no later than this
    files_contain: str | None = None  # a literal part of `files`, not empty; may scan
    file_states: Collection[str] | None = None  # may scan
    after_seq: int = 0  # in the order that is asked for
    parent: str | None = None
    behind: bool = True  # False leaves out the waiting records that are behind others
    holding_up: bool = False  # only those that have their line's turn, with another record behind them
    waits_for: str | None = None
    entered_before: float | None = None  # by `entered`, or else by `created`
    entered_after: float | None = None
    tags: Mapping[str, Collection[Tag]] = {}  # one of the values, for each tag
    name: str | None = None  # one of its `names`
    error_contains: str | None = None  # a literal part of `error`, not empty; may scan
    has_error: bool = False  # if so, only those with an `error`; may scan
    since: float | None = None  # `created` is no earlier
    until: float | None = None  # `created` is earlier
    after_created: float | None = None  # that of the record with `after_seq`. `since` and `until` need it
    newest_first: bool = False
    best_first: bool = False  # by highest priority, and then by `seq`. Only for one job's held records


class Tally(NamedTuple):
    """How many records a job has in one state."""

    job: str
    state: str
    total: int
    due: int  # of waiting records, those that are ready or whose time has come
    oldest_due: float | None  # of waiting records, the earliest `due`
    behind: int = 0  # of waiting records, those that are behind others. The two fields above leave them out


class Note(NamedTuple):
    """A small piece of shared state: a job's state, a schedule's position, an event, a lock."""

    scope: str
    name: str
    value: str
    revision: int = 0  # set by the store; 0 stands for a note that does not exist

    def changed_to(self, value: str, records: Sequence[Record] = ()) -> "NoteChange":
        return NoteChange(Note(self.scope, self.name, value, self.revision), records)


class Revision(NamedTuple):
    """How far a reader has followed a scope's notes."""

    scope: str
    number: int


class NoteChange(NamedTuple):
    """A note's new value, with the revision that it replaces, and the records to add if it is accepted."""

    note: Note
    records: Sequence[Record] = ()


class Transition(NamedTuple):
    """Changes that a store accepts whole or not at all. It names each note at most once."""

    record: Record | None = None  # replaces the stored one; its seq and version must still be the stored ones
    added: Sequence[Record] = ()  # inserted, each unless its id or key is taken
    notes: Sequence[Note] = ()  # new values, each with the revision that it replaces (0: it must not exist)
    deleted_notes: Sequence[Note] = ()  # each must still have that revision


class Lease(NamedTuple):
    """A station's hold on all that it runs and locks, in seconds from now by the store's clock."""

    station: str
    remaining: float  # zero or less once it has lapsed
    silent_for: float  # since it was last renewed


class Changed(Protocol):
    """What a store calls to tell an engine that it has been written to."""

    def __call__(self, only_added_to: str | None = None, /) -> None:
        """With a job, it also promises that nothing else was written since the last call but `exchange`s."""


class Store(Protocol):
    """Durable state for items. It supplies atomic operations; the policy is the engine's.

    Each method is one transaction, on disk when it returns, and connects first if need be. A locked, full or
    unreachable store raises `StoreUnavailableError` within a few seconds. Reads do not wait for writers. A
    cancelled or failed call may still have taken effect. One store object may serve several engines, event
    loops and threads. `jobflow.testing.StoreContract` tests all of this.
    """

    async def open(self) -> Identity:
        """Create or migrate the schema. Raise `ConfigError`, touching nothing, if it is newer or foreign.

        While an engine of an older format holds a live lease, raise `StoreUnavailableError` instead.
        """

    async def close(self) -> None:
        """Let go of connections. The data stays, and a later call connects again."""

    async def add(
        self,
        records: Sequence[Record],
        now: float,
        *,
        reuse_keys_before: float | None = None,
        as_of: Revision | None = None,
        connection: object = None,
    ) -> Sequence[Record]:
        """Insert records in order, and return for each the stored one.

        One whose id, or whose origin and key, is taken is not inserted: its holder is returned. A done or
        cancelled holder that ended before `reuse_keys_before` gives up its key instead. With the host's
        `connection`, write in its transaction, on the calling thread, and leave the commit to the host.

        `as_of` never comes with a `connection`. If its scope has a later note, insert and return nothing.
        """

    async def update(self, records: Sequence[Record], now: float) -> Collection[str]:
        """Replace each record whose `seq` and `version` are still the stored ones. Return the other ids."""

    async def commit(self, transitions: Sequence[Transition], now: float) -> Sequence[Sequence[Note] | None]:
        """Apply each transition whole or not at all, in order, so that a later one sees the earlier ones.

        Return for each its `notes` with their new revisions, or None if it was refused.
        """

    async def exchange(
        self, updates: Sequence[Record | Transition], claims: Sequence[Claim], station: str, now: float
    ) -> Exchange:
        """`commit` the updates, then serve each claim, by highest priority and then lowest `seq`.

        Every update has a record, and a bare record is a transition with nothing else.
        A claimed record becomes `running`, with `attempt` and `version` one higher, `station`, `started=now`
        and `deadline=now + timeout`. A station without a live lease gets none.
        """

    async def order(self, tags: Mapping[str, str], *, as_of: Revision | None = None) -> bool:
        """From now on these jobs, and no others, are ordered, each by its tag.

        The records of such a job that have one value of the tag form a line, unless they are done or
        cancelled, or their `waits_for` is "original". One with `failed_in` stays in that job's line. They
        stand in the order in which they joined, and at first by `seq`. The first gets the turn by the next
        `exchange` or `survey`, and keeps it until it leaves the line. Any other that is waiting is *behind*.
        None of this changes a version.

        If the scope of `as_of` has a later note, change nothing. Return whether the stored orders are these.
        """

    async def ahead_of(self, item_id: str) -> Record | None:
        """The first of a record's line, if the record is behind it."""

    async def rename(self, old: str, new: str) -> None:
        """Replace a job's name in every `origin`, `job` and `failed_in`, and raise those records' versions.

        A record whose key is taken under the new name gives it up.
        """

    async def delete(self, records: Sequence[Record]) -> None:
        """Delete each record whose `seq` and `version` are still the stored ones."""

    async def prune(self, jobs: Collection[str], states: Collection[str], before: float, limit: int) -> int:
        """Delete up to `limit` records that ended before a time and have no `finalize_at`. Return how many.

        A part is kept while its parent is there. There may be thousands of jobs.
        """

    async def get(self, ids: Collection[str]) -> Mapping[str, Record]:
        """The records that exist, by id."""

    async def find(self, where: Where, limit: int | None = None) -> Sequence[Record]:
        """Matching records by `seq` or, given only a time to go by, by `created` and then `seq`.

        It needs no scan given `tags`, `name`, `keys`, `parent`, `finalize_by`, a time or unfinished states.
        """

    async def count(self, where: Where) -> int:
        """How many records `find` would give."""

    async def count_ready(self, job: str, tags: Mapping[str, Collection[Tag]], limit: int) -> int:
        """Count, up to `limit`, a job's ready records that have one of the given values for every tag."""

    async def survey(self, now: float, scopes: Collection[str] = ()) -> Survey:
        """Make due records ready, and say where there is work. Costs the same for any backlog."""

    async def tally(self, now: float) -> Sequence[Tally]:
        """Count the records of every job and state that has any."""

    async def notes(
        self, scope: str, names: Collection[str] | None = None, *, after: int = 0
    ) -> Sequence[Note]:
        """A scope's notes with a revision above `after`, by revision."""

    async def write_notes(self, changes: Sequence[NoteChange], now: float) -> Sequence[Note | None]:
        """Apply each change whose revision is still the stored one; return the new note, or else None.

        Revisions rise over the whole store and become visible in order, so a reader can follow a scope.
        """

    async def delete_notes(self, notes: Sequence[Note]) -> None:
        """Delete each note whose revision is still the stored one."""

    async def renew_lease(self, station: str, seconds: float, now: float) -> Sequence[Lease]:
        """Start or extend a station's lease, and return all leases as they were just before.

        A store that hosts share judges leases by its own clock, and ignores `now`.
        """

    async def leases(self, now: float) -> Sequence[Lease]:
        """All leases, lapsed ones included."""

    async def end_lease(self, station: str) -> None:
        """Forget a station's lease."""

    async def watch(self, station: str, changed: Changed) -> NoReturn:
        """Call `changed` on this event loop soon after others write records or notes. It is only a hint.

        A write through this store object on this loop calls it before the write returns. The station's
        own `exchange` need not call it. Naming a job is optional, and saves an idle engine a `survey`.
        """
