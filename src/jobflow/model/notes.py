"""The shared state that engines and clients keep in a store's notes."""

import json
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Self

from jobflow.protocols.store import Note
from jobflow.values.data import fields_that_differ, to_json

# The scopes, each with what names its notes and what they hold.
JOBS = "job"  # job name: JobEntry
POSITIONS = "position"  # job name: Position
EVENTS = "event"  # a fresh id: Signal
LOCKS = "lock"  # job name: the station that polls it, or ""
SEATS = "seats"  # "seats": {host: [station, ...]}
PROFILES = "profile"  # station: Profile
REPORTS = "report"  # station: Report
FOLDERS = "folder"  # job name: the folder's id and the places where it was seen
ARCHIVES = "archive"  # a job's `done` or `failed`, if it has a mount of its own: where it was seen
CLAIMS = "claim"  # a digest of a name in an archive: the item whose file has it
INTAKE = "intake"  # job name: the station that last swept its spool
RETENTION = "retention"  # station: for how long its settings keep records and files
SIGHTINGS = "sightings"  # job name: the files that were judged unready, and since when
# Pollers add scopes of their own: "seen:<job>", "content:<job>", "mail_receipt" and "mail_bookmark".

SYSTEM_PREFIX = "jobflow."


class JobState(StrEnum):
    NEW = "new"
    ACTIVE = "active"
    HOLD = "hold"
    FAILED = "failed"
    FINISHED = "finished"


FINAL_STATES = ("failed", "finished")


class JobEntry(NamedTuple):
    """What every client may know about a job, without having its code."""

    source: Literal["code", "stored", "removed"]
    state: str
    since: float  # when it got its schedule: intervals count from here
    active_since: float  # slots before this fell in a hold
    schedule: str | None = None
    events: Mapping[str, float] = {}  # since when it has listened to each
    poller: str | None = None
    patterns: tuple[str, ...] = ()
    ignore_case: bool = False
    manual: bool = False
    then: str | None = None
    concurrency: int | None = 1
    definition: dict[str, Any] | None = None  # for a stored job
    schedule_identity: str | None = None  # `Schedule.identity`; `schedule` is its wording, for display

    @property
    def slots_only(self) -> bool:
        """Whether its only items are those that its schedule makes."""
        return self.schedule is not None and self.poller is None

    def encode(self) -> str:
        return to_json(fields_that_differ(self))

    @classmethod
    def decode(cls, note: Note) -> Self:
        fields = json.loads(note.value)
        return cls(**fields | {"patterns": tuple(fields.get("patterns", ()))})


class Position(NamedTuple):
    """How far a job has got through its schedule."""

    through: float = 0  # every slot up to this time is dealt with
    heard: int = 0  # the revision of the last event dealt with
    last_item: str | None = None  # the item of the latest slot
    next_slot: float | None = None  # only to be shown
    drained: int = 0  # the revision of the last drain that the job's poller has looked for

    def encode(self) -> str:
        # Spelled out, since every slot comes this way and the encoder would take three times as long.
        last_item = "null" if self.last_item is None else to_json(self.last_item)
        next_slot = "null" if self.next_slot is None else self.next_slot
        return f"[{self.through},{self.heard},{last_item},{next_slot},{self.drained}]"

    @classmethod
    def decode(cls, note: Note) -> Self:
        return cls(*json.loads(note.value)) if note.value else cls()


class Signal(NamedTuple):
    """A named event for any job that listens, or a request that one job's poller look now."""

    at: float
    event: str | None = None
    data: str = "null"
    job: str | None = None
    adopt: bool = False
    drain: bool = False  # answered by one try, even if the source is down

    def encode(self) -> str:
        return to_json(self)

    @classmethod
    def decode(cls, note: Note) -> Self:
        return cls(*json.loads(note.value))
