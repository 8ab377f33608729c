"""Raising an alert once for each episode, and resolving it. Any number of engines may try."""

import logging
import math
from collections.abc import Collection, Sequence

import anyio

from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.model import rules, slots
from jobflow.model.events import AlertRaised, AlertResolved
from jobflow.model.item import UNFINISHED
from jobflow.model.job import Job
from jobflow.model.notes import Alert, AlertKind
from jobflow.protocols.clock import ROUNDING, Bell
from jobflow.protocols.store import Record, Where
from jobflow.runtime.ids import new_ids
from jobflow.state.codec import Stored
from jobflow.state.scopes import ALERTS, GATES
from jobflow.values.times import format_duration, format_instant, from_timestamp

logger = logging.getLogger("jobflow.engine")

#: The seconds between looks at an episode, and the most between looks at a step with very many old items.
_RECHECK, _CROWDED = 1, 60
_PAGE = 1000


def _entered(record: Record) -> float:
    return record.entered or record.created


class Alerts(Service):
    """Looks at a job only when one of its alerts may be due, and often during an episode."""

    name = "alerting"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._threads = runtime.threads.new(1)
        self._bell = Bell()
        self._looking = anyio.Lock(fast_acquire=True)
        self._due: dict[str, float] = {}  # by job: when to look next
        self._episodes: dict[str, float] = {}  # the same for the jobs that have one, but only at a tick
        self._arrivals: dict[str, tuple[float, float]] = {}  # by job: the latest, and from when one is news
        topics = runtime.topics
        topics.tick.subscribe(self._tick)
        topics.jobs_changed.subscribe(lambda names, redefined: self._watch(names))
        topics.breaker_changed.subscribe(self._look_now)
        topics.items_claimed.subscribe(self._claimed)

    async def join(self) -> None:
        self._watch(self._runtime.jobs)
        for note in await ALERTS.read(self._runtime.store):  # a job may have lost the setting
            self._look_now(note.name.partition(" ")[2])

    def _watch(self, names: Collection[str]) -> None:
        for name in names:
            job = self._runtime.jobs.get(name)
            if name in self._due or (job and (job.overdue or job.expect or job.breaker)):
                self._look_now(name)

    def _look_now(self, job: str) -> None:
        self._due[job] = 0
        self._bell.ring()

    def _tick(self) -> None:
        now = self._runtime.clock.time()
        for job, due in (self._due | self._episodes).items():
            if due <= now:
                self._look_now(job)

    def _claimed(self, records: Sequence[Record]) -> None:
        for record in records if self._arrivals else ():
            if (known := self._arrivals.get(record.job)) and _entered(record) > known[0]:
                self._arrivals[record.job] = _entered(record), known[1]
                if _entered(record) >= known[1]:
                    self._look_now(record.job)

    async def step(self) -> None:
        clock = self._runtime.clock
        self._bell.clear()
        await self._look(())
        soonest = min(self._due.values(), default=math.inf)
        await clock.wait(None if soonest == math.inf else soonest - clock.time(), self._bell)

    async def flush(self) -> None:
        await self._look(self._episodes)
        self._bell.ring()

    async def _look(self, also: Collection[str]) -> None:
        runtime = self._runtime
        async with self._looking:
            now = runtime.clock.time() + ROUNDING
            for name in [job for job, due in self._due.items() if due <= now or job in also]:
                self._due[name] = math.inf
                try:
                    if name in runtime.jobs and name in runtime.catalog.entries:
                        await self._look_at(runtime.jobs[name])
                except BaseException:
                    self._due[name] = 0
                    raise

    async def _look_at(self, job: Job) -> None:
        self._episodes.pop(job.name, None)
        checks = {"overdue": self._overdue, "missing": self._missing, "breaker": self._breaker}
        for kind in ("overdue", "missing", "breaker"):
            note = await ALERTS.get(self._runtime.store, f"{kind} {job.name}")
            alert, due = await checks[kind](job, note.value)
            self._due[job.name] = min(self._due[job.name], due)
            if alert.message:
                self._episodes[job.name] = self._runtime.clock.time() + _RECHECK
            await self._record(kind, job.name, note, alert)

    async def _record(self, kind: AlertKind, job: str, note: Stored[Alert], alert: Alert) -> None:
        """An alert with a message is an episode. Its item is added in the same write."""
        runtime, earlier, now, items = self._runtime, note.value, self._runtime.clock.time(), []
        if not alert.message:
            alert = alert._replace(since=None, is_sent=False)
        else:
            alert = alert._replace(since=now if earlier.since is None else earlier.since)
            if not alert.is_sent and (to := runtime.settings.on_alert):
                data = {"kind": kind, "job": job, "message": alert.message}
                items.append(rules.created(new_ids()(), to, now, data)._replace(**runtime.routes.arrival(to)))
                alert = alert._replace(is_sent=True)
        if alert == earlier:
            return
        [written] = await runtime.store.write_notes([note.changed_to(alert, items)], now)
        if written is None:
            self._look_now(job)
        elif alert.message and not earlier.message:
            logger.warning("Alert: %r", alert.message)
            runtime.hooks.emit(AlertRaised(runtime.clock.now(), job, alert.message, kind))
        elif earlier.message and not alert.message:
            runtime.hooks.emit(AlertResolved(runtime.clock.now(), job, earlier.message, kind))

    # Each of these gives the alert as it should be, and when that may next change by itself.

    async def _overdue(self, job: Job, alert: Alert) -> tuple[Alert, float]:
        if job.overdue is None:
            return Alert(), math.inf
        store, limit, now = self._runtime.store, job.overdue.total_seconds(), self._runtime.clock.time()
        known = (await store.get([alert.item])).get(alert.item) if alert.item else None
        if known and known.job == job.name and known.ended is None and _entered(known) < now - limit / 2:
            return alert, math.inf
        where = Where(job.name, states=UNFINISHED, entered_before=now - limit + ROUNDING)
        for late in await store.find(where, 1):
            message = (
                f"{job.name!r} has overdue items, such as {late.id}, "
                f"which has been there for over {format_duration(job.overdue)}."
            )
            return alert._replace(message=message, item=late.id), math.inf
        # Looking ahead by a part of the limit reads few records, and finds the next one in time.
        soon = await store.find(where._replace(entered_before=now - limit * 7 / 8), _PAGE)
        latest = now + min(limit / 8, _CROWDED if len(soon) == _PAGE else math.inf)
        return Alert(), min([latest, *(_entered(record) + limit for record in soon)])

    async def _missing(self, job: Job, alert: Alert) -> tuple[Alert, float]:
        runtime, entry = self._runtime, self._runtime.catalog.require(job.name)
        if job.expect is None or entry.state != "active":
            self._arrivals.pop(job.name, None)
            return Alert(), math.inf
        schedule, now = job.expect.anchored(from_timestamp(entry.since)), runtime.clock.time()

        def slot_after(time: float) -> float:
            slot = None if time == math.inf else slots.next_slot(schedule, from_timestamp(time))
            return slot.timestamp() if slot else math.inf

        arrived = min(now, now if alert.arrived is None else alert.arrived)
        while True:
            first = await self._threads.run(slot_after, arrived)
            second = await self._threads.run(slot_after, first)
            seen = self._arrivals.get(job.name, (0, 0))[0]
            if seen < first and second <= now + ROUNDING:  # some may have come, and not been claimed
                where = Where(job.name, states=UNFINISHED, entered_after=first - ROUNDING, newest_first=True)
                seen = max(
                    (max(first, _entered(each)) for each in await runtime.store.find(where, 1)), default=0
                )
            if not first <= seen <= now:
                break
            arrived = seen
        self._arrivals[job.name] = self._arrivals.get(job.name, (0, 0))[0], first
        if second > now + ROUNDING:
            return Alert(arrived=arrived), second
        since = format_instant(first)
        message = f"{job.name!r} expects an item ({job.expect}), and none has arrived since {since}."
        return alert._replace(message=message, arrived=arrived), math.inf

    async def _breaker(self, job: Job, alert: Alert) -> tuple[Alert, float]:
        gate = (await GATES.get(self._runtime.store, job.name)).value if job.breaker else GATES.default
        if gate.opened_at is None:
            return Alert(), math.inf
        message = f"The breaker of {job.name!r} is open, so it tries one item at a time. It met {gate.reason}"
        return alert._replace(message=alert.message or message), math.inf
