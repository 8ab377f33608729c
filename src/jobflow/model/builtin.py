"""What the engine lends to a built-in handler that must not repeat its effects."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar, TypeVarTuple

from jobflow.protocols.store import Store

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Step(Protocol):
    """The attempt in progress, for one call of such a handler. Calls are told apart by their order."""

    @property
    def store(self) -> Store: ...

    @property
    def checkpoint(self) -> Any:
        """What this call saved last, in any attempt, or None. It lasts until the step has succeeded."""

    async def save(self, checkpoint: Any) -> None:
        """Commit a JSON value, or raise `StateError` if this attempt is no longer the valid one."""

    async def patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeat a call for as long as the store is unavailable, which is to cost no attempt."""

    async def run_sync(self, function: Callable[[*Args], T], *args: *Args) -> T: ...
