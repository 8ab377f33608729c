"""The store that a simulation's engines share.

Every write wakes every engine, and each then surveys the store. That is most of a simulation's cost, so this
store answers a repeated survey from memory, and does not wake an engine that could do nothing about the news.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, TypeVarTuple

import anyio

from jobflow.engine.dispatch.dispatcher import WATCHED_SCOPES
from jobflow.protocols.store import Changed, Claim, Exchange, Note, NoteChange, Record, Survey, Transition
from jobflow.stores import SQLiteStore

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Audience:
    """What the store knows of one engine, to decide whether a write should wake it."""

    def __init__(self, runs: Collection[str], slots: int, *, takes_turns: bool) -> None:
        self._runs = runs
        self._slots = slots
        self._takes_turns = takes_turns  # a turn may end on any news, even while all slots are taken
        self._running = 0
        self._heard: object = None
        self._missed = False
        self.wake: Callable[[], None] = lambda: None

    def hear(self, survey: Survey) -> None:
        has_work = any(job in self._runs for job in survey.ready)
        news = (has_work, survey.next_due, survey.revisions)
        if not self._takes_turns and self._running >= self._slots:
            self._missed = True
        elif self._takes_turns or has_work or news != self._heard:
            self._heard = news
            self.wake()

    def attempt_began(self) -> None:
        self._running += 1

    def attempt_ended(self) -> None:
        self._running -= 1
        if self._missed:
            self._missed, self._heard = False, None
            self.wake()


def host_of(station: str) -> str:
    return station.rsplit(":", 2)[0]


class _AtOnce:
    """Runs a transaction without yielding to the event loop, since no virtual time passes during it."""

    async def run(self, function: Callable[[*Args], T], *args: *Args) -> T:
        return function(*args)


class SimulatedStore(SQLiteStore):
    """A store in memory that wakes only the engines which a write concerns."""

    def __init__(self, audiences: Mapping[str, Audience]) -> None:
        super().__init__(":memory:", threads=False)
        self._readers = self._writers = _AtOnce()
        self._audiences = audiences
        self._survey: Survey | None = None

    async def survey(self, now: float, scopes: Collection[str] = ()) -> Survey:
        known = self._survey
        if known is None or (known.next_due is not None and known.next_due <= now):
            known = self._survey = await super().survey(now, {*WATCHED_SCOPES, *scopes})
        return known

    async def watch(self, station: str, changed: Changed) -> NoReturn:
        self._audiences[host_of(station)].wake = changed
        while True:
            await anyio.sleep_forever()

    async def _announce(self, now: float, writer: str | None = None) -> None:
        self._survey = None
        if others := [audience for host, audience in self._audiences.items() if host != writer]:
            survey = await self.survey(now)
            for audience in others:
                audience.hear(survey)

    async def add(self, records: Sequence[Record], now: float, **options: Any) -> Sequence[Record]:
        stored = await super().add(records, now, **options)
        await self._announce(now)
        return stored

    async def order(self, tags: Mapping[str, str], **options: Any) -> bool:
        holds = await super().order(tags, **options)
        self._survey = None
        return holds

    async def update(self, records: Sequence[Record], now: float) -> Collection[str]:
        stale = await super().update(records, now)
        await self._announce(now)
        return stale

    async def commit(self, transitions: Sequence[Transition], now: float) -> Sequence[Sequence[Note] | None]:
        results = await super().commit(transitions, now)
        await self._announce(now)
        return results

    async def exchange(
        self, updates: Sequence[Record | Transition], claims: Sequence[Claim], station: str, now: float
    ) -> Exchange:
        result = await super().exchange(updates, claims, station, now)
        if updates or result.claimed:
            await self._announce(now, host_of(station))
        return result

    async def write_notes(self, changes: Sequence[NoteChange], now: float) -> Sequence[Note | None]:
        # The items of slots that coincide must be added in the same order in every process.
        ordered = sorted(changes, key=lambda change: change.note)
        written = dict(zip((c.note for c in ordered), await super().write_notes(ordered, now), strict=True))
        if any(change.records or change.note.scope in WATCHED_SCOPES for change in changes):
            await self._announce(now)
        return [written[change.note] for change in changes]
