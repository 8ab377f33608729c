"""The jobs that an engine has: those from its code, and those defined in the store while it runs."""

from collections.abc import Collection
from typing import Any

from jobflow.client.check import overlaps
from jobflow.config import build_job
from jobflow.engine.execute.invoker import refusal
from jobflow.engine.shared.context import JobContext
from jobflow.engine.shared.runtime import Station
from jobflow.files.view import view_of, views_of
from jobflow.model.job import Job
from jobflow.model.reports import Profile, Wait
from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError


class JobLoader:
    def __init__(self, station: Station) -> None:
        self._station = station
        self._definitions: dict[str, dict[str, Any]] = {}
        self._contexts: dict[str, JobContext] = {}
        self._in_code = {job.name for job in station.settings.jobs}
        station.jobs.update((job.name, job) for job in station.settings.jobs)

    def context(self, job: str) -> JobContext:
        """Made on first use: most of ten thousand scheduled jobs never need one."""
        if job not in self._contexts:
            self._contexts[job] = JobContext(self._station, self._station.jobs[job])
        return self._contexts[job]

    def files_context(self, job: str) -> JobContext | None:
        """The context of a job that takes files, even one that has been removed."""
        known = self._station.jobs.get(job)
        context = self.context(job) if known and known.poller else self._contexts.get(job)
        return context if context and context.files else None

    def files_contexts(self) -> list[JobContext]:
        return [context for context in self._contexts.values() if context.files]

    def update(self, names: Collection[str]) -> set[str]:
        """Follow the catalog. Returns the stored jobs that were added, changed or removed."""
        station, changed = self._station, set()
        for name in names:
            entry = station.catalog.entries.get(name) or station.catalog.removed.get(name)
            definition = entry.definition if entry else None
            removed = name not in station.catalog.entries
            if name in self._in_code or (definition == self._definitions.get(name) and not removed):
                continue
            changed.add(name)
            station.jobs.pop(name, None)
            station.forget(name)
            self._contexts.pop(name, None)
            self._definitions.pop(name, None)
            if definition is not None and not removed:
                self._definitions[name] = definition
                self._add(name, definition)
            elif entry and entry.poller and definition is not None:
                self._retire(name, definition)
        return changed

    def _add(self, name: str, definition: dict[str, Any]) -> None:
        station = self._station
        try:
            job = self._build(name, definition)
        except Exception as error:
            if any(names is None or name in names for names in (station.settings.run, station.settings.poll)):
                station.report_problem(
                    name, "definition", f"This engine cannot run {name!r}. {describe_error(error)}"
                )
            return
        station.jobs[name] = job
        if lack := station.settings.missing_role(job):
            station.report_problem(name, "definition", lack)
            station.paused[name] = Wait("no_role", lack, blocker=job.role)

    def _build(self, name: str, definition: dict[str, Any]) -> Job:
        job = build_job(name, definition, self._station.session.registry)
        if why := refusal(job):
            raise ConfigError(why)
        if view := view_of(job):
            for fault in overlaps(views_of(self._station.jobs.values()) | {name: view}):
                raise ConfigError(fault.message)
        return job

    def _retire(self, name: str, definition: dict[str, Any]) -> None:
        """A removed job's last files must still be filed."""
        try:
            job = build_job(name, definition, self._station.session.registry, stand_in=True)
        except ConfigError:
            return
        self._contexts[name] = JobContext(self._station, job)

    def profile(self, pid: int, kinds: list[str]) -> Profile:
        station = self._station
        jobs = station.jobs.values()
        return Profile(
            host=station.settings.host,
            pid=pid,
            slots=station.settings.slots,
            run=[job.name for job in jobs if station.runs(job.name)],
            poll=[job.name for job in jobs if (job.poller or job.schedule) and station.polls(job.name)],
            kinds=kinds,
        )
