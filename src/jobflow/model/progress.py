"""How far a running attempt says that it has got."""

import math
from typing import NamedTuple

from jobflow.values.data import storable
from jobflow.values.errors import ConfigError


class Progress(NamedTuple):
    """`done` units `of` so many, if that is known, with a `note`."""

    done: float
    of: float | None = None
    note: str | None = None

    @classmethod
    def checked(cls, done: float, of: float | None, note: str | None) -> "Progress":
        for number in (done, 0 if of is None else of):
            if not isinstance(number, int | float) or not math.isfinite(number):
                raise ConfigError(f"progress was given {number!r}. Use numbers, as in progress(3, of=10).")
        return cls(done, of, None if note is None else storable(str(note), 200))

    def __str__(self) -> str:
        count = f"{self.done:,.10g}" if self.of is None else f"{self.done:,.10g} of {self.of:,.10g}"
        return f"{count} ({self.note})" if self.note else count
