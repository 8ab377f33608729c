"""What a simulation found, and how it prints."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import attrs

from jobflow.display.blocks import Block, Marked, Picture, Table, counted, rough_duration
from jobflow.display.printable import Printable
from jobflow.display.timeline import Span, Timeline
from jobflow.testing.simulation.chart import BacklogChart, Series
from jobflow.values.calendar import Zone
from jobflow.values.times import format_duration, format_instant


@attrs.frozen(kw_only=True)
class Waits:
    """From an item's arrival in a step to its first attempt there, or to the end if it never started."""

    mean: timedelta
    median: timedelta
    p95: timedelta
    worst: timedelta


@attrs.frozen
class Starvation:
    """A long stretch in which a job had due items and none was running."""

    since: datetime
    length: timedelta
    reason: str | None  # what `explain` said during it


@attrs.frozen(kw_only=True)
class JobOutcome:
    """How one job fared in a simulation: its throughput, waits, backlog and starvation."""

    name: str
    arrived: int
    done: int  # items that passed this step
    failed: int  # for good
    retries: int
    left: int  # waiting, running or held at the end
    per_hour: float
    waits: Waits | None  # None for a manual step, or if nothing arrived
    backlog: Sequence[int] = attrs.field(repr=False)  # at even steps from the start to the end
    peak_backlog: int
    longest_unserved: timedelta
    starvation: Sequence[Starvation]

    @property
    def starved(self) -> bool:
        return bool(self.starvation)


@attrs.frozen
class StationOutcome:
    """How busy one simulated engine was."""

    name: str
    slots: int  # those that its lanes and its jobs' concurrency let it use
    attempts: int
    busy: float  # the slots in use, on average


@attrs.frozen(kw_only=True)
class Simulation(Printable):
    """What `simulate` returns: the figures for `jobs` and `stations` by name. It prints as tables.

    `problems` are those that `status` showed at the end.

    Each of the jobs has:
        arrived, done, failed: How many items reached this step, passed it, and failed in it for good.
        left: How many were still waiting, running or held at the end.
        retries: How many attempts were repeats.
        per_hour: How many items were done in an hour, on average.
        waits: The `mean`, `median`, `p95` and `worst` time from arrival in the step to the first attempt. An
            item that never started counts with its wait so far.
        backlog: How many items were due and not started, at 481 evenly spaced times from start to end.
        peak_backlog: The most items that were due and not started.
        longest_unserved: The longest stretch in which it had due items and none was running.
        starvation: Each such stretch of `starved_after` or more, with `since`, `length` and the `reason` that
            `explain` gave. Hours in which a condition stops the job count too.
        starved: Whether there was any such stretch.

    Each of the stations has:
        attempts: How many attempts it ran.
        slots: How many of its slots it could use.
        busy: How many slots were in use, on average.
    """

    start: datetime
    duration: timedelta
    seed: int
    jobs: Mapping[str, JobOutcome]
    stations: Mapping[str, StationOutcome]
    problems: Sequence[str]  # as `status` showed them at the end
    _spans: Sequence[Span] = attrs.field(repr=False)

    def chart(self, *, tz: Zone | None = None) -> BacklogChart:
        """A picture of each job's backlog over time, and of when it starved."""
        series = [
            Series(job.name, job.backlog, [(each.since, each.since + each.length) for each in job.starvation])
            for job in self.jobs.values()
            if job.waits is not None
        ]
        return BacklogChart(series, self.start, self.duration, tz)

    def timeline(
        self,
        first: datetime | str | None = None,
        last: datetime | str | None = None,
        *,
        tz: Zone | None = None,
    ) -> Timeline:
        """A picture of which job held which slot and when."""
        return Timeline(self._spans, first, last, tz)

    def to_records(self) -> list[dict[str, Any]]:
        """A plain dict for each job, as `pandas.DataFrame` takes them."""
        return [
            {
                "job": job.name,
                **{name: getattr(job, name) for name in ("arrived", "done", "failed", "retries", "left")},
                "per_hour": job.per_hour,
                **{f"{name}_wait": getattr(job.waits, name, None) for name in attrs.fields_dict(Waits)},
                "peak_backlog": job.peak_backlog,
                "longest_unserved": job.longest_unserved,
                "starved": job.starved,
            }
            for job in self.jobs.values()
        ]

    def _blocks(self) -> Iterator[Block]:
        jobs = list(self.jobs.values())
        starved = [job for job in jobs if job.starved]
        span = f"{format_duration(self.duration)} from {format_instant(self.start)}"
        verdict = counted(len(starved), "job") if starved else "no job"
        yield Marked(
            f"Simulated {span} with seed {self.seed}: {verdict} starved",
            "bad" if starved or self.problems else "good",
        )
        yield Table(self.problems, {"problem": lambda message: Marked(message, "bad")}, "Problems")
        yield Table(
            jobs,
            {
                "job": lambda job: job.name,
                "arrived": lambda job: job.arrived,
                "done": lambda job: job.done,
                "failed": lambda job: job.failed or None,
                "retries": lambda job: job.retries or None,
                "left": lambda job: job.left,
                "per hour": lambda job: job.per_hour,
                "median wait": lambda job: job.waits and job.waits.median,
                "p95 wait": lambda job: job.waits and job.waits.p95,
                "worst wait": lambda job: job.waits and job.waits.worst,
                "peak backlog": lambda job: job.peak_backlog,
            },
        )
        yield Table(
            [(job, max(job.starvation, key=lambda each: each.length)) for job in starved],
            {
                "job": lambda each: Marked(each[0].name, "bad"),
                "times": lambda each: len(each[0].starvation),
                "longest": lambda each: rough_duration(each[1].length),
                "from": lambda each: each[1].since,
                "why": lambda each: each[1].reason,
            },
            "Starvation",
        )
        chart = self.chart()
        yield Picture(chart.inline_svg, instead=chart.table())
        yield Table(
            list(self.stations.values()),
            {
                "station": lambda station: station.name,
                "attempts": lambda station: station.attempts,
                "slots": lambda station: station.slots,
                "in use": lambda station: station.busy,
                "% busy": lambda station: (
                    round(100 * station.busy / station.slots) if station.slots else None
                ),
            },
        )
