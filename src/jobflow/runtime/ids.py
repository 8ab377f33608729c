"""The one source of ids and other random names."""

import os
import time
from collections.abc import Callable
from itertools import count

from jobflow.runtime import environment


def random_hex(size: int) -> str:
    """`size` random bytes, as twice as many hex digits."""
    return (environment.current.get() or os).urandom(size).hex()


def new_ids() -> Callable[[], str]:
    """A source of up to 16 million item ids. They sort by time, which keeps a store's index compact."""
    milliseconds = (environment.current.get() or time).time_ns() // 1_000_000
    prefix, serial = f"{milliseconds:011x}{random_hex(6)}", count()
    return lambda: f"{prefix}{next(serial):06x}"
