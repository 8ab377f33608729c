"""One run of an engine: its roles, how they wake each other, and how they start and stop."""

import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

import anyio
from anyio.abc import TaskGroup

from jobflow.client.monitored_store import retry_while_unavailable
from jobflow.client.session import Session
from jobflow.engine.dispatch.dispatcher import Dispatcher
from jobflow.engine.dispatch.lanes import Lanes
from jobflow.engine.execute.runner import Runner
from jobflow.engine.intake.idle_scanner import IdleScanner
from jobflow.engine.intake.locks import Locks
from jobflow.engine.intake.poll_loop import PollLoop
from jobflow.engine.intake.scheduler import Scheduler
from jobflow.engine.maintenance.finalizer import Finalizer
from jobflow.engine.maintenance.heartbeat import Heartbeat
from jobflow.engine.maintenance.mounts import Mounts
from jobflow.engine.maintenance.pruner import Pruner, Reporter
from jobflow.engine.maintenance.retention import Retention
from jobflow.engine.shared.hooks import BUFFER, EventStream, Hooks, Subscriber
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.runtime import Station
from jobflow.engine.shared.settings import Settings
from jobflow.model.notes import EVENTS, LOCKS, SEATS
from jobflow.protocols.clock import Bell
from jobflow.protocols.store import Record
from jobflow.values.errors import StoreUnavailableError

logger = logging.getLogger("jobflow.engine")

#: Real seconds, on leaving: for handlers that were told to stop, and for each of the last writes.
_STOP_WAIT, _FLUSH_WAIT = 1, 10


