"""Jobs that share slots."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs

from jobflow.model.job import Job
from jobflow.values import checks
from jobflow.values.checks import job_name
from jobflow.values.errors import ConfigError, did_you_mean


def _members(jobs: Iterable[Job | str]) -> tuple[Job | str, ...]:
    members = tuple(jobs) if isinstance(jobs, Iterable) and not isinstance(jobs, str) else ()
    if not members or not all(isinstance(member, Job | str) for member in members):
        raise ConfigError(f"jobs={jobs!r} is not a list of jobs. Use Lane([urgent, bulk]).")
    return members


def _share(share: Mapping[Any, float]) -> Mapping[str, float]:
    checks.instance(share, "share", Mapping, "{'bulk': 0.2}")
    for job, part in share.items():
        if not isinstance(part, int | float) or not 0 < part <= 1:
            raise ConfigError(f"share gives {job_name(job)!r} {part!r}. Use a fraction, such as 0.2 for 20%.")
    if sum(share.values()) > 1 + 1e-9:
        raise ConfigError(f"share adds up to {sum(share.values()):g}. Keep the total at 1 or below.")
    return {job_name(job): part for job, part in share.items()}


@attrs.frozen(eq=False)
class Lane:
    """Jobs that share a fixed number of each engine's slots, and the order in which they get them.

        Engine([Lane([urgent, bulk], share={bulk: 0.2})], store="jobflow.db")

    Settings:
        jobs: The jobs, or their names, with the most important first.
        slots: The most items of these jobs that one engine runs at once. Default: 1.
        order: With "priority" (the default), each item comes from the first job that has work. With "restart"
            and "rotate", a job keeps the lane until its turn ends; then "restart" goes back to the first job,
            and "rotate" on to the next.
        share: By job, the least fraction of the lane's items that it gets while it has work. Default: none.
    """

    jobs: tuple[Job | str, ...] = attrs.field(converter=_members)
    slots: int = attrs.field(default=1, kw_only=True)
    order: Literal["priority", "restart", "rotate"] = attrs.field(default="priority", kw_only=True)
    share: Mapping[str, float] = attrs.field(factory=dict, kw_only=True, converter=_share)

    def __attrs_post_init__(self) -> None:
        checks.count(self.slots, "slots")
        checks.choice(self.order, "order", ("priority", "restart", "rotate"))
        names = self.names
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ConfigError(f"The lane lists {twice!r} twice. List each job once.")
        for name in self.share:
            if name not in names:
                raise ConfigError(
                    f"share names {name!r}, which is not in the lane.{did_you_mean(name, names)}"
                )

    @property
    def names(self) -> list[str]:
        return [job_name(member) for member in self.jobs]


def flatten(jobs_and_lanes: Iterable[Job | Lane]) -> tuple[list[Job], list[Lane]]:
    """Each job once, in the order given, and the lanes."""
    if isinstance(jobs_and_lanes, Job | Lane):
        jobs_and_lanes = [jobs_and_lanes]
    checks.instance(jobs_and_lanes, "jobs", Iterable, "[invoices, Lane([urgent, bulk])]")
    jobs: dict[Job, None] = {}
    lanes = []
    for entry in jobs_and_lanes:
        if isinstance(entry, Lane):
            lanes.append(entry)
            jobs.update((member, None) for member in entry.jobs if isinstance(member, Job))
        else:
            jobs[checks.instance(entry, "jobs", Job, "Job('invoices', handler)")] = None
    return list(jobs), lanes
