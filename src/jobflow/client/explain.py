"""Why a job, an item or a file waits, and until when."""

import os
from collections.abc import Iterator
from datetime import datetime
from typing import Literal

import attrs

from jobflow.client.catalog import SYSTEM_JOBS
from jobflow.client.family import parts_of
from jobflow.client.obstacles import item_wait, job_wait, line_of, problem_of
from jobflow.client.overview import Overview, read_overview
from jobflow.client.paging import pages
from jobflow.client.session import ErasedError, Session
from jobflow.display.blocks import Block, Facts
from jobflow.display.characters import visible
from jobflow.display.plain import as_json
from jobflow.display.printable import Printable
from jobflow.files.names import composed, leaf
from jobflow.files.patterns import TEMPORARY, Patterns
from jobflow.model.fileset import search_name
from jobflow.model.item import UNFINISHED, Item
from jobflow.model.job import Job
from jobflow.model.journal import has_split
from jobflow.model.parts import is_open, listed
from jobflow.model.reports import Wait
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
    except ErasedError as error:
        return _explanation("item", text, Wait("erased", error.detail), error.job, text)
    except NotFoundError:
        pass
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
        ahead = item_wait(overview, first)
        detail = (
            f"is behind item {first.id}, the first with {line_of(overview, record)}, which {ahead.detail}"
        )
        return Wait("ordered", detail, ahead.until, first.id)
    return item_wait(overview, record)


def explain_left_files(overview: Overview) -> Iterator[Explanation]:
    """The files that pollers saw and did not take."""
    for job in overview.pollers:
        for name, wait in overview.intake(job).left.items():
            state = "is not ready for" if wait.reason == "not_ready" else "is not taken by"
            yield _explanation("file", name, wait._replace(detail=f"{state} {job!r}: {wait.detail}"), job)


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
    elif (
        entry.state != "active" or job not in overview.lookers or entry.schedule or problem_of(overview, job)
    ):
        wait = job_wait(overview, job)
        wait = wait._replace(detail=f"is for {job!r}, which {wait.detail}")
    else:
        detail = (
            f"is not known to {job!r}, which takes {entry.poller}. It has not arrived or been listed yet, "
            "or it was handled and its record has been pruned"
        )
        wait = Wait("not_seen", detail)
    return _explanation("file", path, wait, job)
