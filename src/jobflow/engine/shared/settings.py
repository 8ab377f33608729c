"""An engine's settings, checked."""

import socket
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import attrs

from jobflow.client.check import check
from jobflow.model.job import ContextFactory, Job, refusal_of_items
from jobflow.model.lane import Lane
from jobflow.model.notes import JobEntry
from jobflow.runtime.threads import ThreadContext
from jobflow.values import checks
from jobflow.values.checks import job_name
from jobflow.values.errors import ConfigError, did_you_mean

Selection: TypeAlias = Iterable[Job | Lane | str] | Job | str | None


def selection(value: Selection, name: str) -> frozenset[str] | None:
    if value is None:
        return None
    entries = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return frozenset(
        job_name(job, name) for each in entries for job in (each.jobs if isinstance(each, Lane) else [each])
    )


def host_name(host: str | None) -> str:
    return socket.gethostname() if host is None else checks.label(host, "host")


@attrs.frozen(kw_only=True)
class Settings:
    """Durations are in seconds."""

    jobs: Sequence[Job]
    lanes: Sequence[Lane]
    run: frozenset[str] | None
    poll: frozenset[str] | None
    slots: int
    lease: float
    grace: float
    on_error: str | None
    on_alert: str | None
    keep_records: float | None
    poll_interval: float
    max_per_poll: int
    sync_interval: float
    roles: Mapping[str, ContextFactory]
    thread_context: ThreadContext | None
    seats: int | None
    host: str
    seed: int | None

    def __attrs_post_init__(self) -> None:
        checks.count(self.slots, "slots")
        checks.count(self.max_per_poll, "max_per_poll")
        checks.optional_count(self.seats, "seats")
        for role, factory in checks.instance(self.roles, "roles", Mapping, "{'clerk': log_in}").items():
            checks.function(factory, f"roles[{role!r}]")

    def missing_role(self, job: Job) -> str | None:
        if job.role is None or job.role in self.roles or (self.run is not None and job.name not in self.run):
            return None
        return (
            f"{job.name!r} needs the role {job.role!r}, which this engine lacks. "
            f"Add it to Engine(roles=...).{did_you_mean(job.role, self.roles)}"
        )

    def review(self, stored: Mapping[str, JobEntry]) -> list[str]:
        """Raise for certain faults, given the jobs that the store knows. Returns the doubts."""
        jobs = {job.name: job for job in self.jobs}
        known = {*jobs, *stored, *(name for job in self.jobs for name in job.formerly)}
        faults = check([*self.jobs, *self.lanes], elsewhere=known)
        errors = [fault.message for fault in faults if fault.certain]
        errors += filter(None, map(self.missing_role, self.jobs))
        takers = {"on_error": self.on_error, "on_alert": self.on_alert}
        for setting, names in (
            ("run", self.run),
            ("poll", self.poll),
            *((s, {n}) for s, n in takers.items()),
        ):
            for name in sorted(name for name in names or () if name and name not in known):
                errors.append(f"{setting} names the unknown job {name!r}.{did_you_mean(name, known)}")
        errors += [
            f"{s}: {refusal_of_items(n)}" for s, n in takers.items() if n in jobs and jobs[n].slots_only
        ]
        if errors:
            raise ConfigError("\n".join(errors))
        return [fault.message for fault in faults] + [
            f"{job.name!r} sends items to {name!r}, which only other code, or earlier code, has."
            for job in self.jobs
            for name in (job.then, job.on_error)
            if name and name not in jobs and name in stored and stored[name].source == "code"
        ]
