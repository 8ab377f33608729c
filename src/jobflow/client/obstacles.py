"""What a job or an item waits for, from an `Overview` alone."""

from jobflow.client.catalog import SYSTEM_JOBS, running_then
from jobflow.client.overview import Overview
from jobflow.model import outages
from jobflow.model.eligibility import allowance, inactive
from jobflow.model.fileset import SPOOLED, TAKEN, home_of
from jobflow.model.item import NOT_DUE, Item, claimant
from jobflow.model.repairs import is_cut_short
from jobflow.model.reports import Report, Wait
from jobflow.protocols.store import Record
from jobflow.values.times import format_instant


def line_of(overview: Overview, record: Record) -> str:
    """The tag and value by which it is ordered."""
    entry = overview.entries.get(record.job)
    tag = (entry and entry.ordered_by) or ""
    return f"{tag}={Item(record).tags.get(tag)!r}"


def job_wait(overview: Overview, job: str) -> Wait:
    """What a job is doing or waiting for, as the rest of a sentence about it."""
    if job in SYSTEM_JOBS:
        return Wait("system", SYSTEM_JOBS[job])
    entry, running = overview.entries.get(job), len(overview.running.get(job, ()))
    if entry is not None and entry.state != "active":
        return Wait("job_state", f"is in the state {entry.state!r}, and only an active job works")
    if overview.due(job) and (obstacle := _obstacle(overview, job)):
        return obstacle._replace(detail=f"waits because {obstacle.detail}")
    if not running and (gate := overview.closed_gate(job)) and gate.reason != "rate":
        return gate._replace(detail=f"waits because {gate.detail}")
    if running or overview.due(job):
        return Wait("running", f"is running {running} item(s), with {overview.due(job)} more due")
    position = overview.position(job)
    if job in overview.lookers and job in overview.late:
        detail = f"is late for a slot, because item {position.last_item} of the last one has not ended"
        return Wait("last_slot", detail, blocker=position.last_item)
    if problem := problem_of(overview, job):
        return Wait("problem", f"has a problem: {problem}")
    if first := next((record for record in overview.holding_up if record.job == job), None):
        detail = (
            f"has {overview.behind(job):,} item(s) behind others, such as {first.id}, which is {first.state}"
        )
        return Wait("ordered", detail, blocker=first.id)
    if overview.oldest_due(job) == NOT_DUE:
        return Wait("parts", f"has {overview.count(job, 'waiting')} item(s) waiting for parts or other items")
    if overview.count(job, "waiting"):
        detail = f"has {overview.count(job, 'waiting')} item(s) delayed or between retries"
        return Wait("delayed", detail, overview.oldest_due(job))
    if overview.count(job, "held"):
        return Wait("held", f"has {overview.count(job, 'held')} item(s) held for a person")
    if entry is None or ((entry.schedule or entry.poller) and job not in overview.lookers):
        return Wait("no_engine", "is idle because no engine looks for its work")
    if unready := overview.intake(job).unready:
        return Wait("not_ready", f"waits for {unready} file(s) to become ready")
    if entry.schedule:
        return Wait("schedule", f"waits for its schedule ({entry.schedule})", position.next_slot)
    looking = f", and looks for {entry.poller}" if entry.poller else ""
    return Wait("idle", f"has nothing to do{looking}")


def problem_of(overview: Overview, job: str) -> str | None:
    return next(
        (t.message for report in overview.reports.values() for t in report.problems if t.job == job), None
    )


def _obstacle(overview: Overview, job: str) -> Wait | None:
    """What keeps a job's due items from starting, as a clause. None if an engine is free to start them."""
    entry = overview.entries.get(job)
    if job not in overview.runners:
        if entry is not None and entry.state != "active":
            return inactive(job, entry.state)
        return overview.closed_gate(job) or Wait("no_engine", f"no engine serves {job!r}")
    waits = [allowance(overview.situation(job, station)).why_not for station in overview.runners[job]]
    # An engine that is only full will run the items, whatever holds the others back.
    return max(filter(None, waits), key=lambda wait: wait.reason == "no_slot") if all(waits) else None


def _held_wait(overview: Overview, record: Record) -> Wait:
    entry, clerk = overview.entries.get(record.job), claimant(record, overview.now)
    then = running_then(record.job, entry, (overview.profiles.get(station) for station in overview.reports))
    if is_cut_short(record):
        release = "run its step again"
    elif record.failed_in:
        release = "end it as failed"
    else:
        release = f"send it to {then!r}" if then else "end it as done"
    retry = "leave it here" if entry and entry.manual else f"run {record.job!r} again"
    detail = f"is held until a person releases it: {record.reason}. "
    detail += f"A release would {release}, and a retry would {retry}"
    return (
        Wait("held", f"{detail}. {clerk!r} has claimed it", record.deadline, clerk)
        if clerk
        else Wait("held", detail)
    )


def item_wait(overview: Overview, record: Record) -> Wait:
    match record.state:
        case "running":
            lease = overview.leases.get(record.station or "")
            if lease is None or lease.remaining <= 0:
                return Wait("lease_lapsed", f"was running on {record.station}, whose lease has lapsed")
            progress = overview.reports.get(lease.station, Report()).progress.get(record.id)
            detail = f"is running attempt {record.attempt} on {record.station}"
            return Wait(
                "running", f"{detail}, and has done {progress}" if progress else detail, record.deadline
            )
        case "held":
            return _held_wait(overview, record)
        case "waiting" if record.file_state in TAKEN and home_of(record) in overview.deserted:
            return Wait(
                "no_engine", f"waits because no engine has {home_of(record)!r}, which keeps its files"
            )
        case "waiting" if record.due > overview.now:
            if record.due == NOT_DUE:
                return Wait("delayed", f"waits because {record.reason}")
            if record.waits_for == "not_ready":
                return Wait(
                    "not_ready", f"is not ready: {record.reason or 'it was just adopted'}", record.due
                )
            if record.waits_for in outages.WAITS:
                gate = overview.closed_gate(record.job)
                detail = f"waits for the breaker of {record.job!r}, since {record.reason}"
                return Wait("breaker", detail, gate.until if gate else record.due, record.job)
            if record.waits_for == "retry_delay":
                return Wait("retry_delay", f"waits for a retry because {record.reason}", record.due)
            return Wait(
                "delayed", f"is delayed{f' because {record.reason}' if record.reason else ''}", record.due
            )
        case "waiting":
            obstacle = _obstacle(overview, record.job)
            if obstacle is None:
                return Wait("queued", "is due, and starts as soon as the items ahead of it have")
            return obstacle._replace(detail=f"waits because {obstacle.detail}")
    filing = "; its files are still to be filed" if record.file_state in SPOOLED else ""
    why = record.error if record.state == "failed" else record.reason
    ended = format_instant(record.ended or record.due)
    return Wait(record.state, f"ended {record.state} at {ended}{filing}{f': {why}' if why else ''}")
