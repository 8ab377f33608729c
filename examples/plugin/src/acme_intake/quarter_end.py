"""A schedule."""

from datetime import UTC, datetime

import attrs

from jobflow import Schedule

_LAST_DAYS = ((3, 31), (6, 30), (9, 30), (12, 31))


@attrs.frozen
class QuarterEnd(Schedule):
    """On the last day of each quarter, at a full hour in UTC."""

    hour: int = attrs.field(default=18, validator=[attrs.validators.ge(0), attrs.validators.le(23)])

    def next_after(self, instant: datetime) -> datetime:
        year = instant.astimezone(UTC).year
        slots = (datetime(y, *day, self.hour, tzinfo=UTC) for y in (year, year + 1) for day in _LAST_DAYS)
        return next(slot for slot in slots if slot > instant)

    def __str__(self) -> str:
        return f"at the end of each quarter at {self.hour:02}:00 (UTC)"
