"""Why a job, an item or a file waits, and until when."""

import os
from collections.abc import Iterator
from datetime import datetime
from typing import Literal

import attrs

from jobflow.client.catalog import SYSTEM_JOBS, running_then
from jobflow.client.family import parts_of
from jobflow.client.monitored_store import pages
from jobflow.client.overview import Overview, read_overview
from jobflow.client.session import ErasedError, Session
from jobflow.display.blocks import Block, Facts
from jobflow.display.characters import visible
from jobflow.display.plain import as_json
from jobflow.display.printable import Printable
from jobflow.files.names import composed, leaf
from jobflow.files.patterns import TEMPORARY, Patterns
from jobflow.model import outages
from jobflow.model.eligibility import allowance, inactive
from jobflow.model.fileset import SPOOLED, TAKEN, home_of, search_name
from jobflow.model.item import NOT_DUE, UNFINISHED, Item, claimant
from jobflow.model.job import Job
from jobflow.model.journal import has_split
from jobflow.model.parts import is_open, listed
from jobflow.model.repairs import is_cut_short
from jobflow.model.reports import Report, Wait
from jobflow.protocols.store import Record, Where
from jobflow.values.data import encode_key, storable
from jobflow.values.errors import ConfigError, NotFoundError
from jobflow.values.times import format_instant, from_timestamp


@attrs.frozen(kw_only=True)
class Explanation(Printable):
    """What `explain` returns: one `sentence` for people, and the same facts as fields for code.

    `reason` is one of the codes below. `blocker` names what is in the way, and `until` says when the wait
    ends, if these are known. `job` and `item_id` say which job and item it concerns.

    It waits for other work:
        higher_job, no_slot: Another job goes first, or no slot is free. `blocker` is the job with the slot.
        ordered: `blocker` is the item ahead of it, under `ordered_by`.
        parts: `blocker` is one of its parts that has not ended.
        last_slot: `blocker` is the unfinished item of the schedule's last slot.

    It waits for a time, a condition or a person:
        retry_delay, delayed, schedule: It is not due before `until`.
        rate, paused, breaker: The job's rate, a `Pause` or its breaker holds it back until `until`.
        start_condition, stop_condition, condition_error: `blocker` is the part of the condition that decides.
        held, job_state: A person has to release the item, or activate the job.

    Other reasons:
        no_engine, no_seat, no_role, unreachable, lease_lapsed, problem: No engine can work on it.
        pattern, other_case, ignored, blocked, not_ready, not_seen: Why a file is not taken. Engines publish
            the first 200 such names of each folder.
        too_large, deleted, unavailable: Why a message is left in its mailbox.
        queued, running, idle, system, done, failed, cancelled, erased: Nothing holds it back.
    """

    sentence: str
    kind: Literal["job", "item", "file"]
    subject: str
    reason: str
    job: str | None = None
    item_id: str | None = None
    blocker: str | None = None
    until: datetime | None = None

    def to_json(self) -> str:
        """Its fields as JSON."""
        return as_json(self)

    def _blocks(self) -> Iterator[Block]:
        yield self.sentence
        about = {"reason": self.reason, "job": self.job, "item": self.item_id, "blocker": self.blocker}
        yield Facts({**about, "until": self.until})

    def __str__(self) -> str:
        """A terminal gets the sentence alone."""
        return visible(self.sentence)


async def explain(session: Session, subject: object) -> Explanation:
    if not isinstance(subject, Job | Item | str | os.PathLike):
        try:
            subject = encode_key(subject)
        except ConfigError:
            message = f"{subject!r} cannot be explained. Give a job, an item, its id or key, or a file name."
            raise ConfigError(message) from None
    overview = await read_overview(session)
    if isinstance(subject, Item):
        return await explain_item(session, overview, await session.record(subject))
    text = subject.name if isinstance(subject, Job) else os.fspath(subject)
    is_job = text in overview.entries or text in overview.tallies or text in SYSTEM_JOBS
    if isinstance(subject, Job) or (isinstance(subject, str) and is_job):
        return explain_job(overview, text)
    try:
        return await explain_item(session, overview, await session.record(text))
    except NotFoundError as error:
        if isinstance(error, ErasedError):
            return _explanation("item", text, Wait("erased", error.detail), error.job, text)
    for keyed in await session.store.find(Where(keys=[storable(text)], newest_first=True), 1):
        return await explain_item(session, overview, keyed)
    return await _explain_file(session, overview, text.replace(os.sep, "/"))


