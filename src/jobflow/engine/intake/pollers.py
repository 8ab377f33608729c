"""Keeping a `PollLoop` running for each job that this engine polls."""

from collections.abc import Collection

from jobflow.engine.intake.idle_scanner import IdleScanner
from jobflow.engine.intake.locks import Locks
from jobflow.engine.intake.poll_loop import PollLoop
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.mounts import Mounts
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.state.scopes import EVENTS, LOCKS


class Pollers(Service):
    """Starts and ends the poll loops as jobs come and go, and passes news on to them."""

    name = "polling"

    def __init__(
        self, runtime: Runtime, loader: JobLoader, locks: Locks, mounts: Mounts, idle_scanner: IdleScanner
    ) -> None:
        self._runtime = runtime
        self._loader = loader
        self._locks = locks
        self._mounts = mounts
        self._idle_scanner = idle_scanner
        self._loops: dict[str, PollLoop] = {}
        topics = runtime.topics
        topics.tick.subscribe(self._tick)
        topics.jobs_changed.subscribe(self._jobs_changed)
        topics.notes_changed.subscribe(self._notes_changed)
        topics.stations_changed.subscribe(self._wake)
        topics.drain_began.subscribe(self._request_looks)
        topics.drain_ran_out.subscribe(self._request_more_looks)

    def start(self) -> None:
        self._start_loops(list(self._runtime.jobs))

    def _start_loops(self, names: Collection[str]) -> None:
        runtime = self._runtime
        for name in names:
            if runtime.jobs.polls(name) and runtime.jobs[name].poller is not None:
                loop = PollLoop(
                    runtime, self._loader.context(name), self._locks, self._mounts, self._idle_scanner
                )
                self._loops[name] = loop
                if runtime.activity.drains:  # which asked for its looks before this job was known
                    loop.request_look()
                runtime.tasks.start_soon(loop.run, name=f"jobflow polling {name}")

    def _jobs_changed(self, names: Collection[str], redefined: Collection[str]) -> None:
        for name in redefined:
            if loop := self._loops.pop(name, None):
                loop.cancel()
                if name not in self._runtime.jobs:  # another engine may be able to build it
                    self._runtime.tasks.start_soon(self._locks.abandon, name)
        self._start_loops(redefined)
        for name in self._loops.keys() & set(names):
            self._loops[name].wake()

    def _notes_changed(self, scope: str) -> None:
        if scope in (EVENTS.name, LOCKS.name):
            self._wake()

    def _wake(self) -> None:
        for loop in self._loops.values():
            loop.wake()

    def _tick(self) -> None:
        for loop in self._loops.values():
            loop.tick()

    def _request_looks(self) -> None:
        for loop in self._loops.values():
            loop.request_look()

    def _request_more_looks(self) -> None:
        """Not of a job that waits for its schedule: that look would be a later slot."""
        for loop in self._loops.values():
            if loop.is_continuous:
                loop.request_look()

    @property
    def idle(self) -> bool:
        return not any(loop.owes_a_look for loop in self._loops.values())

    async def stop(self) -> None:
        """Files that are being taken get their records, which spares the next engine their adoption."""
        self._wake()
        await self._runtime.activity.wait_until(
            lambda: not any(loop.is_taking_files for loop in self._loops.values()), within_grace=True
        )
