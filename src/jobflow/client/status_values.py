"""The values that `status()` returns, and how they print."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal

import attrs

from jobflow.display.blocks import Block, Cell, Marked, Table, counted, marked
from jobflow.display.plain import as_json
from jobflow.display.printable import Printable
from jobflow.model.item import Item, State
from jobflow.model.notes import JobState
from jobflow.model.reports import PollReport
from jobflow.values.times import format_instant, from_timestamp

_NAMES_LISTED = 5


@attrs.frozen
class Problem:
    """Something that keeps work from being done, or that needs a person."""

    message: str
    job: str | None
    station: str | None
    since: datetime | None


@attrs.frozen
class Lock:
    """An engine's hold on a job's poller, or on a running item, or a person's claim on a held one."""

    what: Literal["poller", "item", "claim"]
    item_id: str | None
    holder: str
    until: datetime  # unless its holder renews its lease


@attrs.frozen(kw_only=True)
class JobStatus:
    """One job's part of a `Status`: its state, its items, and what it is waiting for."""

    name: str
    state: JobState | None  # None for a job that has items but that no engine has registered
    source: Literal["code", "stored", "system"] | None
    doing: str  # what it is doing or waiting for
    schedule: str | None = None
    next_slot: datetime | None = None
    counts: Mapping[str, int] = attrs.Factory(lambda: dict.fromkeys((state.value for state in State), 0))
    backlog: int = 0  # waiting and due
    oldest_wait: timedelta | None = None
    per_minute: float = 0  # items that left this step lately
    locks: Sequence[Lock] = ()
    intake: PollReport = attrs.Factory(PollReport)
    oldest_held: Item | None = None
    recent_failures: Sequence[Item] = ()  # the newest few items that are failed


@attrs.frozen(kw_only=True)
class StationStatus:
    """One engine (a "station") as the store knows it: whether it is alive, and what it runs and polls."""

    name: str
    host: str
    pid: int
    alive: bool
    last_contact: datetime
    run: Sequence[str]
    poll: Sequence[str]
    running: int
    slots: int
    seated: bool


