"""Schedules that keep no rhythm: continuously, once, or on an event."""

from datetime import datetime, timedelta

import attrs

from jobflow.model.schedule import EARLIEST, CheckedSchedule
from jobflow.values import calendar, checks
from jobflow.values.errors import ConfigError

_USUAL_PACE = timedelta(seconds=0.5)


@attrs.frozen
class Always(CheckedSchedule):
    """Poll as often as the job's poller may. The job needs a poller.

    The engine and the poller set the real pace. `next_after` gives the next half second, the usual one.
    """

    def _next(self, after: datetime) -> datetime:
        return after + (_USUAL_PACE - (after - EARLIEST) % _USUAL_PACE)

    def continuous_at(self, instant: datetime) -> bool:
        return True

    @property
    def needs_poller(self) -> bool:
        return True

    def _identity_values(self) -> tuple[object, ...]:
        return ("always",)

    def __str__(self) -> str:
        return "always"


def _read_at(value: datetime | str) -> datetime:
    return calendar.instant(value, "at")


@attrs.frozen
class Once(CheckedSchedule):
    """One slot, `at` an aware datetime or its ISO 8601 text."""

    at: datetime = attrs.field(converter=_read_at)

    def _next(self, after: datetime) -> datetime | None:
        return self.at if self.at > after else None

    def _identity_values(self) -> tuple[object, ...]:
        return "once", self.at.isoformat()

    def __str__(self) -> str:
        return f"once at {calendar.format_exactly(self.at)}"


def _read_event(value: str | int) -> str:
    if isinstance(value, str):
        return str.__str__(checks.label(value, "event"))  # the plain text, even of an enum's member
    if isinstance(value, int) and not isinstance(value, bool):
        return str(int(value))
    raise ConfigError(f"event={value!r} is not an event. Use a name, such as 'export-ready', or a number.")


@attrs.frozen
class OnEvent(CheckedSchedule):
    """One slot for each `Client.signal(event)`. `event` is a name or a number: `7` and `"7"` are the same."""

    event: str = attrs.field(converter=_read_event)

    def _next(self, after: datetime) -> None:
        return None

    @property
    def events(self) -> frozenset[str]:
        return frozenset({self.event})

    def _identity_values(self) -> tuple[object, ...]:
        return "on_event", self.event

    def __str__(self) -> str:
        return f"on the event {self.event!r}"
