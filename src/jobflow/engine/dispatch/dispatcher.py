"""The engine's hot path: one transaction records the items that finished and claims the next ones."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import filterfalse

import anyio
import anyio.lowlevel

from jobflow.engine.dispatch.gates import Gates
from jobflow.engine.dispatch.lanes import Lanes
from jobflow.engine.dispatch.planner import Planner
from jobflow.engine.execute.attempt import Attempt
from jobflow.engine.execute.runner import Runner
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import FLUSH_TIMEOUT, Service
from jobflow.model import rules
from jobflow.model.journal import has_split
from jobflow.protocols.clock import ROUNDING, Bell
from jobflow.protocols.store import Claim, Record, Transition, Where
from jobflow.state.scopes import ACTIONS, EVENTS, GATES, JOBS, LOCKS, SEATS

logger = logging.getLogger("jobflow.engine")

WATCHED_SCOPES = (JOBS.name, EVENTS.name, LOCKS.name, SEATS.name, GATES.name, ACTIONS.name)


class Dispatcher(Service):
    """Surveys the store for work, claims it, and records outcomes.

    Batches form by themselves: whatever ends during one exchange goes into the next.
    """

    name = "dispatching"

    def __init__(self, runtime: Runtime, runner: Runner, lanes: Lanes) -> None:
        self._runtime = runtime
        self._runner = runner
        self._lanes = lanes
        self._bell = Bell()
        self._planner = Planner(runtime, runner, lanes)
        self._gates = Gates(runtime, lanes)
        self._outdated = True  # whether the last survey may no longer be true
        self._resting = False
        self._newcomer: str | None = None  # the job that got an item, if that is all the news
        self._must_reconcile = False  # whether the store may disagree about what runs here
        self._exchanging = False
        # Callers of `catch_up`: those that wait for a survey, and those that have had one.
        self._before_survey: list[anyio.Event] = []
        self._after_survey: list[anyio.Event] = []
        topics = runtime.topics
        topics.tick.subscribe(self._tick)
        topics.attempt_ended.subscribe(self._bell.ring)
        topics.lane_changed.subscribe(self._bell.ring)
        topics.jobs_changed.subscribe(lambda names, redefined: self._store_changed())
        topics.folder_returned.subscribe(self._store_changed)
        topics.stations_changed.subscribe(self._request_reconcile)
        topics.item_changed.subscribe(self._request_reconcile)

    def start(self) -> None:
        runtime = self._runtime
        watch = partial(runtime.store.watch, runtime.station, self._store_changed)
        runtime.tasks.start_soon(
            runtime.repeat, "watch on the store", watch, name="jobflow watch on the store"
        )

    def _store_changed(self, only_added_to: str | None = None) -> None:
        self._newcomer = only_added_to if self._resting and not self._outdated else None
        self._outdated = True
        self._bell.ring()

    def _tick(self) -> None:
        self._must_reconcile |= bool(self._runner.attempts)
        self._store_changed()

    def _request_reconcile(self) -> None:
        """Attempts may have been cancelled, unlocked or taken over."""
        self._must_reconcile = True
        self._store_changed()

    @property
    def idle(self) -> bool:
        return not self._exchanging

    async def catch_up(self) -> bool:
        """Returns once a fresh survey, and fresh answers from all conditions, leave nothing to claim."""
        activity = self._runtime.activity
        self._before_survey.append(caught_up := anyio.Event())
        self._store_changed()
        await activity.wait_until(lambda: caught_up.is_set() or activity.leaving)
        return False

    async def stop(self) -> None:
        runner, activity = self._runner, self._runtime.activity
        await activity.wait_until(lambda: self.idle and not runner.attempts, within_grace=True)
        await runner.stop_all()
        # These items have had their effects. Without this write, another engine would repeat them.
        with anyio.move_on_after(FLUSH_TIMEOUT) as flush:
            await activity.wait_until(lambda: self.idle and not runner.outcomes)
        if flush.cancelled_caught:
            logger.warning("Leaving with results unrecorded. The next engine will run those items again")

    async def step(self) -> None:
        clock = self._runtime.clock
        self._bell.clear()
        self._resting = False
        self._lanes.conditions.next_round()
        if self._must_reconcile:
            await self._reconcile()
        delay_is_over = self._next_due() <= clock.time() + ROUNDING
        newcomer, self._newcomer = self._newcomer, None
        if newcomer and not delay_is_over and (claims := self._planner.claims_if_unrivalled(newcomer)):
            await self._exchange(claims)  # the survey follows, a round trip later
            return
        if self._outdated or delay_is_over:
            await self._survey()
        if not self._runtime.activity.leaving:
            self._lanes.decide()
        claims = self._planner.claims()
        if claims or self._runner.outcomes:
            await self._exchange(claims)
            return
        if self._after_survey and not self._lanes.pending():
            while self._after_survey:
                self._after_survey.pop().set()
            self._runtime.activity.changed()
        self._resting, next_due = True, self._next_due()
        await clock.wait(None if next_due == math.inf else next_due - clock.time(), self._bell)

    def _next_due(self) -> float:
        next_due = self._runtime.outlook.survey.next_due
        return self._gates.next_opening if next_due is None else min(next_due, self._gates.next_opening)

    async def _survey(self) -> None:
        runtime, lanes = self._runtime, self._lanes
        waiting, self._outdated = len(self._before_survey), False
        try:
            survey = await runtime.store.survey(runtime.clock.time() + ROUNDING, WATCHED_SCOPES)
            if survey.revisions[JOBS.name] > runtime.catalog.revision:
                await runtime.catalog.refresh()
            await self._gates.refresh(survey.revisions[GATES.name])
        except BaseException:
            self._outdated = True
            raise
        earlier, news = runtime.outlook.survey, runtime.outlook.update(survey)
        for scope in WATCHED_SCOPES:
            if survey.revisions[scope] != earlier.revisions.get(scope):
                runtime.topics.notes_changed.publish(scope)

        news |= runtime.outlook.work.keys() if waiting else set()
        self._planner.surveyed()
        for job in news:
            lanes.refresh(job)
        lanes.conditions.recheck(items_only=True)
        self._after_survey += self._before_survey[:waiting]
        del self._before_survey[:waiting]
        if news or survey.next_due != earlier.next_due:
            runtime.activity.changed()

    async def _exchange(self, claims: Sequence[Claim]) -> None:
        runtime, runner, gates = self._runtime, self._runner, self._gates
        finished = runner.outcomes[:]
        if is_gated := gates.concern(finished, claims):
            finished = await gates.review(finished)
            runner.outcomes[: len(finished)] = finished
            claims = await gates.admit(claims)
            if not (finished or claims):
                return
        updates = [outcome for _, outcome in finished if outcome is not None]
        changes = [
            Transition(outcome, attempt.parts) if attempt.parts and has_split(outcome) else outcome
            for attempt, outcome in finished
            if outcome is not None
        ]
        now = runtime.clock.time()
        self._exchanging = True
        try:
            stale, claimed = await runtime.store.exchange(changes, claims, runtime.station, now)
            if is_gated and (late := await gates.too_late(claimed)):
                await self._give_back(late)
                claimed, self._outdated = [record for record in claimed if record not in late], True
        except BaseException:
            self._must_reconcile = True  # it may have been committed all the same
            raise
        finally:
            self._exchanging = False
        runner.forget_outcomes(len(finished))

        if stale:
            logger.warning(
                "Items %s were cancelled or taken over, so their results are dropped", sorted(stale)
            )
            updates = [record for record in updates if record.id not in stale]
            self._must_reconcile = True  # one may still be ours, after a checkpoint whose answer never came
        if runtime.hooks.streams:
            for attempt, outcome in finished:
                if outcome is not None and outcome.id not in stale:
                    runtime.hooks.ended(attempt.record, outcome.as_updated())
            for record in filterfalse(has_split, claimed):
                runtime.hooks.started(record)
        self._start(claims, claimed)
        if finished:
            self._note(finished, updates)
        if not runtime.activity.count_awaited(claimed) or runtime.activity.leaving:  # or no end is in sight
            runtime.activity.changed()
        # A quick attempt ends meanwhile, which saves a plan. Many would hold up the next claim.
        if len(claimed) == 1 or gates.has_bookings:
            await anyio.lowlevel.checkpoint()
        if gates.has_bookings:
            await gates.settle(claimed)

    def _start(self, claims: Sequence[Claim], claimed: Sequence[Record]) -> None:
        runtime, lanes = self._runtime, self._lanes
        for record in claimed:
            job = runtime.jobs.get(record.job)
            if job is None:  # removed meanwhile
                self._must_reconcile = True
                continue
            lane = lanes.by_job.get(record.job)
            turn = lane.started(record.job) if lane else None
            self._runner.run(Attempt(record, job, turn, runtime))

        runtime.topics.items_claimed.publish(claimed)
        short = len(claimed) < sum(claim.limit for claim in claims)
        counts = Counter(record.job for record in claimed) if short else None
        for claim in claims:
            if counts is not None and counts[claim.job] < claim.limit:
                runtime.outlook.exhausted.add(claim.job)
            if claim.job in lanes.by_job:
                lanes.by_job[claim.job].reconsider()
        # Lanes, conditions and priorities are judged by what is left.
        if claimed and (self._planner.contended or any(c.job in lanes.by_job or c.suspects for c in claims)):
            self._outdated = True

    def _note(self, finished: Sequence[tuple[Attempt, Record | None]], updates: Sequence[Record]) -> None:
        runtime, lanes = self._runtime, self._lanes
        passed = []
        for attempt, outcome in finished:
            job = attempt.record.job
            if attempt.turn is not None:
                lanes.attempt_ended(job)
                self._outdated = True
            elif attempt.job.concurrency is not None or attempt.job.breaker:
                runtime.outlook.exhausted.discard(job)  # it may have been full rather than empty
            if outcome is None or outcome.state == "waiting" or outcome.parent or attempt.job.ordered_by:
                self._outdated = True
            if outcome is not None and (outcome.ended is not None or outcome.job != job):
                passed.append(job)
        self._outdated |= bool(self._planner.suspects)
        runtime.activity.count_passed(passed)
        runtime.activity.count_outcomes(updates)
        runtime.activity.count_awaited(updates)
        runtime.topics.outcomes_recorded.publish(updates)

    async def _reconcile(self) -> None:
        """Stop the attempts that the store has voided, and give back claims whose answer was lost."""
        runtime, runner = self._runtime, self._runner
        self._must_reconcile = False
        try:
            held = await runtime.store.find(Where(states=["running"], station=runtime.station))
            unclaimed = {record.id: record for record in held}
            ours = [*runner.attempts, *(attempt for attempt, outcome in runner.outcomes if outcome)]
            for attempt in ours:
                if (stored := unclaimed.get(attempt.record.id)) and attempt.holds(stored):
                    del unclaimed[stored.id]
                elif not attempt.concluded and attempt.cause != "revoked":
                    runner.stop_attempt(attempt, "revoked")
            if unclaimed:
                await self._give_back(unclaimed.values())
        except BaseException:
            self._must_reconcile = True
            raise

    async def _give_back(self, claimed: Iterable[Record]) -> None:
        """As they were before their claim."""
        records = [rules.returned(record, None, record.reason, record.waits_for) for record in claimed]
        await self._runtime.store.update(records, self._runtime.clock.time())
