"""The seam through which a test takes over what would differ from run to run: ids and thread work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Environment(Protocol):
    """Stands in for the operating system. With a `Clock` and a `seed`, it makes an engine repeatable."""

    def time_ns(self) -> int:
        """The time that goes into ids, in nanoseconds since the epoch."""

    def urandom(self, count: int) -> bytes:
        """The random bytes that go into ids and private file names."""

    async def run_blocking(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Make a call that would otherwise go to a worker thread."""


current: ContextVar[Environment | None] = ContextVar("jobflow environment", default=None)


@contextmanager
def use_environment(environment: Environment) -> Iterator[None]:
    """Have the engines and clients that run inside this block use `environment`."""
    token = current.set(environment)
    try:
        yield
    finally:
        current.reset(token)
