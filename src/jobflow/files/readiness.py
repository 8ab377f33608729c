"""Rules that say when a file has been written to its end."""

import errno
import math
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import attrs

from jobflow.files.formats import Ending, judge
from jobflow.files.handles import Candidate
from jobflow.values import checks
from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError
from jobflow.values.times import Duration, duration

#: How long a file whose end is doubtful must be unchanged, at the least.
DOUBT_SECONDS = 30
#: The longest before a server is asked again about a file that it says is busy.
_BUSY_SECONDS = 60


class NotReady(NamedTuple):
    """Why a file cannot be taken yet."""

    reason: str
    stands_until: float = 0  # ask again once the file has been unchanged for this many seconds
    is_error: bool = False  # it says nothing about the file


#: Such a file is never given up on: moving it to another device would lose what is written next.
BEING_WRITTEN = NotReady("a process has it open for writing")


class Readiness:
    """A rule is asked about a file once that has been unchanged for `quiet_seconds`."""

    __slots__ = ()

    @property
    def quiet_seconds(self) -> float:
        return 0

    @property
    def marker_suffix(self) -> str | None:
        return None

    def waits_for_writer(self, file: Candidate) -> bool:
        return file.has_writer()

    def objection(self, file: Candidate) -> NotReady | None:
        return None


def ask(rule: Readiness, file: Candidate, unchanged_for: float) -> NotReady | None:
    """The rule's objection. A file that cannot be judged is not ready, and stops no other."""
    file.unchanged_for = timedelta(seconds=unchanged_for)
    try:
        return BEING_WRITTEN if rule.waits_for_writer(file) else rule.objection(file)
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.EBUSY:  # a server says so, and asking is slow
            return BEING_WRITTEN._replace(stands_until=unchanged_for + min(unchanged_for, _BUSY_SECONDS))
        return NotReady(f"it could not be checked ({describe_error(error)})", is_error=True)


def _quiet(value: Duration) -> timedelta:
    return duration(value, "quiet time")


@attrs.frozen
class Quiet(Readiness):
    """Not empty, not open for writing, unchanged for a time, and not cut short.

    A cut shows in PDF, TIFF, JPEG, PNG, gzip, ZIP, XML and JSON.

    Settings:
        time: How long its size and mtime must stay the same. Default: "5s".
        check_content: Whether files of those formats must also end as they should. Default: True.
    """

    time: timedelta = attrs.field(default=timedelta(seconds=5), converter=_quiet)
    check_content: bool = attrs.field(default=True, kw_only=True)

    @property
    def quiet_seconds(self) -> float:
        return self.time.total_seconds()

    def objection(self, file: Candidate) -> NotReady | None:
        if not file.size:
            return NotReady("it is empty", math.inf)
        if not self.check_content:
            return None
        with file.open() as stream:
            end, why = judge(stream, file.name)
        if end is Ending.CUT:
            return NotReady(why, math.inf)
        longer = max(DOUBT_SECONDS, 5 * self.quiet_seconds)
        if end is Ending.DOUBTFUL and file.unchanged_for.total_seconds() < longer:
            return NotReady(f"{why}, so it must be quiet for longer", longer)
        return None


def check_suffix(suffix: str, name: str) -> None:
    if not isinstance(suffix, str) or not suffix or set(suffix) & set("/*?"):
        raise ConfigError(f"{name}={suffix!r} is not allowed. Use a name's ending, such as '.done'.")


@attrs.frozen
class Marker(Readiness):
    """`a.pdf` is ready once `a.pdf.done` is written after it. The marker is taken and filed with it.

    Settings:
        suffix: What the marker's name adds to the file's. Default: ".done".
    """

    suffix: str = ".done"

    def __attrs_post_init__(self) -> None:
        check_suffix(self.suffix, "suffix")

    @property
    def marker_suffix(self) -> str:
        return self.suffix


@attrs.frozen
class Immediately(Readiness):
    """Ready on sight. For writers that rename a finished file into place."""

    def waits_for_writer(self, file: Candidate) -> bool:
        return False


@attrs.frozen
class Ask(Readiness):
    """Ready when the user's function says so. It gets the file, with `unchanged_for`, at each poll."""

    function: Callable[[Candidate], object]

    def objection(self, file: Candidate) -> NotReady | None:
        return None if self.function(file) else NotReady(f"{checks.function_name(self.function)} says no")


def readiness(value: Readiness | Callable[..., object]) -> Readiness:
    if isinstance(value, type) and issubclass(value, Readiness):
        return value()
    if isinstance(value, Readiness):
        return value
    if not callable(value) or checks.is_async(value) or not checks.takes_argument(value, "ready", "the file"):
        raise ConfigError(
            f"ready={value!r} is not allowed. "
            "Use Quiet('5s'), Marker(), Immediately() or a plain function that takes the file."
        )
    return Ask(value)
