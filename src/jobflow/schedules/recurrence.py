"""The wall times that an RFC 5545 recurrence rule makes, found without walking from its start.

dateutil says which days of a year match. It cannot begin in the middle of a rule, nor give up on one that
matches nothing, so the interval, the times of day and BYSETPOS are worked out here, a day at a time.
Days are ordinals, as in `date.toordinal()`, and times of day are seconds since midnight.
"""

from bisect import bisect_left
from calendar import isleap
from collections.abc import Iterator, Sequence
from datetime import MAXYEAR, date, datetime, timedelta
from itertools import groupby

import attrs

# The calendar repeats after this many years. A rule is searched no further ahead.
CYCLE_YEARS = 400

DAY_SECONDS = 86_400
PERIOD_SECONDS = {"SECONDLY": 1, "MINUTELY": 60, "HOURLY": 3_600, "DAILY": DAY_SECONDS}
FREQUENCIES = (*PERIOD_SECONDS, "WEEKLY", "MONTHLY", "YEARLY")


@attrs.frozen(kw_only=True)
class Rule:
    """The parts of a rule, with those that it leaves to DTSTART filled in. An empty part allows anything."""

    start: datetime
    frequency: str
    interval: int
    week_start: int
    months: tuple[int, ...]
    weeks: tuple[int, ...]
    year_days: tuple[int, ...]
    month_days: tuple[int, ...]
    weekdays: tuple[tuple[int, int], ...]  # (weekday, which of them: 1 is the first, -1 the last, 0 all)
    hours: tuple[int, ...]
    minutes: tuple[int, ...]
    seconds: tuple[int, ...]
    positions: tuple[int, ...]


