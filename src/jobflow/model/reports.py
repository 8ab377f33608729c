"""What an engine tells others about itself, so that any client can say why something waits."""

from collections.abc import Mapping
from typing import NamedTuple

from jobflow.model.progress import Progress

#: The span over which `Report.recent` counts, in seconds.
RATE_WINDOW = 300


class Wait(NamedTuple):
    """Why a job, an item or a file is not being worked on."""

    reason: str  # a code, which the reference lists. Only this is ever compared
    detail: str  # a clause for people
    until: float | None = None
    blocker: str | None = None  # the part of a condition, or the job, that is in the way


class ReportedProblem(NamedTuple):
    """Something that is wrong on one engine, for as long as it lasts."""

    job: str | None
    message: str
    since: float


class PollReport(NamedTuple):
    """What a poller saw and did not take."""

    unready: int = 0
    queued: int = 0  # ready, but beyond `max_per_poll`
    other_case: int = 0  # would match in another letter case
    blocked: int = 0  # unreadable, or not a plain file
    stranded: int = 0  # in the queue folder, but another store's
    left: Mapping[str, Wait] = {}  # the first few hundred, by name


class Profile(NamedTuple):
    """What does not change while an engine runs, unless jobs are defined or removed."""

    host: str = ""
    pid: int = 0
    slots: int = 0
    run: tuple[str, ...] = ()
    poll: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()  # those that it has, and does not run
    then: Mapping[str, str] = {}  # by job: where its code sends items next
    process: str = ""  # for `is_running`


class Report(NamedTuple):
    """What changes while an engine runs."""

    problems: tuple[ReportedProblem, ...] = ()
    waits: Mapping[str, Wait] = {}  # by job
    polls: Mapping[str, PollReport] = {}  # by job
    recent: Mapping[str, float] = {}  # items a minute that left each job
    seated: bool = True
    progress: Mapping[str, Progress] = {}  # by item
