"""When a job looks for work: the base class and its combinators."""

from abc import ABC, abstractmethod
from datetime import datetime


class Schedule(ABC):
    """A pure value that says when a job looks for work. Subclass it and write `next_after`."""

    __slots__ = ()

    @abstractmethod
    def next_after(self, instant: datetime) -> datetime | None:
        """The first slot strictly later than `instant`, or None if none follows."""

    @property
    def events(self) -> frozenset[str]:
        """The names of the events that also make a slot."""
        return frozenset()

    def hears(self, event: str, instant: datetime) -> bool:
        """Whether an event signalled at `instant` makes a slot."""
        return event in self.events

    def continuous_at(self, instant: datetime) -> bool:
        """Whether the job's poller looks as often as it may at `instant`, as under `Always`."""
        return False

    @property
    def needs_poller(self) -> bool:
        """Whether any part of this schedule is continuous."""
        return False

    def ended_by(self, instant: datetime) -> bool:
        """Whether nothing can make a slot after `instant`: no time, no event, no continuous looking."""
        return not self.events and not self.needs_poller and self.next_after(instant) is None

    def anchored(self, origin: datetime) -> "Schedule":
        """This schedule for a job that was first seen at `origin`. Intervals count from there."""
        return self

    def __str__(self) -> str:
        # The engine compares this text over restarts, so it must not hold a memory address.
        return type(self).__name__
