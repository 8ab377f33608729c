"""Whether to work now: the base class and its combinators."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import datetime
from typing import ClassVar, NoReturn

import attrs

from jobflow.model.context import Context
from jobflow.values.checks import instance, is_async
from jobflow.values.errors import ConfigError


class Condition(ABC):
    """A question about the world. Subclass it and write `holds`; combine with `&`, `|` and `~`."""

    __slots__ = ()

    @property
    def shared(self) -> bool:
        """Whether one answer serves all jobs. It must then be hashable, and ignore `context.job`."""
        return False

    @property
    def follows_items(self) -> bool:
        """Whether the answer depends on the store's items, so that it is asked again when they change."""
        return False

    @property
    def reuse_for(self) -> float:
        """The seconds for which an answer may be used again."""
        return 0

    @abstractmethod
    def holds(self, context: Context) -> bool | Awaitable[bool]:
        """The answer now. It may be async, and a plain method runs in a thread."""

    def changes_at(self, now: datetime) -> datetime | None:
        """When the answer will next change, if that can be known."""
        return None

    def leaves(self) -> Iterator["Condition"]:
        """The parts that are not combinations."""
        yield self

    def __and__(self, other: "Condition") -> "Condition":
        return AllOf((*_parts(self, AllOf), *_parts(other, AllOf)))

    def __or__(self, other: "Condition") -> "Condition":
        return AnyOf((*_parts(self, AnyOf), *_parts(other, AnyOf)))

    def __invert__(self) -> "Condition":
        return self.part if isinstance(self, Not) else Not(self)

    def __bool__(self) -> NoReturn:
        # `a and b` would silently be `b`.
        raise ConfigError(f"'{self}' has no truth value yet. Combine conditions with &, | and ~.")

    def __str__(self) -> str:
        return type(self).__name__


async def answer_of(question: Callable[..., object], context: Context, *arguments: object) -> bool:
    """Call an async function on the event loop, and a plain one in a thread."""
    answer = question(*arguments) if is_async(question) else await context.run_sync(question, *arguments)
    return bool(await answer if inspect.isawaitable(answer) else answer)


def check_condition(value: Condition, name: str = "condition") -> Condition:
    return instance(value, name, Condition, "When(function) or During('8:00', '18:00', tz=...)")


def _conditions(parts: Iterable[Condition]) -> tuple[Condition, ...]:
    return tuple(map(check_condition, parts))


@attrs.frozen
class _Several(Condition):
    """A condition that is made of others."""

    parts: tuple[Condition, ...] = attrs.field(converter=_conditions)
    word: ClassVar[str]

    async def holds(self, context: Context) -> bool:
        decisive = isinstance(self, AnyOf)
        for part in self.parts:
            if await answer_of(part.holds, context, context) == decisive:
                return decisive
        return not decisive

    def leaves(self) -> Iterator[Condition]:
        for part in self.parts:
            yield from part.leaves()

    def __str__(self) -> str:
        return f" {self.word} ".join(f"({p})" if isinstance(p, _Several) else str(p) for p in self.parts)


@attrs.frozen
class AllOf(_Several):
    """`a & b`: holds while all of its parts do."""

    word: ClassVar[str] = "and"


@attrs.frozen
class AnyOf(_Several):
    """`a | b`: holds while any of its parts does."""

    word: ClassVar[str] = "or"


@attrs.frozen
class Not(Condition):
    """`~a`: holds while its part does not."""

    part: Condition = attrs.field(converter=check_condition)

    async def holds(self, context: Context) -> bool:
        return not await answer_of(self.part.holds, context, context)

    def leaves(self) -> Iterator[Condition]:
        return self.part.leaves()

    def __str__(self) -> str:
        return f"not ({self.part})"


def _parts(condition: Condition, kind: type[_Several]) -> tuple[Condition, ...]:
    return condition.parts if isinstance(condition, kind) else (condition,)


def judge(condition: Condition, ask: Callable[[Condition], bool]) -> tuple[bool, Condition]:
    """The answer, and the smallest part that decides it. Asks about no more leaves than it must."""
    if isinstance(condition, Not):
        answer, deciding = judge(condition.part, ask)
        return not answer, ~deciding
    if not isinstance(condition, _Several):
        return ask(condition), condition
    decisive = isinstance(condition, AnyOf)
    for part in condition.parts:
        answer, deciding = judge(part, ask)
        if answer == decisive:
            return answer, deciding
    return not decisive, condition
