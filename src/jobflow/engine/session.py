"""What an engine adds to a client's session: its jobs and, while it runs, its supervisor."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial

from anyio.abc import TaskGroup

from jobflow.client.catalog import entry_for
from jobflow.client.monitored_store import retry_while_unavailable
from jobflow.client.renaming import carry_over
from jobflow.client.session import Session
from jobflow.engine.assembly import assemble
from jobflow.engine.audit import Audit, audit, tally_arrivals
from jobflow.engine.execute.invoker import refusal
from jobflow.engine.shared.hooks import Hooks
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.settings import Settings
from jobflow.engine.supervisor import Supervisor
from jobflow.model.filestore import ItemFiles
from jobflow.model.job import Job
from jobflow.model.notes import JobEntry
from jobflow.model.reports import Report
from jobflow.state.scopes import Action
from jobflow.values.errors import ConfigError, FolderUnavailableError

logger = logging.getLogger("jobflow.engine")


class EngineSession(Session):
    """It registers the engine's jobs before the first operation, and reaches its services while it runs."""

    settings: Settings
    supervisor: Supervisor | None = None  # the latest run's
    loader: JobLoader | None = None
    running = False

    async def prepare(self, job: str | None = None) -> None:
        # The dispatcher keeps the catalog up to date, but a refusal must not rest on old news.
        if not self.running or (job is not None and not self.catalog.is_active(job)):
            await super().prepare()

    async def _introduce(self) -> None:
        """Check this engine's jobs, and register them."""
        jobs = self.settings.jobs
        for doubt in await self.threads.run_if_large(len(jobs), self.settings.review, self.catalog.entries):
            logger.warning("%s", doubt)
        run = self.settings.run
        for job in jobs:
            if (run is None or job.name in run) and (why := refusal(job)):
                raise ConfigError(why)
        await carry_over(self, jobs, "code")
        now, by_name = self.clock.time(), {job.name: job for job in jobs}
        old = await self.catalog.old_positions(by_name)
        await self.catalog.edit(
            by_name, lambda name, earlier: entry_for(by_name[name], earlier, now, position=old.get(name))
        )

    def entry(self, job: str) -> JobEntry | None:
        """This engine's code counts, even if another engine with other code has started since."""
        entry, own = super().entry(job), self.homes.jobs.get(job)
        if entry is None or own is None or (entry.then, entry.manual) == (own.then, own.is_manual):
            return entry
        return entry._replace(then=own.then, manual=own.is_manual)

    def job(self, name: str) -> Job | None:
        return self.supervisor.runtime.jobs.get(name) if self.supervisor else super().job(name)

    async def audit(self, arrived: Iterable[str | bytes] | None) -> Audit:
        """Not through `do`, which would register this engine's jobs."""
        tally = None if arrived is None else await self.threads.run(tally_arrivals, arrived)
        return await retry_while_unavailable(partial(audit, self, self.settings.jobs, tally), self._patience)

    async def operated(self, action: Action) -> None:
        if self.supervisor and self.running:
            self.supervisor.runtime.topics.item_changed.publish()
        await super().operated(action)

    def files_in(self, home: str) -> ItemFiles:
        """A stored job's credentials are known only where it was built."""
        if self.loader is not None:
            with suppress(FolderUnavailableError):
                return self.loader.files_in(home)
        return super().files_in(home)

    def own_reports(self) -> Mapping[str, Report]:
        runtime = self.supervisor.runtime if self.supervisor and self.running else None
        return {runtime.station: runtime.report()} if runtime else {}

    async def join(self, hooks: Hooks, tasks: TaskGroup) -> Supervisor:
        """Begin a run of the engine."""
        runtime = Runtime.of(self, self.settings, hooks, tasks)
        loader = JobLoader(runtime, refusal)
        supervisor = Supervisor(runtime, assemble(runtime, loader))
        await supervisor.join()
        self.supervisor, self.loader, self.running = supervisor, loader, True
        return supervisor

    def left(self) -> None:
        if self.supervisor and self.running:
            self.supervisor.runtime.activity.begin_leaving(grace=0)  # in case it has ended by itself
        self.running = False
