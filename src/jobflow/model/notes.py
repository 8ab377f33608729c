"""What engines and clients share about each job. `jobflow.state` keeps these values in a store's notes."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Literal, NamedTuple, TypeAlias

SYSTEM_PREFIX = "jobflow."


class JobState(StrEnum):
    """Only an `active` job works. `failed` and `finished` are final."""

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
    damage: str | None = None  # why its entry could not be read, until an operator sets its state
    patterns: tuple[str, ...] = ()
    ignore_case: bool = False
    manual: bool = False
    then: str | None = None
    concurrency: int | None = 1
    definition: dict[str, Any] | None = None  # for a stored job
    schedule_identity: str | None = None  # `Schedule.identity`; `schedule` is its wording, for display
    ran_out: float | None = None  # when it finished because its schedule had no more slots
    folders: tuple[str, ...] = ()  # the addresses of its folder, and of any `done` and `failed`
    formerly: tuple[str, ...] = ()
    stored_as: str | None = None  # the name in its queue folder and its notes, if that is not its own
    renamed_to: str | None = None  # for one that was removed
    rate: str | None = None
    ordered_by: str | None = None
    ignore: tuple[str, ...] | None = None  # its folder's, unless that is the default

    @property
    def slots_only(self) -> bool:
        """Whether its only items are those that its schedule makes."""
        return self.schedule is not None and self.poller is None


class Position(NamedTuple):
    """How far a job has got through its schedule."""

    through: float = 0  # every slot up to this time is dealt with
    heard: int = 0  # the revision of the last event dealt with
    last_item: str | None = None  # the item of the latest slot
    next_slot: float | None = None  # only to be shown
    drained: int = 0  # the revision of the last drain that the job's poller has looked for
    repeats_until: float = 0  # the clock was set back from here, so calendar slots up to it have run


class Signal(NamedTuple):
    """A named event for any job that listens, or a request that one job's poller look now."""

    at: float
    event: str | None = None
    data: str = "null"
    job: str | None = None
    adopt: bool = False
    drain: bool = False  # answered by one try, even if the source is down


AlertKind: TypeAlias = Literal["overdue", "missing", "breaker"]


class Alert(NamedTuple):
    """One job's state for one kind of alert."""

    since: float | None = None  # when its episode began, while there is one
    message: str = ""
    is_sent: bool = False  # to an `on_alert` job
    item: str = ""  # one that is overdue
    arrived: float | None = None  # when an item last did, to within a slot of `expect`
