"""The engine's hot path: one transaction records the items that finished and claims the next ones."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence

import anyio

from jobflow.engine.dispatch.lanes import Lanes
from jobflow.engine.dispatch.planner import Planner
from jobflow.engine.execute.attempt import Attempt
from jobflow.engine.execute.runner import Runner
from jobflow.engine.shared.runtime import Station
from jobflow.model import rules
from jobflow.model.notes import EVENTS, JOBS, LOCKS, SEATS
from jobflow.protocols.clock import ROUNDING, Bell
from jobflow.protocols.store import Claim, Record, Where

logger = logging.getLogger("jobflow.engine")

WATCHED_SCOPES = (JOBS, EVENTS, LOCKS, SEATS)


class Dispatcher:
    def __init__(self, station: Station, runner: Runner, lanes: Lanes, bell: Bell) -> None:
        self._station = station
        self._runner = runner
        self._lanes = lanes
        self._bell = bell
        self._planner = Planner(station, runner, lanes)
        self._outdated = True  # whether the last survey may no longer be true
        self._resting = False
        self._newcomer: str | None = None  # the job that got an item, if that is all the news
        self._in_doubt = False  # whether the store may disagree about what runs here
        self._syncs: list[anyio.Event] = []
        self._synced: list[anyio.Event] = []
        self.next_due: float | None = None
        self.claimed = 0
        self.exchanging = False
        self.on_recorded: Callable[[Sequence[Record]], None] = lambda records: None
        self.on_notes: Callable[[str], None] = lambda scope: None

    def nudge(self, only_added_to: str | None = None) -> None:
        """The store may have changed."""
        self._newcomer = only_added_to if self._resting and not self._outdated else None
        self._outdated = True
        self._bell.ring()

    def tick(self) -> None:
        self._in_doubt |= bool(self._runner.attempts)
        self.nudge()

    def doubt(self) -> None:
        """Attempts may have been cancelled, unlocked or taken over."""
        self._in_doubt = True
        self.nudge()

    def sync(self) -> anyio.Event:
        """Set once a fresh survey and fresh answers from all conditions leave nothing to claim."""
        self._syncs.append(event := anyio.Event())
        self.nudge()
        return event

    async def step(self) -> None:
        clock = self._station.clock
        self._bell.clear()
        self._resting = False
        self._lanes.conditions.round += 1
        if self._in_doubt:
            await self._reconcile()
        delay_is_over = self.next_due is not None and self.next_due <= clock.time() + ROUNDING
        newcomer, self._newcomer = self._newcomer, None
        if newcomer and not delay_is_over and (claims := self._planner.claims_if_unrivalled(newcomer)):
            await self._exchange(claims)  # the survey follows, a round trip later
            return
        if self._outdated or delay_is_over:
            await self._survey()
        if not self._station.leaving:
            self._lanes.decide()
        claims = self._planner.claims()
        if claims or self._runner.outcomes:
            await self._exchange(claims)
            return
        if self._synced and not self._lanes.pending():
            while self._synced:
                self._synced.pop().set()
            self._station.progress()
        self._resting = True
        await clock.wait(None if self.next_due is None else self.next_due - clock.time(), self._bell)

    async def _survey(self) -> None:
        station, lanes = self._station, self._lanes
        syncs, self._outdated = len(self._syncs), False
        try:
            survey = await station.store.survey(station.clock.time() + ROUNDING, WATCHED_SCOPES)
            if survey.revisions[JOBS] > station.catalog.revision:
                await station.catalog.refresh()
        except BaseException:
            self._outdated = True
            raise
        earlier, station.survey = station.survey, survey
        for scope in WATCHED_SCOPES:
            if survey.revisions[scope] != earlier.revisions.get(scope):
                self.on_notes(scope)

        work = dict.fromkeys(survey.suspects, 0) | dict(survey.ready)
        news = (work.keys() ^ station.work.keys()) | lanes.dry | (work.keys() if syncs else set())
        station.work, self.next_due = work, survey.next_due
        lanes.dry.clear()
        self._planner.plain_work = work.keys() - lanes.by_job.keys()
        self._planner.suspects = set(survey.suspects)
        for job in news:
            lanes.refresh(job)
        lanes.conditions.recheck(items_only=True)
        self._synced += self._syncs[:syncs]
        del self._syncs[:syncs]
        if news or survey.next_due != earlier.next_due:
            station.progress()

    async def _exchange(self, claims: Sequence[Claim]) -> None:
        station, runner = self._station, self._runner
        finished = runner.outcomes[:]
        updates = [outcome for _, outcome in finished if outcome is not None]
        now = station.clock.time()
        self.exchanging = True
        try:
            stale, claimed = await station.store.exchange(updates, claims, station.name, now)
        except BaseException:
            self._in_doubt = True  # it may have been committed all the same
            raise
        finally:
            self.exchanging = False
        del runner.outcomes[: len(finished)]

        if stale:
            logger.warning(
                "Items %s were cancelled or taken over, so their results are dropped", sorted(stale)
            )
            updates = [record for record in updates if record.id not in stale]
        if station.hooks.streams:
            for attempt, outcome in finished:
                if outcome is not None and outcome.id not in stale:
                    station.hooks.ended(attempt.record, outcome.as_updated())
            for record in claimed:
                station.hooks.started(record)
        self._start(claims, claimed)
        if finished:
            self._note(finished, updates)
        if not claimed or station.leaving:  # otherwise there is no end to wait for yet
            station.progress()

    def _start(self, claims: Sequence[Claim], claimed: Sequence[Record]) -> None:
        station, lanes = self._station, self._lanes
        for record in claimed:
            job = station.jobs.get(record.job)
            if job is None:  # removed meanwhile
                self._in_doubt = True
                continue
            lane = lanes.by_job.get(record.job)
            turn = lane.started(record.job) if lane else None
            self._runner.start(Attempt(record, job, turn, station.clock))
        self.claimed += len(claimed)

        short = len(claimed) < sum(claim.limit for claim in claims)
        counts = Counter(record.job for record in claimed) if short else None
        for claim in claims:
            if counts is not None and counts[claim.job] < claim.limit:
                lanes.dry.add(claim.job)
            if claim.job in lanes.by_job:
                lanes.by_job[claim.job].reconsider()
        # Lanes, conditions and priorities are judged by what is left.
        if claimed and (self._planner.contended or any(c.job in lanes.by_job or c.suspects for c in claims)):
            self._outdated = True

    def _note(self, finished: Sequence[tuple[Attempt, Record | None]], updates: Sequence[Record]) -> None:
        station, lanes = self._station, self._lanes
        passed = []
        for attempt, outcome in finished:
            job = attempt.record.job
            if attempt.turn is not None:
                attempt.turn.running -= 1
                lanes.refresh(job)
                self._outdated = True
            elif attempt.job.concurrency is not None:
                lanes.dry.discard(job)  # it may have been full rather than empty
            if outcome is None or outcome.state == "waiting":
                self._outdated = True
            if outcome is not None and (outcome.ended is not None or outcome.job != job):
                passed.append(job)
        self._outdated |= bool(self._planner.suspects)
        station.count_passed(passed)
        self.on_recorded(updates)

    async def _reconcile(self) -> None:
        """Stop the attempts that the store has voided, and give back claims whose answer was lost."""
        station, runner = self._station, self._runner
        self._in_doubt = False
        try:
            held = await station.store.find(Where(states=["running"], station=station.name))
            tokens = {(record.id, record.version) for record in held}
            ours = runner.attempts.union(attempt for attempt, outcome in runner.outcomes if outcome)
            for attempt in ours:
                token = (attempt.record.id, attempt.record.version)
                if token not in tokens and not attempt.concluded and attempt.cause != "revoked":
                    runner.stop(attempt, "revoked")
                tokens.discard(token)
            if lost := [rules.returned(record) for record in held if (record.id, record.version) in tokens]:
                await station.store.update(lost, station.clock.time())
        except BaseException:
            self._in_doubt = True
            raise
