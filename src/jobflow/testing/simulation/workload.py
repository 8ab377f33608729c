"""What a simulation is told: how work arrives, how long it takes, and which stations there are."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from itertools import count
from random import Random
from typing import TypeAlias

import attrs

from jobflow.engine.shared.settings import Selection, selection
from jobflow.model.lane import Lane
from jobflow.values import checks
from jobflow.values.data import MAX_TAGS, Tag, check_priority, encode_tags
from jobflow.values.errors import ConfigError
from jobflow.values.rates import rate_of
from jobflow.values.times import Duration, duration

#: A fixed time, or a function that draws one with the generator that it is given.
HandlingTime: TypeAlias = Duration | Callable[[Random], Duration]

MAX_STATIONS = 200


def _per_second(rate: str | None) -> float:
    if rate is None:
        return 0
    number, span = rate_of(rate)
    return number / span


def _after(value: Duration) -> timedelta:
    return duration(value, "after")


def _until(value: Duration | None) -> timedelta | None:
    return None if value is None else duration(value, "until")


@attrs.frozen
class Arrivals:
    """One stream of a job's work: `backlog` items at once, and then more at a `rate` such as `"400/h"`.

    The stream flows from `after` to `until`, both counted from the simulation's start. Items come at random
    (Poisson) unless `evenly`. `file` is the name of their files, for a `FileAvailable` that sees only some.
    Each item gets `priority` (default 0) and `tags` (default none).
    """

    rate: str | None = None
    backlog: int = attrs.field(default=0, kw_only=True)
    evenly: bool = attrs.field(default=False, kw_only=True)
    after: timedelta = attrs.field(default=timedelta(0), kw_only=True, converter=_after)
    until: timedelta | None = attrs.field(default=None, kw_only=True, converter=_until)
    priority: int = attrs.field(default=0, kw_only=True)
    tags: Mapping[str, Tag] | None = attrs.field(default=None, kw_only=True)
    file: str | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _per_second(self.rate)
        checks.count(self.backlog, "backlog", least=0)
        checks.flag(self.evenly, "evenly")
        check_priority(self.priority)
        encode_tags(self.tags)
        if len(self.tags or ()) >= MAX_TAGS:
            raise ConfigError(f"A simulation needs one tag for itself. Use fewer than {MAX_TAGS} tags.")
        if self.file is not None:
            checks.label(self.file, "file")
        if self.until is not None and self.until <= self.after:
            raise ConfigError(f"until={self.until} is not later than after={self.after}, so nothing arrives.")

    def _span(self, length: float) -> tuple[float, float]:
        return self.after.total_seconds(), min(length, self.until.total_seconds() if self.until else length)

    def expected(self, length: float) -> float:
        """How many items come in that many seconds, on average."""
        first, last = self._span(length)
        return self.backlog + _per_second(self.rate) * (last - first) if first < last else 0

    def times(self, length: float, random: Random) -> Iterator[float]:
        """When each item comes, in seconds from the start."""
        (first, last), rate = self._span(length), _per_second(self.rate)
        yield from [first] * self.backlog if first < last else ()
        time = first
        for number in count() if rate else ():
            time = first + number / rate if self.evenly else time + random.expovariate(rate)
            if time >= last - 1e-6:
                return
            yield time


def _mean(value: Duration) -> timedelta:
    return duration(value, "mean", positive=True)


@attrs.frozen
class Varying:
    """A handling time with a gamma distribution. `spread` is its standard deviation over its `mean`.

    The default of 1 is the exponential distribution: many short items and a few long ones.
    """

    mean: timedelta = attrs.field(converter=_mean)
    spread: float = 1

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.spread, int | float) or not 0.001 <= self.spread <= 10:
            raise ConfigError(
                f"spread={self.spread!r} is not allowed. Use a number from 0.001 to 10. "
                "For a fixed time, give the duration alone."
            )

    def __call__(self, random: Random) -> float:
        shape = math.pow(self.spread, -2)
        return random.gammavariate(shape, self.mean.total_seconds() / shape)


def _run(value: Selection) -> frozenset[str] | None:
    return selection(value, "run")


def _lanes(value: Iterable[Lane] | Lane | None) -> tuple[Lane, ...] | None:
    if value is None:
        return None
    lanes = value if isinstance(value, Iterable) else [value]
    return tuple(checks.instance(lane, "lanes", Lane, "Lane([urgent, bulk])") for lane in lanes)


@attrs.frozen
class Station:
    """`count` simulated engines (default 1) with the same settings, listed under `name` in the results.

    `run` (default all jobs) and `slots` (default 64) are as for `Engine`. `lanes`, if given, replace those
    given with the jobs.
    """

    name: str = "station"
    run: frozenset[str] | None = attrs.field(default=None, kw_only=True, converter=_run)
    slots: int = attrs.field(default=64, kw_only=True)
    lanes: tuple[Lane, ...] | None = attrs.field(default=None, kw_only=True, converter=_lanes)
    count: int = attrs.field(default=1, kw_only=True)

    def __attrs_post_init__(self) -> None:
        checks.label(self.name, "name")
        checks.count(self.slots, "slots")
        checks.count(self.count, "count", least=0)
