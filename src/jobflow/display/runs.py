"""A schedule's next slots."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from jobflow.display.blocks import Block, Table
from jobflow.display.printable import Printable
from jobflow.values import calendar
from jobflow.values.calendar import Zone


class Runs(Printable, list[datetime]):
    """A list of instants in UTC. It prints them on the wall clock of the schedule's zone too."""

    def __init__(self, slots: Iterable[datetime] = (), schedule: object = "", tz: Zone | None = None) -> None:
        super().__init__(slots)
        self._schedule = schedule
        self._tz = tz

    def _blocks(self) -> Iterator[Block]:
        zone = UTC if self._tz is None else calendar.zone(self._tz)
        is_local = any(slot.astimezone(zone).utcoffset() for slot in self)
        yield Table(
            range(len(self)),
            {
                "run": lambda n: n + 1,
                "at": lambda n: f"{self[n].astimezone(zone):%a %Y-%m-%d %H:%M:%S %Z}",
                "in UTC": lambda n: self[n] if is_local else None,
                "after": lambda n: self[n] - self[n - 1] if n else None,
            },
            str(self._schedule),
        )
        if not self:
            yield f"No runs: {self._schedule}"
