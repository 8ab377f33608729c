"""Working out a `Status` from what the store holds."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from jobflow.client.catalog import SYSTEM_JOBS
from jobflow.client.obstacles import job_wait, line_of
from jobflow.client.overview import MAX_NAMED, Overview, read_overview
from jobflow.client.session import Session
from jobflow.client.status_values import JobStatus, Lock, Problem, StationStatus, Status
from jobflow.model.item import State, claimant
from jobflow.model.notes import FINAL_STATES, JobState
from jobflow.model.reports import ReportedProblem
from jobflow.protocols.store import Where
from jobflow.values.errors import StoreUnavailableError
from jobflow.values.times import from_timestamp


async def gather_status(session: Session) -> Status:
    try:
        await session.prepare()
        overview = await read_overview(session)
        samples = {job: await _samples(session, overview, job) for job in overview.tallies}
    except StoreUnavailableError as error:
        reported = [problem for report in session.own_reports().values() for problem in report.problems]
        problems = [_problem(each, None) for each in reported] or [Problem(str(error), None, None, None)]
        return Status(at=session.clock.now(), jobs={}, stations=(), problems=problems)
    return await session.threads.run_if_large(len(overview.entries), _status, overview, samples)


async def _samples(session: Session, overview: Overview, job: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if overview.count(job, "held"):
        held = await session.store.find(Where(job, states=["held"]), 1)
        found["oldest_held"] = next(map(session.item, held), None)
        found["claims"] = [
            Lock("claim", record.id, clerk, from_timestamp(record.deadline or 0))
            for record in await session.store.find(Where(job, states=["held"], waits_for="clerk"))
            if (clerk := claimant(record, overview.now))
        ]
    if overview.count(job, "failed"):
        failed = await session.store.find(Where(job, states=["failed"], newest_first=True), MAX_NAMED)
        found["recent_failures"] = list(map(session.item, failed))
    return found


def _status(overview: Overview, samples: Mapping[str, dict[str, Any]]) -> Status:
    jobs = {
        name: _job(overview, name, samples.get(name, {})) for name in {**overview.entries, **overview.tallies}
    }
    for name, purpose in SYSTEM_JOBS.items():
        jobs[name] = JobStatus(name=name, state=JobState.ACTIVE, source="system", doing=purpose)
    return Status(
        at=from_timestamp(overview.now),
        jobs=jobs,
        stations=list(_stations(overview)),
        problems=list(problems_in(overview)),
    )


def _job(overview: Overview, name: str, samples: dict[str, Any]) -> JobStatus:
    entry = overview.entries.get(name)
    locks = [
        Lock("item", record.id, record.station or "", from_timestamp(overview.lease_end(record.station)))
        for record in overview.running.get(name, ())
    ]
    if holder := overview.pollers.get(name):
        locks.insert(0, Lock("poller", None, holder, from_timestamp(overview.lease_end(holder))))
    oldest = overview.oldest_due(name) if overview.due(name) else None
    scheduled = entry and entry.state == "active" and entry.schedule
    return JobStatus(
        name=name,
        state=JobState(entry.state) if entry else None,
        source=None if entry is None or entry.source == "removed" else entry.source,
        doing=job_wait(overview, name).detail,
        schedule=entry.schedule if entry else None,
        next_slot=from_timestamp(overview.position(name).next_slot) if scheduled else None,
        counts={state.value: overview.count(name, state) for state in State},
        backlog=overview.due(name) + overview.behind(name),
        oldest_wait=None if oldest is None else timedelta(seconds=max(0, overview.now - oldest)),
        per_minute=sum(report.recent.get(name, 0) for report in overview.reports.values()),
        intake=overview.intake(name),
        locks=[*locks, *samples.get("claims", ())],
        oldest_held=samples.get("oldest_held"),
        recent_failures=samples.get("recent_failures", ()),
    )


def _stations(overview: Overview) -> Iterator[StationStatus]:
    for name, profile in sorted(overview.profiles.items()):
        lease, report = overview.leases[name], overview.reports.get(name)
        yield StationStatus(
            name=name,
            host=profile.host,
            pid=profile.pid,
            alive=lease.remaining > 0,
            last_contact=from_timestamp(overview.now - lease.silent_for),
            run=list(profile.run),
            poll=list(profile.poll),
            running=overview.load[name],
            slots=profile.slots,
            seated=report is not None and report.seated,
        )


def _problem(problem: ReportedProblem, station: str | None) -> Problem:
    return Problem(problem.message, problem.job, station, from_timestamp(problem.since))


def _why_stuck(overview: Overview, job: str) -> str | None:
    """Why a job's unfinished items will not get anywhere as things are, if they will not."""
    entry, count = overview.entries.get(job), overview.count(job, "waiting") + overview.count(job, "held")
    if not count or (entry is not None and entry.state in ("new", "hold")):
        return None
    if entry is not None and entry.state in FINAL_STATES:
        return f"{job!r} is {entry.state}, and still has {count} unfinished item(s). Cancel them."
    if overview.due(job) and job not in overview.runners:
        return f"{job!r} has work, and no engine runs it."
    if job not in overview.served:
        return f"{job!r} has {count} held or delayed item(s), and no engine has that job."
    return None


def problems_in(overview: Overview) -> Iterator[Problem]:
    for station, report in overview.reports.items():
        yield from (_problem(problem, station) for problem in report.problems)
    for job in overview.tallies:
        if message := _why_stuck(overview, job):
            yield Problem(message, job, None, None)
    for name, alert in overview.alerts.items():
        # That of a job which the running engines no longer have would never be resolved.
        if (job := name.partition(" ")[2]) in (overview.served or overview.entries):
            yield Problem(alert.message, job, None, from_timestamp(alert.since))
    for record in overview.holding_up:
        why = {
            "held": "is held. Release or cancel it",
            "failed": "is failed. Retry or cancel it",
            "waiting": "has a held part. Release or cancel that",
        }
        message = (
            f"The items of {record.job!r} with {line_of(overview, record)} wait for item {record.id}, "
            f"which {why[record.state]}."
        )
        yield Problem(message, record.job, None, None)
    for job in overview.deserted:
        message = (
            f"Items need their files in the folders of {job!r}, and no engine has that job. "
            "Start one that has it, even with poll=[], until they are filed."
        )
        yield Problem(message, job, None, None)
    for job, entry in overview.entries.items():
        target = overview.entries.get(entry.then or "")
        if entry.state == "active" and target is not None and target.state == "failed":
            message = f"{job!r} sends its items to {entry.then!r}, which is failed. Change its then=."
            yield Problem(message, job, None, None)
        if entry.damage:
            message = (
                f"{job!r} is on hold, because its entry in the store could not be read ({entry.damage}). "
                f"For a job in code, call set_state({job!r}, 'active'). For a stored job, define it again "
                "with state='active'."
            )
            yield Problem(message, job, None, None)
    for job, holder in overview.pollers.items():
        if stranded := overview.intake(job).stranded:
            message = (
                f"{stranded} stranded file(s) in the queue folder of {job!r} belong to another store. "
                f"If that store is no longer used, call adopt({job!r})."
            )
            yield Problem(message, job, holder, None)