def _explanation(
    kind: Literal["job", "item", "file"],
    subject: str,
    wait: Wait,
    job: str | None,
    item_id: str | None = None,
) -> Explanation:
    name = f"Item {subject} of {job!r}" if kind == "item" else f"{kind.title()} {subject!r}"
    until = f", until {format_instant(wait.until)}" if wait.until is not None else ""
    detail = " ".join(storable(wait.detail).splitlines()).rstrip(".")
    return Explanation(
        sentence=f"{name} {detail}{until}.",
        kind=kind,
        subject=subject,
        reason=wait.reason,
        job=job,
        item_id=item_id,
        blocker=wait.blocker,
        until=from_timestamp(wait.until),
    )


def explain_job(overview: Overview, job: str) -> Explanation:
    return _explanation("job", job, job_wait(overview, job), job)


async def explain_item(session: Session, overview: Overview, record: Record) -> Explanation:
    return _explanation("item", record.id, await _wait_of(session, overview, record), record.job, record.id)


async def _wait_of(session: Session, overview: Overview, record: Record) -> Wait:
    if record.state == "waiting" and has_split(record):
        parts = await parts_of(session.store, record)
        if awaited := list(filter(is_open, parts)):
            detail = f"waits for {len(awaited):,} of its {len(parts):,} parts: {listed(awaited)}"
            return Wait("parts", detail, blocker=awaited[0].id)
    if record.state == "waiting" and (first := await session.store.ahead_of(record.id)):
        ahead = _item_wait(overview, first)
        detail = (
            f"is behind item {first.id}, the first with {line_of(overview, record)}, which {ahead.detail}"
        )
        return Wait("ordered", detail, ahead.until, first.id)
    return _item_wait(overview, record)


def line_of(overview: Overview, record: Record) -> str:
    """The tag and value by which it is ordered."""
    entry = overview.entries.get(record.job)
    tag = (entry and entry.ordered_by) or ""
    return f"{tag}={Item(record).tags.get(tag)!r}"


def explain_left_files(overview: Overview) -> Iterator[Explanation]:
    """The files that pollers saw and did not take."""
    for job in overview.pollers:
        for name, wait in overview.intake(job).left.items():
            state = "is not ready for" if wait.reason == "not_ready" else "is not taken by"
            yield _explanation("file", name, wait._replace(detail=f"{state} {job!r}: {wait.detail}"), job)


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
    if problem := _problem(overview, job):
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


def _problem(overview: Overview, job: str) -> str | None:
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


def _item_wait(overview: Overview, record: Record) -> Wait:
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


async def _explain_file(session: Session, overview: Overview, path: str) -> Explanation:
    def is_meant(name: str) -> bool:
        given, name = composed(f"/{path}"), composed(f"/{name}")
        return given.endswith(name) or name.endswith(given)

    if left := next((each for each in explain_left_files(overview) if is_meant(each.subject)), None):
        return left
    for states in (UNFINISHED, None):
        where, latest = Where(states=states, name=search_name(path), newest_first=True), None
        async for page in pages(session.store, where):
            if latest := next(
                (r for r in page if any(is_meant(f.relative_path) for f in Item(r).files)), None
            ):
                break
        if latest is not None:
            wait = await _wait_of(session, overview, latest)
            wait = wait._replace(detail=f"is item {latest.id} of {latest.job!r}, which {wait.detail}")
            return _explanation("file", path, wait, latest.job, latest.id)
    return _explain_unseen(overview, path)


def _explain_unseen(overview: Overview, path: str) -> Explanation:
    name = leaf(path)
    patterns = {job: Patterns(e.patterns, e.ignore_case) for job, e in overview.entries.items() if e.patterns}
    job = next((job for job, pattern in patterns.items() if pattern.matches(name)), None)
    if job is None:
        tried = "; ".join(f"{pattern} of {job!r}" for job, pattern in patterns.items()) or "no job has one"
        detail = f"matches no pattern ({tried}), and no job or item has that name"
        return _explanation("file", path, Wait("pattern", detail, blocker=tried), None)
    entry = overview.entries[job]
    if Patterns(TEMPORARY if entry.ignore is None else entry.ignore, ignore_case=True).matches(name):
        wait = Wait("ignored", "is not taken, because its name marks it as hidden or temporary")
    elif entry.state != "active" or job not in overview.lookers or entry.schedule or _problem(overview, job):
        wait = job_wait(overview, job)
        wait = wait._replace(detail=f"is for {job!r}, which {wait.detail}")
    else:
        detail = (
            f"is not known to {job!r}, which takes {entry.poller}. It has not arrived or been listed yet, "
            "or it was handled and its record has been pruned"
        )
        wait = Wait("not_seen", detail)
    return _explanation("file", path, wait, job)
