"""What an engine tells others about itself, so that any client can say why something waits."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jobflow.values.data import to_json

#: The span over which `Report.recent` counts, in seconds.
RATE_WINDOW = 300


class Wait(NamedTuple):
    """Why a job, an item or a file is not being worked on."""

    reason: str  # a short code
    detail: str  # a clause for people
    until: float | None = None
    blocker: str | None = None  # the part of a condition, or the job, that is in the way


class ReportedProblem(NamedTuple):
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

    host: str
    pid: int
    slots: int
    run: list[str]
    poll: list[str]
    kinds: list[str]

    @classmethod
    def decode(cls, text: str) -> "Profile":
        return cls(*json.loads(text))


class Report(NamedTuple):
    problems: list[ReportedProblem]
    waits: dict[str, Wait]  # by job
    intakes: dict[str, PollReport]  # by job
    recent: dict[str, float]  # items a minute that left each job
    seated: bool

    def encode(self) -> str:
        return to_json(self)

    @classmethod
    def decode(cls, text: str) -> "Report":
        problems, waits, intakes, recent, seated = json.loads(text)
        return cls(
            [ReportedProblem(*trouble) for trouble in problems],
            _waits(waits),
            {
                job: PollReport(*counts)._replace(left=_waits(left))
                for job, (*counts, left) in intakes.items()
            },
            recent,
            seated,
        )


def _waits(raw: Mapping[str, list[Any]]) -> dict[str, Wait]:
    return {name: Wait(*wait) for name, wait in raw.items()}
