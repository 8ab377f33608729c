"""Reading a schedule's slots as short text."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo


def at(text):
    """An instant in ISO 8601, in UTC unless it has an offset."""
    when = datetime.fromisoformat(text)
    return when.astimezone(UTC) if when.tzinfo else when.replace(tzinfo=UTC)


def slots(schedule, after, count, tz=None):
    """The next slots, to the minute: in UTC, or as local times with their offsets."""
    found = schedule.next_runs(at(after), count)
    if tz:
        return [slot.astimezone(ZoneInfo(tz)).isoformat(" ", "minutes") for slot in found]
    return [f"{slot:%Y-%m-%d %H:%M}" for slot in found]