@attrs.frozen(kw_only=True)
class Status(Printable):
    """The state of everything `at` one moment: `jobs` by name, `stations` (the engines) and `problems`.

    It prints as tables, in a terminal or a notebook.

    Each of the jobs has:
        state: Its `JobState`.
        source: Where it is defined: "code", "stored" or "system".
        doing: What it is doing or waiting for, in the words of `explain`.
        schedule, next_slot: Its schedule in words, and the next time that it runs or polls.
        counts: The number of its items in each state.
        backlog, oldest_wait: How many items are waiting and due, and how long the oldest has been due.
        per_minute: The rate at which items left this step in the last five minutes, on live engines.
        oldest_held: The held item that was created first.
        recent_failures: The five newest items that are failed.
        locks: Which engine polls it, which engines run its items, and who has claimed any, each until when.
        intake: How many files were seen and not taken. They are `unready`, `queued` behind others, a match
            only in an `other_case`, `blocked` (unreadable, or not plain files), or `stranded` by another
            store.
    """

    at: datetime
    jobs: Mapping[str, JobStatus]
    stations: Sequence[StationStatus]
    problems: Sequence[Problem]

    @property
    def healthy(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def to_records(self) -> list[dict[str, Any]]:
        """A plain dict for each job but the system's own, as `pandas.DataFrame` takes them."""
        return [job_record(job) for job in self.jobs.values() if job.source != "system"]

    def to_json(self) -> str:
        """All of it as JSON."""
        return as_json(self)

    def _plain(self) -> dict[str, Any]:
        return {"healthy": self.healthy, **attrs.asdict(self, recurse=False)}

    def _blocks(self) -> Iterator[Block]:
        return status_blocks(self)


def status_blocks(status: Status) -> Iterator[Block]:
    verdict = counted(len(status.problems), "problem") if status.problems else "healthy"
    yield Marked(f"Status at {format_instant(status.at)}: {verdict}", "good" if status.healthy else "bad")
    yield problems_table(status.problems)

    # A long list is cut, so the jobs that may need a person come first.
    troubled = {problem.job for problem in status.problems}
    jobs = sorted(
        (job for job in status.jobs.values() if job.source != "system"),
        key=lambda job: (job.name not in troubled, not _is_eventful(job)),
    )
    yield Table(
        jobs,
        {
            "job": lambda job: job.name,
            "state": lambda job: marked(job.state or "unknown"),
            "next slot": lambda job: job.next_slot,
            "doing": lambda job: job.doing,
        },
        "Jobs",
    )
    yield _items(jobs)
    yield Table(
        [item for job in jobs for item in (job.oldest_held, *job.recent_failures) if item],
        {
            "job": lambda item: item.job,
            "item": lambda item: item.id,
            "state": lambda item: marked(item.state),
            "since": lambda item: item.history[-1].at if item.history else item.created_at,
            "why": lambda item: item.reason or item.error,
        },
        "Oldest held, and recent failures",
    )
    yield from _files(jobs)
    yield _locks(jobs)
    yield _stations(status)
    if system := [job.name for job in status.jobs.values() if job.source == "system"]:
        yield f"System jobs: {', '.join(system)}"


def _is_eventful(job: JobStatus) -> bool:
    unfinished = any(job.counts[state] for state in ("waiting", "running", "held", "failed"))
    return unfinished or any(job.intake) or job.state in ("hold", "failed")


def problems_table(problems: Sequence[Problem]) -> Table:
    return Table(
        problems,
        {
            "job": lambda problem: problem.job,
            "station": lambda problem: problem.station,
            "since": lambda problem: problem.since,
            "problem": lambda problem: Marked(problem.message, "bad"),
        },
        "Problems",
    )


def _items(jobs: Sequence[JobStatus]) -> Table:
    return Table(
        [job for job in jobs if any(job.counts.values()) or job.per_minute],
        {
            "job": lambda job: job.name,
            "backlog": lambda job: job.backlog,
            "oldest wait": lambda job: job.oldest_wait,
            "per minute": lambda job: float(job.per_minute),
            **{state.value: lambda job, state=state: job.counts[state] for state in State},
        },
        "Items",
    )


def _files(jobs: Sequence[JobStatus]) -> Iterator[Table]:
    leaving = [job for job in jobs if any(job.intake)]
    yield Table(
        leaving,
        {
            "job": lambda job: job.name,
            "unready": lambda job: job.intake.unready or None,
            "queued": lambda job: job.intake.queued or None,
            "other letter case": lambda job: job.intake.other_case or None,
            "blocked": lambda job: job.intake.blocked or None,
            "stranded": lambda job: job.intake.stranded or None,
        },
        "Files left in folders",
    )
    left = [(job.name, name, wait) for job in leaving for name, wait in job.intake.left.items()]
    intakes = [job.intake for job in leaving]
    known = sum(each.unready + each.queued + each.other_case + each.blocked for each in intakes)
    yield Table(
        sorted(left, key=lambda each: each[2].reason == "not_ready"),  # last, as they need no one's help
        {
            "job": lambda each: each[0],
            "file": lambda each: each[1],
            "until": lambda each: from_timestamp(each[2].until),
            "why it is left": lambda each: each[2].detail,
        },
        unlisted=max(0, known - len(left)),
    )


def _locks(jobs: Sequence[JobStatus]) -> Table:
    return Table(
        [(job.name, lock) for job in jobs for lock in job.locks],
        {
            "job": lambda each: each[0],
            "lock": lambda each: "poller" if each[1].item_id is None else f"{each[1].what} {each[1].item_id}",
            "holder": lambda each: each[1].holder,
            "until": lambda each: each[1].until,
        },
        "Locks",
    )


def _stations(status: Status) -> Block:
    def listed(names: Sequence[str]) -> str:
        rest = len(names) - _NAMES_LISTED
        return ", ".join(names[:_NAMES_LISTED]) + (f" and {rest:,} more" if rest > 0 else "") or "nothing"

    def state(station: StationStatus) -> Cell:
        if not station.alive:
            return Marked("dead", "bad")
        return Marked("alive", "good") if station.seated else Marked("no seat", "waiting")

    if not status.stations:
        return "No engine is running." if status.jobs else "No jobs or stations could be read."
    return Table(
        sorted(status.stations, key=lambda station: station.alive),
        {
            "station": lambda station: station.name,
            "state": state,
            "last contact": lambda station: station.last_contact,
            "running": lambda station: station.running,
            "slots": lambda station: station.slots,
            "polls": lambda station: listed(station.poll),
            "runs": lambda station: listed(station.run),
        },
        "Stations",
    )


def job_record(job: JobStatus) -> dict[str, Any]:
    files = job.intake._asdict()
    del files["left"]
    return {
        "job": job.name,
        "state": job.state and job.state.value,
        "source": job.source,
        "doing": job.doing,
        "schedule": job.schedule,
        "next_slot": job.next_slot,
        "backlog": job.backlog,
        "oldest_wait": job.oldest_wait,
        "per_minute": job.per_minute,
        **job.counts,
        "locks": len(job.locks),
        **{f"files_{name}": count for name, count in files.items()},
    }
