"""Keeping jobs' rates, pauses and breakers with the other engines, around each exchange.

A rate is kept in three steps: the most starts that a claim may bring are booked in the job's gate, the items
are claimed and started, and the booking is corrected. A kill in between only wastes some of the rate.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from jobflow.client.paging import pages
from jobflow.engine.dispatch.lanes import Lanes
from jobflow.engine.execute.attempt import Attempt
from jobflow.engine.shared.runtime import Runtime
from jobflow.model import outages
from jobflow.model.gate import Gate
from jobflow.model.job import Job
from jobflow.model.journal import has_split
from jobflow.model.outages import Setback
from jobflow.model.outcomes import Pause
from jobflow.model.reports import Wait
from jobflow.protocols.clock import ROUNDING
from jobflow.protocols.store import Claim, Record, Where
from jobflow.state.codec import Stored
from jobflow.state.scopes import GATES
from jobflow.values.data import storable
from jobflow.values.passwords import without_passwords
from jobflow.values.rates import Rate, rate_of

Finished: TypeAlias = tuple[Attempt, Record | None]

#: The seconds within which the starts that were booked must be made.
BOOKING = 5
#: The most other items that are tried before one that failed behind an open breaker is tried again.
_ROUND = 1000
#: The seconds before a job is booked for again after a claim that got nothing, as for want of a lease.
_REST = 0.1


class Gates:
    """Reads and updates the jobs' gates, and tells `runtime.eligibility` which gates are closed."""

    def __init__(self, runtime: Runtime, lanes: Lanes) -> None:
        self._runtime = runtime
        self._lanes = lanes
        self._notes: dict[str, Stored[Gate]] = {}
        self._revision = 0
        self._booked: dict[str, tuple[float, int]] = {}  # by job: the time by which so many will start
        self._rests: dict[str, float] = {}
        self._orders_due = False
        self.next_opening = math.inf
        runtime.topics.jobs_changed.subscribe(lambda names, redefined: setattr(self, "_orders_due", True))

    async def refresh(self, revision: int) -> None:
        """After a survey, which gives the latest revision of any gate."""
        runtime = self._runtime
        await self._declare_orders_if_due()
        if revision > self._revision:
            for note in await GATES.read(runtime.store, after=self._revision):
                self._learn(note)
                self._revision = note.revision
        for job, note in list(self._notes.items()):
            if note.value.opened_at is not None and job in runtime.jobs and not runtime.jobs[job].breaker:
                await self._wake(job)  # it has lost its breaker while that was open
                await self._change(job, lambda gate, _: outages.closed(gate)._replace(paused_until=0))
        for job in list(runtime.eligibility.closed_gates):
            if self._notes[job].value.at > runtime.clock.time() + runtime.clock_tolerance:
                await self._change(job, lambda gate, now: gate.set_back(now) if gate.at > now else gate)
            self._learn(self._notes[job])

    async def _declare_orders_if_due(self) -> None:
        if self._orders_due:
            self._orders_due = False
            try:
                await self._runtime.catalog.declare_orders()
            except BaseException:
                self._orders_due = True
                raise

    def _learn(self, note: Stored[Gate]) -> None:
        runtime, name = self._runtime, note.name
        closed, job = runtime.eligibility.closed_gates, runtime.jobs.get(name)
        if name in self._notes and note.revision < self._notes[name].revision:
            return
        earlier = runtime.eligibility.gates.get(name, Gate())
        self._notes[name], runtime.eligibility.gates[name] = note, note.value
        wait = note.value.wait(name, job.rate if job else None, now := runtime.clock.time())
        if wait is None and self._rests.get(name, 0) > now + ROUNDING:
            self._rests[name] = min(self._rests[name], now + _REST)  # the clock may be set back
            wait = Wait("rate", "its last claim got no item", self._rests[name])
        if wait != closed.pop(name, None):
            self._lanes.refresh(name)
            runtime.activity.changed()
        if wait is not None:
            closed[name] = wait
        self.next_opening = min((each.until or math.inf for each in closed.values()), default=math.inf)
        if earlier.opened_at != note.value.opened_at:
            runtime.topics.breaker_changed.publish(name)

    async def _change(self, job: str, change: Callable[[Gate, float], Gate]) -> None:
        """Apply a change to the latest gate, again if another engine was first."""
        runtime = self._runtime
        note: Stored[Gate] | None = self._notes.get(job) or GATES.absent(job)
        while True:
            note, now = note or await GATES.get(runtime.store, job), runtime.clock.time()
            if (gate := change(note.value, now)) != note.value:
                note = await note.write(runtime.store, gate._replace(at=now), now)
            if note is not None:
                return self._learn(note)

    # Before an exchange.

    def concern(self, finished: Sequence[Finished], claims: Sequence[Claim]) -> bool:
        jobs = self._runtime.jobs
        return (
            self._orders_due
            or any(attempt.setback or attempt.job.breaker for attempt, _ in finished)
            or any(jobs[claim.job].rate or jobs[claim.job].breaker for claim in claims)
        )

    async def review(self, finished: Sequence[Finished]) -> list[Finished]:
        """Tell the gates how attempts ended, before the store has their items back. Gives the outcomes."""
        by_job, outcomes = defaultdict(list), dict(finished)
        for attempt, outcome in finished:
            if outcome is not None and (attempt.setback or attempt.job.breaker):
                by_job[attempt.job].append(attempt)
        for job, attempts in by_job.items():
            await self._review(job, attempts, outcomes)
        return list(outcomes.items())

    async def _review(
        self, job: Job, attempts: Sequence[Attempt], outcomes: dict[Attempt, Record | None]
    ) -> None:
        store, judged, has_changed = self._runtime.store, dict[Attempt, Record](), False
        others = 0
        if any(isinstance(attempt.setback, Setback) for attempt in attempts):
            others = (
                len(await store.find(Where(job.name, states=["waiting", "running"], behind=False), _ROUND))
                - 1
            )

        def change(gate: Gate, now: float) -> Gate:
            nonlocal has_changed
            before = gate
            for attempt in attempts:
                match attempt.setback:
                    case Pause(delay=delay, reason=reason):
                        gate = gate.paused(
                            now + delay.total_seconds(), storable(without_passwords(reason), 500)
                        )
                    case Setback() as setback if job.breaker and setback.outcome is outcomes[attempt]:
                        gate, judged[attempt] = outages.after_failure(gate, job.breaker, setback, others, now)
                    case None if attempt.has_succeeded:
                        gate = outages.after_success(gate, attempt.record)
            was_in_doubt = before.opened_at is not None or not before.failing.keys() <= gate.failing.keys()
            has_changed = was_in_doubt and gate.opened_at is None
            return gate

        await self._change(job.name, change)
        outcomes.update(judged)
        for attempt in attempts:  # the exchange may fail, and be repeated
            attempt.setback, attempt.has_succeeded = None, False
        if has_changed:
            await self._wake(job.name)

    async def _wake(self, job: str) -> None:
        store = self._runtime.store
        for wait in outages.WAITS:
            async for page in pages(store, Where(job, states=["waiting"], behind=False, waits_for=wait)):
                now = self._runtime.clock.time()
                await store.update([record._replace(due=min(now, record.due)) for record in page], now)

    async def admit(self, claims: Sequence[Claim]) -> list[Claim]:
        """The claims, as far as the gates let them through."""
        await self._declare_orders_if_due()
        runtime, admitted, self._booked = self._runtime, [], {}
        for claim in claims:
            job = runtime.jobs.get(claim.job)
            if job and job.name not in runtime.eligibility.closed_gates:
                asked = claim._replace(limit=1, concurrency=1) if self._is_tripped(job.name) else claim
                limit = await self._book(job.rate, asked) if job.rate else asked.limit
                admitted += [asked._replace(limit=limit)] if limit > 0 else []
        return admitted

    def _is_tripped(self, name: str) -> bool:
        job, note = self._runtime.jobs.get(name), self._notes.get(name)
        return bool(job and job.breaker and note and note.value.opened_at is not None)

    async def _book(self, text: str, claim: Claim) -> int:
        runtime, rate, limit = self._runtime, rate_of(text), claim.limit
        # A booking wakes the other engines, so none is made that a full job would only give back.
        if claim.concurrency is not None:
            running = await runtime.store.find(Where(claim.job, states=["running"]))
            limit = min(limit, claim.concurrency - sum(r.station != runtime.station for r in running))
        if limit <= 0:
            runtime.outlook.exhausted.add(claim.job)
            self._lanes.refresh(claim.job)
            return 0

        def book(gate: Gate, now: float) -> Gate:
            count = 0 if gate.wait(claim.job, text, now) else min(limit, gate.room(rate, now))
            self._booked[claim.job] = now + BOOKING, count
            return gate.counting(rate, now + BOOKING, count, now) if count else gate

        await self._change(claim.job, book)
        return self._booked[claim.job][1]

    # After it.

    async def too_late(self, claimed: Sequence[Record]) -> list[Record]:
        """The items whose booking ran out, or whose breaker another engine tried, during their claim."""
        store, clock, jobs = self._runtime.store, self._runtime.clock, set[str]()
        for job in filter(self._is_tripped, dict.fromkeys(record.job for record in claimed)):
            # A trial that fails starts the next pause before it makes room for another claim.
            self._learn(note := await GATES.get(store, job))
            if note.value.wait(job, None, clock.time()):
                jobs.add(job)
        jobs.update(job for job, (until, _) in self._booked.items() if clock.time() > until + ROUNDING)
        return [record for record in claimed if record.job in jobs]

    @property
    def has_bookings(self) -> bool:
        return bool(self._booked)

    async def settle(self, started: Sequence[Record]) -> None:
        """Replace the bookings with the attempts that have just started."""
        runtime, booked, self._booked = self._runtime, self._booked, {}
        counts = Counter(record.job for record in started if not has_split(record))
        for name, (until, count) in booked.items():
            if count and (job := runtime.jobs.get(name)) and job.rate:
                self._rests[name] = 0 if counts[name] else runtime.clock.time() + _REST
                await self._change(name, partial(_settled, rate_of(job.rate), until, count, counts[name]))


def _settled(rate: Rate, booked_for: float, booked: int, started: int, gate: Gate, now: float) -> Gate:
    return gate.counting(rate, booked_for, -booked, now).counting(rate, now, started, now)