class Recurrence:
    """A rule's wall times. What it remembers is bounded: a few kinds of year, and the seconds of one day."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._days_by_kind_of_year: dict[tuple[int, ...], list[int]] = {}
        self._times_by_phase: dict[int, list[int]] = {}
        self._picks_by_length: dict[int, dict[int, list[int]]] = {}
        self._period = period = PERIOD_SECONDS.get(rule.frequency, DAY_SECONDS)
        # A part finer than the frequency makes times within each period. The others only filter periods.
        self._offsets = [
            hour * 3_600 + minute * 60 + second
            for hour in (rule.hours if period > 3_600 else [0])
            for minute in (rule.minutes if period > 60 else [0])
            for second in (rule.seconds if period > 1 else [0])
        ]
        if rule.positions and rule.frequency in PERIOD_SECONDS:
            self._offsets = self._picks(1).get(0, [])

    def days(self, earliest: datetime, last_year: int) -> Iterator[tuple[int, Sequence[int]]]:
        """Each day that has times at or after `earliest`, with those times in order."""
        earliest = max(earliest, self._rule.start)
        first_day, first_second = earliest.toordinal(), _second_of_day(earliest)
        search = self._days_by_clock if self._rule.frequency in PERIOD_SECONDS else self._days_by_calendar
        for day, times in search(first_day, min(last_year, MAXYEAR)):
            if day == first_day:
                times = times[bisect_left(times, first_second) :]
            if times and day >= first_day:
                yield day, times

    def last_of(self, count: int) -> datetime | None:
        """The wall time at which COUNT ends the rule, or the last one within reach."""
        last = None
        for day, times in self.days(self._rule.start, max(self._rule.start.year, 2000) + CYCLE_YEARS):
            last = day, times[min(count, len(times)) - 1]
            count -= len(times)
            if count <= 0:
                break
        return wall_time(*last) if last else None

    def _days_by_clock(self, first_day: int, last_year: int) -> Iterator[tuple[int, Sequence[int]]]:
        """For periods of a day or less, which begin a fixed number of seconds apart."""
        start, step = self._rule.start, self._period * self._rule.interval
        origin = start.toordinal() * DAY_SECONDS + _second_of_day(start) // self._period * self._period
        for day in self._matching_days(first_day, last_year):
            phase = (origin - day * DAY_SECONDS) % step
            if phase >= DAY_SECONDS:
                continue
            if phase not in self._times_by_phase:
                periods = filter(self._allows_period, range(phase, DAY_SECONDS, step))
                self._times_by_phase[phase] = [
                    begin + offset for begin in periods for offset in self._offsets
                ]
            yield day, self._times_by_phase[phase]

    def _allows_period(self, second: int) -> bool:
        rule = self._rule
        parts = ((rule.hours, 3_600), (rule.minutes, 60), (rule.seconds, 1))
        return all(second // unit % 60 in part for part, unit in parts if part and unit >= self._period)

    def _days_by_calendar(self, first_day: int, last_year: int) -> Iterator[tuple[int, Sequence[int]]]:
        """For weeks, months and years."""
        rule = self._rule
        origin = self._period_of(rule.start.toordinal())
        if rule.positions:  # they count from the beginning of the period
            first_day = max(1, first_day - {"WEEKLY": 7, "MONTHLY": 31, "YEARLY": 366}[rule.frequency])
        for period, group in groupby(self._matching_days(first_day, last_year), self._period_of):
            if (period - origin) % rule.interval:
                continue
            if rule.positions:
                days = list(group)
                yield from ((days[index], times) for index, times in self._picks(len(days)).items())
            else:
                yield from ((day, self._offsets) for day in group)

    def _period_of(self, day: int) -> int:
        if self._rule.frequency == "WEEKLY":
            return (day - 1 - self._rule.week_start) // 7  # day 1 is a Monday
        when = date.fromordinal(day)
        return when.year if self._rule.frequency == "YEARLY" else when.year * 12 + when.month

    def _picks(self, days: int) -> dict[int, list[int]]:
        """The times that BYSETPOS picks in a period of so many matching days, by the index of their day."""
        if days not in self._picks_by_length:
            total = days * len(self._offsets)
            wanted = {n - 1 if n > 0 else total + n for n in self._rule.positions if abs(n) <= total}
            picks: dict[int, list[int]] = {}
            for position in sorted(wanted):
                day, time = divmod(position, len(self._offsets))
                picks.setdefault(day, []).append(self._offsets[time])
            self._picks_by_length[days] = picks
        return self._picks_by_length[days]

    def _matching_days(self, first_day: int, last_year: int) -> Iterator[int]:
        for year in range(date.fromordinal(first_day).year, last_year + 1):
            new_year = date(year, 1, 1).toordinal()
            kind = (new_year % 7, isleap(year - 1), isleap(year), isleap(year + 1))
            if kind not in self._days_by_kind_of_year:
                # The same calendar, at a safe distance from the ends of `date`.
                self._days_by_kind_of_year[kind] = _days_of_year(self._rule, 2000 + year % CYCLE_YEARS)
            days = self._days_by_kind_of_year[kind]
            for day in days[bisect_left(days, first_day - new_year) :]:
                yield new_year + day


def wall_time(day: int, second: int) -> datetime:
    return datetime.fromordinal(day) + timedelta(seconds=second)


def _second_of_day(wall: datetime) -> int:
    return wall.hour * 3_600 + wall.minute * 60 + wall.second


def _days_of_year(rule: Rule, year: int) -> list[int]:
    """The days that pass the rule's date parts, counted from 0 on the 1st of January."""
    from dateutil.rrule import YEARLY, rrule, weekday

    new_year = date(year, 1, 1)
    # Given both kinds at once, as in BYDAY=MO,1FR, dateutil would keep only days that are both.
    plain = [weekday(day) for day, which in rule.weekdays or [(day, 0) for day in range(7)] if not which]
    numbered = [weekday(day, which) for day, which in rule.weekdays if which]
    days = {
        found.date()
        for weekdays in filter(None, (plain, numbered))
        for found in rrule(
            YEARLY,
            dtstart=new_year,
            interval=MAXYEAR,  # there is no second year to search
            bymonth=rule.months or (range(1, 13) if rule.frequency == "MONTHLY" else None),
            byyearday=rule.year_days or None,
            bymonthday=rule.month_days or None,
            byweekday=weekdays,
        )
    }
    return sorted((day - new_year).days for day in days if not rule.weeks or _is_in_weeks(rule, day))


def _is_in_weeks(rule: Rule, day: date) -> bool:
    # dateutil puts the first days of some years, such as 2022, in a week 53 that never was.
    middle = day + timedelta(days=3 - (day.weekday() - rule.week_start) % 7)
    days_before, days_after = (
        (middle - date(middle.year, 1, 1)).days,
        (date(middle.year, 12, 31) - middle).days,
    )
    return days_before // 7 + 1 in rule.weeks or -(days_after // 7 + 1) in rule.weeks
