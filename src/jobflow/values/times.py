"""Durations and instants: reading them as people write them, and printing them."""

import re
from datetime import UTC, datetime, timedelta
from typing import Literal, TypeAlias, overload

from jobflow.values.errors import ConfigError

Duration: TypeAlias = timedelta | float | str
Forever: TypeAlias = Literal["forever"]

LONGEST = timedelta(days=365_000)

_NUMBER = r"(\d+(?:\.\d+)?)"
_UNIT_SECONDS = (604_800, 86_400, 3_600, 60, 1, 0.001)
_UNIT_NAMES = ("w|weeks?", "d|days?", "h|hrs?|hours?", "m|mins?|minutes?", "s|secs?|seconds?", "ms")
_SHORT = "".join(rf"(?:{_NUMBER} *(?:{names}) *)?" for names in _UNIT_NAMES)
_ISO = rf"p(?:{_NUMBER}w)?(?:{_NUMBER}d)?(?:t(?=\d)(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?)?"


def duration(value: Duration, name: str = "duration", *, positive: bool = False) -> timedelta:
    """Read a `timedelta`, seconds, `"1h30m"` or ISO 8601. `name` is the setting to blame in an error."""
    seconds = _seconds(value, name)
    if not 0 <= seconds <= LONGEST.total_seconds():
        raise ConfigError(f"{name}={value!r} is out of range. Use a duration from 0 to 1,000 years.")
    length = value if isinstance(value, timedelta) else timedelta(seconds=seconds)
    if positive and not length:
        raise ConfigError(f"{name}={value!r} is no time at all. Use a duration such as '30s'.")
    return length


def _seconds(value: object, name: str) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if isinstance(value, str) and len(value) < 100:
        text = value.strip().lower()
        if re.fullmatch(_NUMBER, text):
            return float(text)
        if re.match(rf"{_NUMBER} *M(?![A-Za-z])", value.strip()):
            raise ConfigError(f"{name}={value!r} could be months or minutes. Use days, or a small 'm'.")
        match = re.fullmatch(_SHORT, text) or re.fullmatch(_ISO, text.replace(",", "."))
        if match and any(match.groups()):
            return sum(float(n) * unit for n, unit in zip(match.groups(), _UNIT_SECONDS, strict=False) if n)
        if re.match(r"p[^t]*[ym]|[\d.]+ *(y|mo)", text):
            raise ConfigError(f"{name}={value!r}: months and years vary in length. Use days, such as 'P30D'.")
    raise ConfigError(
        f"{name}={value!r} is not a duration. Use seconds, a timedelta, '90s', '1h30m', '7d' or 'PT12H'."
    )


def retention(value: Duration, name: str) -> timedelta | Forever:
    """Read how long to keep something: a duration, or `"forever"`."""
    if isinstance(value, str) and value.strip().lower() == "forever":
        return "forever"
    return duration(value, name)


def instant(value: datetime, name: str = "instant") -> datetime:
    """Check that a datetime is aware, and give it in UTC."""
    if not isinstance(value, datetime):
        raise ConfigError(f"{name}={value!r} is not a datetime. Use datetime(2027, 1, 31, 9, tzinfo=UTC).")
    if value.utcoffset() is None:
        raise ConfigError(f"{name}={value!r} is naive: it has no time zone. Add one, such as tzinfo=UTC.")
    try:
        return value.astimezone(UTC)
    except OverflowError:
        raise ConfigError(f"{name}={value!r} is out of range. Use a year from 2 to 9998.") from None


@overload
def from_timestamp(seconds: float) -> datetime: ...
@overload
def from_timestamp(seconds: float | None) -> datetime | None: ...
def from_timestamp(seconds: float | None) -> datetime | None:
    try:
        return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
    except OSError:  # Windows knows only the years from 1970 to 3000
        return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds or 0)


def format_duration(length: timedelta | float) -> str:
    """Print a duration in the short form that `duration` reads, such as `1h30m`."""
    rest = round(length.total_seconds() if isinstance(length, timedelta) else length, 6)
    text = ""
    for unit, size in (("d", 86_400), ("h", 3_600), ("m", 60)):
        count, rest = divmod(rest, size)
        if count:
            text += f"{int(count)}{unit}"
    if rest or not text:
        text += f"{rest:.6f}".rstrip("0").rstrip(".") + "s"
    return text


def format_instant(when: datetime | float) -> str:
    moment = when.astimezone(UTC) if isinstance(when, datetime) else from_timestamp(when)
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
