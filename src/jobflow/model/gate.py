"""A job's gate: what all engines share to keep its rate, its pauses and its breaker."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from jobflow.model.reports import Wait
from jobflow.protocols.clock import ROUNDING
from jobflow.values.rates import Rate, rate_of

#: A start counts for this much more than the rate's span, up to a second, since calls differ in their delay.
MARGIN = 0.02
#: The most times that a gate tells apart. Beyond it they are rounded up.
_RESOLUTION = 200


class Gate(NamedTuple):
    """Each method gives the gate to store in its place."""

    at: float = 0  # when it was written
    starts: tuple[tuple[float, int], ...] = ()  # until when so many attempts count against the rate, in order
    paused_until: float = 0
    reason: str = ""  # of the pause, or the breaker's last error
    opened_at: float | None = None  # while the breaker is open
    failing: Mapping[str, int] = {}  # the items that have failed since any succeeded, with the retries spent
    failing_grew_at: float = 0
    excused: Mapping[str, int] = {}  # those of them that turned out to have met an outage

    def room(self, rate: Rate, now: float) -> int:
        return int(rate.number) - sum(count for until, count in self.starts if until > now + ROUNDING)

    def counting(self, rate: Rate, started: float, count: int, now: float) -> "Gate":
        """With more attempts that start at a time, or with fewer."""
        until = started + rate.span + min(1, MARGIN * rate.span)
        if rate.number > _RESOLUTION:
            until += -until % (rate.span / _RESOLUTION)
        starts = Counter(dict(self.starts)) + Counter({until: count})
        return self._replace(starts=tuple(sorted(each for each in starts.items() if each[0] > now)))

    def paused(self, until: float, reason: str) -> "Gate":
        return self if until <= self.paused_until else self._replace(paused_until=until, reason=reason)

    def set_back(self, now: float) -> "Gate":
        """For a clock that has been set back since it was written."""
        step = self.at - now
        return self._replace(
            starts=tuple((until - step, count) for until, count in self.starts),
            paused_until=self.paused_until - step,
            opened_at=self.opened_at and self.opened_at - step,
            failing_grew_at=self.failing_grew_at - step,
        )

    def wait(self, job: str, rate: str | None, now: float) -> Wait | None:
        """Why it lets no item through, and until when."""
        if self.paused_until > now + ROUNDING:
            if self.opened_at is not None:
                return Wait(
                    "breaker", f"the breaker of {job!r} is open after {self.reason}", self.paused_until, job
                )
            detail = f"a handler has paused {job!r}{f' ({self.reason})' if self.reason else ''}"
            return Wait("paused", detail, self.paused_until, job)
        left = math.inf if rate is None else rate_of(rate).number
        for until, count in reversed(self.starts):
            if (left := left - count) <= 0 and until > now + ROUNDING:
                return Wait("rate", f"{job!r} has reached its rate of {rate}", until, job)
        return None
