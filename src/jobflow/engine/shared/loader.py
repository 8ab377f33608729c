"""The jobs that an engine has: those from its code, and those defined in the store while it runs."""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from jobflow.client.check import overlaps
from jobflow.config import build_job
from jobflow.engine.shared.context import JobContext
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.files.homes import Home
from jobflow.files.view import view_of, views_of
from jobflow.model.fileset import SHARED_HOME
from jobflow.model.filestore import ItemFiles
from jobflow.model.job import Job
from jobflow.model.reports import Wait
from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError, FolderUnavailableError

FilesContext: TypeAlias = JobContext | Home


class JobLoader(Service):
    """Keeps `runtime.jobs` in step with the store's catalog, and has each job's context."""

    name = "loading of jobs"

    def __init__(self, runtime: Runtime, refusal: Callable[[Job], str | None]) -> None:
        """`refusal` says why a job's handler cannot be run here, if it cannot."""
        self._runtime = runtime
        self._refusal = refusal
        self._definitions: dict[str, dict[str, Any]] = {}
        self._contexts: dict[str, JobContext] = {}
        self._in_code = set(runtime.jobs)
        self._changed_during_start: list[str] = []

    async def join(self) -> None:
        catalog = self._runtime.catalog
        self._load([*catalog.entries, *catalog.removed])
        catalog.follow(self._changed_during_start.extend)
        await catalog.declare_orders()  # or items that arrive right after the start would line up by age

    async def step(self) -> None:
        """Only now have all the services started, and can hear of a change."""
        self._runtime.catalog.follow(self._catalog_changed)
        if self._changed_during_start:
            self._catalog_changed(dict.fromkeys(self._changed_during_start))
        await super().step()

    def _catalog_changed(self, names: Collection[str]) -> None:
        self._runtime.topics.jobs_changed.publish(names, self._load(names))
        self._runtime.activity.changed()

    async def sign_off(self) -> None:
        self._runtime.catalog.follow(None)

    def context(self, job: str) -> JobContext:
        """Made on first use: most of ten thousand scheduled jobs never need one."""
        if job not in self._contexts:
            self._contexts[job] = JobContext(self._runtime, self._runtime.jobs[job])
        return self._contexts[job]

    def files_in(self, home: str) -> ItemFiles:
        if (context := self.files_context(home)) is not None and context.files is not None:
            return context.files
        if home == SHARED_HOME:
            raise FolderUnavailableError(
                "It has files that belong to no job's folder. Give this engine files=."
            )
        raise FolderUnavailableError(
            f"It has files in the folder of {home!r}, a job that this engine lacks. List that job too; run= "
            "and poll= keep the engine from working on it."
        )

    def files_context(self, job: str) -> FilesContext | None:
        """The context of the shared home, or of a job that takes files, even one that has been removed."""
        if job == SHARED_HOME:
            return self._runtime.session.homes.shared
        known = self._runtime.jobs.get(job)
        context = self.context(job) if known and known.poller else self._contexts.get(job)
        return context if context and context.files else None

    def files_contexts(self) -> list[FilesContext]:
        contexts = (*self._contexts.values(), self._runtime.session.homes.shared)
        return [context for context in contexts if context and context.files]

    def _load(self, names: Collection[str]) -> set[str]:
        """Follow the catalog. Returns the stored jobs that were added, changed or removed."""
        runtime, changed = self._runtime, set()
        for name in names:
            entry = runtime.catalog.entries.get(name) or runtime.catalog.removed.get(name)
            definition = entry.definition if entry else None
            removed = name not in runtime.catalog.entries
            if name in self._in_code or (definition == self._definitions.get(name) and not removed):
                continue
            changed.add(name)
            runtime.jobs.pop(name, None)
            runtime.health.forget(name)
            runtime.eligibility.forget(name)
            self._contexts.pop(name, None)
            self._definitions.pop(name, None)
            if definition is not None and not removed:
                self._definitions[name] = definition
                self._add(name, definition)
            elif entry and entry.poller and definition is not None:
                self._retire(name, definition)
        return changed

    def _add(self, name: str, definition: dict[str, Any]) -> None:
        runtime = self._runtime
        try:
            job = self._build(name, definition)
        except Exception as error:
            if any(names is None or name in names for names in (runtime.settings.run, runtime.settings.poll)):
                runtime.health.report_problem(
                    name, "definition", f"This engine cannot run {name!r}. {describe_error(error)}"
                )
            return
        runtime.jobs[name] = job
        if lack := runtime.settings.missing_role(job):
            runtime.health.report_problem(name, "definition", lack)
            runtime.eligibility.pause(name, Wait("no_role", lack, blocker=job.role))

    def _build(self, name: str, definition: dict[str, Any]) -> Job:
        job = build_job(name, definition, self._runtime.session.registry)
        if why := self._refusal(job):
            raise ConfigError(why)
        if view := view_of(job):
            for fault in overlaps(views_of(self._runtime.jobs.values()) | {name: view}):
                raise ConfigError(fault.message)
        return job

    def _retire(self, name: str, definition: dict[str, Any]) -> None:
        """A removed job's last files must still be filed."""
        try:
            job = build_job(name, definition, self._runtime.session.registry, stand_in=True)
        except ConfigError:
            return
        self._contexts[name] = JobContext(self._runtime, job)
