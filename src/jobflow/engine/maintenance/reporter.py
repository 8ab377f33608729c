"""Publishing what this engine knows, for `status` and `explain` in other processes."""

import os
from collections.abc import Collection

from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.model.reports import Profile, Report
from jobflow.protocols.clock import Bell
from jobflow.runtime.processes import own_process
from jobflow.state.scopes import PROFILES, REPORTS


class Reporter(Service):
    """Keeps the engine's profile and report in the store, and writes each only when it has changed."""

    name = "reporting"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._threads = runtime.threads.new(1)
        self._report: Report | None = None  # as it was last written
        self._edition, self._written = 1, 0  # for a new edition, both notes are written again
        self._bell = Bell()
        runtime.topics.tick.subscribe(self._bell.ring)
        runtime.topics.jobs_changed.subscribe(self._jobs_changed)
        runtime.topics.lease_lapsed.subscribe(self._write_again)

    def _jobs_changed(self, names: Collection[str], redefined: Collection[str]) -> None:
        if redefined:
            self._write_again()

    def _write_again(self) -> None:
        self._edition += 1
        self._bell.ring()

    async def step(self) -> None:
        await self._runtime.clock.wait(None, self._bell)
        await self.flush()

    async def join(self) -> None:
        await self.flush()

    async def flush(self) -> None:
        runtime, edition = self._runtime, self._edition
        if (report := runtime.report()) != self._report or edition != self._written:
            await REPORTS.put(runtime.store, runtime.station, report, runtime.clock.time())
            self._report = report
        if edition != self._written:
            await PROFILES.put(runtime.store, runtime.station, await self._profile(), runtime.clock.time())
            self._written = edition

    async def _profile(self) -> Profile:
        runtime, jobs = self._runtime, self._runtime.jobs
        kinds = await self._threads.run(runtime.session.registry.names, "handlers")
        return Profile(
            host=runtime.settings.host,
            pid=os.getpid(),
            slots=runtime.settings.slots,
            run=tuple(filter(jobs.runs, jobs)),
            poll=tuple(n for n, job in jobs.items() if (job.poller or job.schedule) and jobs.polls(n)),
            kinds=tuple(kinds),
            jobs=tuple(name for name in jobs if not jobs.runs(name)),
            then={name: job.then for name, job in jobs.items() if job.then},
            process=own_process(),
        )

    async def sign_off(self) -> None:
        for scope in (PROFILES, REPORTS):
            await scope.delete(self._runtime.store, self._runtime.station)