class Supervisor:
    def __init__(self, session: Session, settings: Settings, hooks: Hooks, tasks: TaskGroup) -> None:
        station = self.station = Station(session, settings, hooks, tasks)
        bell = Bell()
        self.loader = JobLoader(station)
        self.leases = Heartbeat(station)
        self.locks = Locks(station, self.leases)
        self.folders = Mounts(station, self.loader, self._folders_changed)
        self.lanes = Lanes(station, self.loader, bell.ring)
        self.runner = Runner(station, self.folders, bell.ring)
        self.dispatcher = Dispatcher(station, self.runner, self.lanes, bell)
        self.idle_scanner = IdleScanner(station)
        self.scheduler = Scheduler(station)
        self.retention = Retention(station, self.loader, self.leases)
        self.finalizer = Finalizer(station, self.loader, self.folders, self.leases, self.retention)
        self.pruner = Pruner(station, self.leases, self.retention)
        self.reporter = Reporter(station, self.loader)
        self.pollings: dict[str, PollLoop] = {}
        self._feeds: list[anyio.Event] = []

        self.dispatcher.on_recorded = self._recorded
        self.dispatcher.on_notes = self._notes_changed
        self.leases.on_change = self._stations_changed

    async def join(self) -> None:
        """Register with the store. Nothing runs yet."""
        self.loader.update([*self.station.catalog.entries, *self.station.catalog.removed])
        await self.leases.beat()
        await self.retention.declare()
        await self.reporter.publish()

    def start(self) -> None:
        station = self.station
        station.catalog.on_change = self._jobs_changed
        for subscriber in station.hooks.subscribers:
            self.feed(subscriber)
        self._take_on(list(station.jobs))
        steps: dict[str, Callable[[], Awaitable[object]]] = {
            "watch on the store": partial(station.store.watch, station.name, self.dispatcher.nudge),
            "dispatching": self.dispatcher.step,
            "heartbeat": self.leases.step,
            "timeouts": self.runner.enforce_timeouts,
            "conditions": self.lanes.conditions.follow_the_clock,
            "idle_scanner": self.idle_scanner.step,
            "scheduling": self.scheduler.step,
            "filing": self.finalizer.step,
            "pruning": self.pruner.step,
            "reporting": self.reporter.step,
            "ticking": self._tick,
        }
        for topic, step in steps.items():
            station.tasks.start_soon(station.keep_doing, topic, step, name=f"jobflow {topic}")

    def feed(self, subscriber: Subscriber) -> None:
        hooks, fed = self.station.hooks, anyio.Event()
        stream = EventStream(hooks, BUFFER)

        async def feed() -> None:
            await hooks.feed(subscriber, stream)
            fed.set()

        self._feeds.append(fed)
        self.station.tasks.start_soon(feed)

    async def _tick(self) -> None:
        """The polling behind every notification."""
        await self.station.clock.wait(self.station.settings.sync_interval, pace="routine")
        self.dispatcher.tick()
        self.scheduler.tick()
        self.lanes.tick()
        self.reporter.bell.ring()
        for polling in self.pollings.values():
            polling.tick()

    def _jobs_changed(self, names: Collection[str]) -> None:
        redefined = self.loader.update(names)
        for name in redefined & self.pollings.keys():
            self.pollings.pop(name).scope.cancel()
            if name not in self.station.jobs:  # another engine may be able to build it
                self.station.tasks.start_soon(self.locks.abandon, name)
        if redefined:
            self.retention.review()
            self.reporter.profile_changed = True
            self.reporter.bell.ring()
            self._take_on(redefined & self.station.jobs.keys())
        self.scheduler.review(names)
        for name in names:
            self.lanes.refresh(name)
            if name in self.pollings:
                self.pollings[name].bell.ring()
        self.dispatcher.nudge()
        self.station.progress()

    def _take_on(self, names: Collection[str]) -> None:
        station = self.station
        for name in names:
            job = station.jobs[name]
            self.lanes.admit(job)
            if job.poller is not None and station.polls(name):
                polling = PollLoop(
                    station, self.loader.context(name), self.locks, self.folders, self.idle_scanner
                )
                self.pollings[name] = polling
                station.tasks.start_soon(polling.run, name=f"jobflow polling {name}")
        self.folders.review()
        self.scheduler.review(names)

    def _notes_changed(self, scope: str) -> None:
        if scope == EVENTS:
            self.scheduler.events_arrived()
        if scope in (EVENTS, LOCKS):
            self.wake_pollers()
        if scope == SEATS and not self.station.seated:
            self.leases.bell.ring()

    def _stations_changed(self) -> None:
        for name in self.station.work:  # a seat may have come or gone
            self.lanes.refresh(name)
        self.dispatcher.doubt()
        self.finalizer.bell.ring()
        self.wake_pollers()
        self.station.progress()

    def _folders_changed(self) -> None:
        for name in self.station.work:
            self.lanes.refresh(name)
        self.dispatcher.nudge()
        self.finalizer.bell.ring()
        self.station.progress()

    def _recorded(self, records: Sequence[Record]) -> None:
        for record in records:
            self.station.ended[record.state] += 1
        self.finalizer.outcomes_recorded(records)
        self.scheduler.items_ended(records)

    def wake_pollers(self) -> None:
        for polling in self.pollings.values():
            polling.bell.ring()

    def operated(self) -> None:
        self.dispatcher.doubt()
        self.finalizer.bell.ring()

    async def stop(self) -> None:
        """Claim nothing more, let running items finish within the grace period, and return the rest."""
        station, runner = self.station, self.runner
        station.leaving = True
        station.progress()
        self.wake_pollers()

        def at_rest() -> bool:
            taking = any(polling.is_taking_files for polling in self.pollings.values())
            return not (runner.attempts or self.dispatcher.exchanging or taking)

        await self._wait_until(at_rest, station.settings.grace)
        for attempt in list(runner.attempts):
            runner.stop(attempt, "leaving")
        with anyio.move_on_after(_STOP_WAIT):
            await self._wait_until(lambda: not runner.attempts)
        runner.abandon()
        # These items have had their effects. Without this write, another engine would repeat them.
        with anyio.move_on_after(_FLUSH_WAIT) as flush:
            await self._wait_until(
                lambda: not (runner.outcomes or self.dispatcher.exchanging or self.finalizer.busy)
            )
        if flush.cancelled_caught:
            logger.warning("Leaving with results or filings unrecorded. The next engine will see to them")
        turns = self.lanes.turns()
        for turn in turns:
            turn.leave()
        with anyio.move_on_after(_FLUSH_WAIT):
            await self._wait_until(lambda: not any(turn.phase in ("entering", "leaving") for turn in turns))
        await runner.invoker.aclose()
        for stream in list(station.hooks.streams):
            stream.close()
        with anyio.move_on_after(_STOP_WAIT):
            for fed in self._feeds:
                await fed.wait()

    async def _wait_until(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        clock, bell = self.station.clock, Bell()
        ends = None if seconds is None else clock.monotonic() + seconds
        self.station.onlookers.add(bell)
        try:
            while not condition() and (ends is None or clock.monotonic() < ends):
                await clock.wait(None if ends is None else ends - clock.monotonic(), bell, pace="eager")
        finally:
            self.station.onlookers.remove(bell)

    async def sign_off(self) -> None:
        """After every role has stopped, so that none can renew the lease or take a lock again."""
        self.station.catalog.on_change = lambda names: None
        for pool in self.station.pools:
            pool.retire()

        async def leave() -> None:
            await self.leases.leave()
            await self.locks.release()
            await self.reporter.leave()

        try:
            await retry_while_unavailable(leave, 1)
        except StoreUnavailableError:
            logger.warning("Could not sign off from the store. This engine's lease will lapse instead")
