"""Recurrence rules, as calendars write them."""

from bisect import bisect_right
from collections.abc import Iterator
from datetime import date, datetime

import attrs

from jobflow.model.schedule import EARLIEST, CheckedSchedule
from jobflow.schedules import rrule_text
from jobflow.schedules.recurrence import CYCLE_YEARS, Recurrence, wall_time
from jobflow.values import calendar
from jobflow.values.calendar import Zone
from jobflow.values.errors import ConfigError

MAX_LENGTH = 200_000


@attrs.frozen
class RRule(CheckedSchedule):
    """Slots by an RFC 5545 recurrence, as calendars write it: `RRule("FREQ=DAILY;BYHOUR=2", tz="UTC")`.

    `text` has one `RRULE` line, and any of `DTSTART`, `EXDATE` and `RDATE`. Its times are local to the time
    zone `tz`, which may be left out if `DTSTART` has a `TZID` or ends in `Z`, and must not differ from that.
    The prefix "RRULE:" is optional, and lines may be indented, folded or in lower case.

    `DTSTART` itself fires only if it matches the rule. Without it, times count from midnight. It is required
    for `COUNT`, for an `INTERVAL` that does not divide a day, and for a weekly, monthly or yearly rule that
    names no day.

    A date with no time means the whole day in `EXDATE` and `UNTIL`. In `RDATE`, it gets the time of
    `DTSTART`. An excluded slot still counts towards `COUNT`. A day that a month lacks is passed over, so
    `BYMONTHDAY=31` does not fire in April. Every frequency counts on the local clock, so `FREQ=HOURLY` waits
    two hours when the clocks go back.

    Finding a slot does not walk the rule from its start, so an old rule is as cheap as a new one. `COUNT` is
    worked out once, when the rule is made.
    """

    text: str
    tz: Zone | None = attrs.field(default=None, kw_only=True, converter=calendar.optional_zone)
    _rules: rrule_text.RuleSet = attrs.field(init=False, eq=False, repr=False)
    _recurrence: Recurrence = attrs.field(init=False, eq=False, repr=False)
    _last_counted: datetime | None = attrs.field(init=False, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        try:
            self._read()
        except ConfigError as error:
            raise ConfigError(f"The rule {self.text!r:.120} is not allowed. {error}") from None

    def _read(self) -> None:
        if not isinstance(self.text, str) or len(self.text) > MAX_LENGTH:
            raise ConfigError(
                f"Use text such as 'FREQ=DAILY;BYHOUR=2', of at most {MAX_LENGTH:,} characters."
            )
        rules = rrule_text.read(self.text, self.tz)
        recurrence = Recurrence(rules.rule)
        object.__setattr__(self, "tz", calendar.plain_zone(rules.zone))
        object.__setattr__(self, "_rules", rules)
        object.__setattr__(self, "_recurrence", recurrence)
        object.__setattr__(self, "_last_counted", recurrence.last_of(rules.count) if rules.count else None)
        if self.next_after(EARLIEST) is None:
            raise ConfigError(f"It can never fire: {self._why_never()}.")

    def _why_never(self) -> str:
        start = self._rules.rule.start
        if not any(self._recurrence.days(start, start.year + CYCLE_YEARS)):
            return f"no date and time in {CYCLE_YEARS} years matches all of its parts"
        if self._rules.excluded or self._rules.excluded_days:
            return "EXDATE leaves out every time before its end"
        return "it ends before its first time"

    def _next(self, after: datetime) -> datetime | None:
        added = self._rules.added[bisect_right(self._rules.added, after) :]
        ahead = [next(filter(self._is_kept, added), None)]
        for wall in self._walls_from(calendar.earliest_wall(after, self._rules.zone)):
            slot = rrule_text.rule_instant(wall, self._rules.zone)
            is_late = self._rules.until is not None and slot > self._rules.until
            is_found = not is_late and slot > after and self._is_kept(slot)
            if is_found:
                ahead.append(slot)
            # A skipped time does not end the search: it is moved past times that come after it in the rule.
            if (is_found or is_late) and calendar.wall_clock(slot, self._rules.zone) == wall:
                break
        return min(filter(None, ahead), default=None)

    def _is_kept(self, slot: datetime) -> bool:
        rules = self._rules
        return slot not in rules.excluded and slot.astimezone(rules.zone).date() not in rules.excluded_days

    def _walls_from(self, earliest: datetime) -> Iterator[datetime]:
        last_year = max(earliest, self._rules.rule.start).year + CYCLE_YEARS
        if end := self._last_counted or self._rules.until:
            last_year = min(last_year, end.year + 2)  # room for a zone's offset, and the rest of that week
        for day, times in self._recurrence.days(earliest, last_year):
            if date.fromordinal(day) in self._rules.excluded_days:
                continue
            for second in times:
                wall = wall_time(day, second)
                if self._last_counted and wall > self._last_counted:
                    return
                yield wall

    def _identity_values(self) -> tuple[object, ...]:
        rules = self._rules
        start, *parts = attrs.astuple(rules.rule)
        dates = [start], [rules.until], rules.added, rules.excluded, rules.excluded_days
        spelled = [sorted(when.isoformat() for when in each if when) for each in dates]
        return "rrule", parts, rules.count, spelled, calendar.zone_identity(rules.zone)

    def __str__(self) -> str:
        return rrule_text.describe(self._rules)
