"""Any function as a condition."""

import inspect
from collections.abc import Callable
from datetime import timedelta

import attrs

from jobflow.model.condition import Condition, answer_of
from jobflow.model.context import Context
from jobflow.values import checks
from jobflow.values.times import Duration, duration


def _every(value: Duration) -> timedelta:
    return duration(value, "every")


@attrs.frozen
class When(Condition):
    """A condition that holds while a function gives a true value.

    Settings:
        function: A plain or async function that takes nothing, or the `Context`. A plain one runs in a
            thread.
        name: What `status` and `explain` call the condition. Default: the function's name.
        every: An answer is reused for this duration, which suits a slow function. Default: 0.
    """

    function: Callable[..., object]
    name: str = attrs.field(kw_only=True)
    every: timedelta = attrs.field(default=timedelta(0), kw_only=True, converter=_every)
    takes_context: bool = attrs.field(init=False, repr=False)

    @name.default
    def _name(self) -> str:
        return checks.function_name(self.function)

    @takes_context.default
    def _takes_context(self) -> bool:
        return checks.needs_argument(checks.function(self.function, "function"), "function", "the context")

    @property
    def shared(self) -> bool:
        return not self.takes_context

    @property
    def reuse_for(self) -> float:
        return self.every.total_seconds()

    async def holds(self, context: Context) -> bool:
        return await answer_of(self.function, context, *([context] if self.takes_context else []))

    def __hash__(self) -> int:
        # Many lambdas have one name, and a callable object may not be hashable.
        return hash(self.function if inspect.isroutine(self.function) else self.name)

    def __str__(self) -> str:
        return self.name
