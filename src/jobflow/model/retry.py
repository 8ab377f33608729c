"""What to do when an attempt fails."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, TypeAlias

import attrs

from jobflow.model.outcomes import Retry
from jobflow.values.checks import count, is_error_class
from jobflow.values.errors import ConfigError
from jobflow.values.times import Duration, duration

Cause: TypeAlias = int | str | type[BaseException]


def _first(value: Duration) -> timedelta:
    return duration(value, "first", positive=True)


def _cap(value: Duration) -> timedelta:
    return duration(value, "cap", positive=True)


@attrs.frozen
class Exponential:
    """A retry delay that grows with each failure.

    Settings:
        first: The delay after the first failure. Default: 1 second.
        factor: Each delay is this many times the one before. Default: 2.
        cap: The longest delay. Default: 1 hour.
        jitter: A random part of each delay, up to this fraction, is taken off to spread retries. Default:
            0.2.
    """

    first: timedelta = attrs.field(default=timedelta(seconds=1), converter=_first)
    factor: float = attrs.field(default=2.0, kw_only=True)
    cap: timedelta = attrs.field(default=timedelta(hours=1), converter=_cap, kw_only=True)
    jitter: float = attrs.field(default=0.2, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.factor, int | float) or not 1 <= self.factor < math.inf:
            raise ConfigError(
                f"factor={self.factor!r} is not allowed. Use a number of 1 or more.", setting="factor"
            )
        if not isinstance(self.jitter, int | float) or not 0 <= self.jitter <= 1:
            raise ConfigError(
                f"jitter={self.jitter!r} is not allowed. Use a fraction from 0 to 1.", setting="jitter"
            )
        if self.cap < self.first:
            raise ConfigError(f"cap={self.cap} is below first={self.first}. Raise the cap.")

    def after(self, failures: int, chance: float) -> timedelta:
        # In logarithms, so that no number of failures overflows.
        capped = (failures - 1) * math.log(self.factor) >= math.log(self.cap / self.first)
        full = self.cap if capped else self.first * self.factor ** (failures - 1)
        return full * (1 - self.jitter * chance)


Delay: TypeAlias = timedelta | Exponential


def _delay(value: Duration | Exponential, name: str = "delay") -> Delay:
    return value if isinstance(value, Exponential) else duration(value, name)


def _as_number(cause: Cause) -> Cause:
    """A code that was read from a file or a header is text, and means the same."""
    return int(cause) if isinstance(cause, str) and re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", cause) else cause


def _delays(delays: Mapping[Any, Duration | Exponential]) -> Mapping[Cause, Delay]:
    if not isinstance(delays, Mapping):
        raise ConfigError(f"delays={delays!r} is not a dict. Use one such as {{429: '1m', OSError: '5s'}}.")
    for cause in delays:
        if not (isinstance(cause, int | str) or is_error_class(cause)):
            raise ConfigError(f"delays has the key {cause!r}. Use an error code or an exception class.")
    return {_as_number(cause): _delay(delay, f"delays[{cause!r}]") for cause, delay in delays.items()}


def _error_classes(
    on: type[BaseException] | Iterable[type[BaseException]],
) -> tuple[type[BaseException], ...]:
    classes: tuple[Any, ...] = tuple(on) if isinstance(on, Iterable) else (on,)
    if not all(map(is_error_class, classes)):
        raise ConfigError(f"on={on!r} is not allowed. Use an exception class, or a tuple of them.")
    return classes


@attrs.frozen(kw_only=True)
class RetryPolicy:
    """How often and how soon a failed item is tried again.

        RetryPolicy(retries=3, delay="10s", delays={429: "1m"}, on=OSError)

    Settings:
        retries: How many attempts may follow the first. Default: 5, which makes six attempts.
        delay: The wait before a retry: a duration or an `Exponential`. Default: `Exponential()`, which
            doubles from one second up to an hour.
        delays: Waits that override `delay`, looked up by the error's `code` attribute and then by its nearest
            class. `429` and `"429"` are the same code. Default: none.
        on: The exception class, or classes, that are retried. `Retry` always is. Default: `Exception`.

    For a rule of your own, subclass this and override `delay_after`.
    """

    retries: int = 5
    delay: Delay = attrs.field(default=Exponential(), converter=_delay)
    delays: Mapping[Cause, Delay] = attrs.field(factory=dict, converter=_delays, hash=False)
    on: tuple[type[BaseException], ...] = attrs.field(default=Exception, converter=_error_classes)

    def __attrs_post_init__(self) -> None:
        count(self.retries, "retries", least=0)

    @classmethod
    def break_codes(
        cls,
        *,
        retries: int = 10,
        delay: Duration | Exponential = 3600,
        delays: Mapping[Any, Duration | Exponential] | None = None,
    ) -> "RetryPolicy":
        """Code 1 is retried at once, 2 after 60 s, 3 after 240 s, 4 after 900 s, any other after `delay`.

        By default there are 10 `retries`, and `delay` is 3,600 s. `delays` adds codes or overrides these.
        """
        return cls(
            retries=retries, delay=delay, delays={1: 0, 2: 60, 3: 240, 4: 900, **_delays(delays or {})}
        )

    def covers(self, error: BaseException) -> bool:
        """Whether such an error is retried, while there are retries left."""
        return isinstance(error, (Retry, *self.on))

    def delay_after(self, error: BaseException, failures: int, chance: float = 0) -> timedelta | None:
        """The wait after a step's `failures`-th failure, or None to give up. `chance` is random, 0 to 1."""
        if failures > self.retries or not self.covers(error):
            return None
        code = getattr(error, "code", None)
        causes: list[Cause] = [_as_number(code)] if isinstance(code, int | str) else []
        causes += type(error).__mro__
        delay = next((self.delays[cause] for cause in causes if cause in self.delays), self.delay)
        return delay.after(failures, chance) if isinstance(delay, Exponential) else delay


def _pause(value: Duration) -> timedelta:
    return duration(value, "pause", positive=True)


@attrs.frozen
class Breaker:
    """Pauses a job while the system that it calls is down, so that an outage fails no item.

    Settings:
        failures: It opens after this many failures in a row, of different items, up to 1,000. Default: 5.
        pause: While it is open, one item is tried after each such duration, until one succeeds. Default:
            "1m".
    """

    failures: int = 5
    pause: timedelta = attrs.field(default=timedelta(minutes=1), converter=_pause)

    def __attrs_post_init__(self) -> None:
        if count(self.failures, "failures") > 1000:
            raise ConfigError(f"failures={self.failures} is too many. Use at most 1000.", setting="failures")
