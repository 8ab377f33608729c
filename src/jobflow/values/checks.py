"""Checks shared by the values that users make."""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from types import FunctionType
from typing import Any, Protocol, TypeVar

from jobflow.values.errors import ConfigError, did_you_mean

T = TypeVar("T")

MAX_NAME_LENGTH = 200


class Named(Protocol):
    """A `Job`, for the values that sit below it and only need its name."""

    @property
    def name(self) -> str: ...


def count(value: int, name: str, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(
            f"{name}={value!r} is not allowed. Use a whole number of {least} or more.", setting=name
        )
    return value


def optional_count(value: int | None, name: str) -> int | None:
    return None if value is None else count(value, name)


def flag(value: bool, name: str) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name}={value!r} is not allowed. Use True or False.", setting=name)
    return value


def choice(value: T, name: str, allowed: Collection[str]) -> T:
    if not isinstance(value, str) or value not in allowed:
        options = ", ".join(map(repr, allowed))
        raise ConfigError(
            f"{name}={value!r} is not allowed. Use one of {options}.{did_you_mean(str(value), allowed)}",
            setting=name,
        )
    return value


def instance(value: T, name: str, kind: type, example: str) -> T:
    if not isinstance(value, kind):
        raise ConfigError(
            f"{name}={value!r} is not a {kind.__name__}. Use one such as {example}.", setting=name
        )
    return value


def function(value: T, name: str) -> T:
    if not callable(value):
        raise ConfigError(
            f"{name}={value!r} cannot be called. Pass the function itself, without ().", setting=name
        )
    return value


def label(value: str, name: str) -> str:
    """A name that people choose, for a job, an event or a role."""
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ConfigError(
            f"{name}={value!r} is not a name. Use printable text, such as 'invoices'.", setting=name
        )
    if len(value) > MAX_NAME_LENGTH:
        raise ConfigError(
            f"{name}={value[:40]!r}... is too long. Use at most {MAX_NAME_LENGTH} characters.", setting=name
        )
    return value


def job_name(job: str | Named, name: str = "job") -> str:
    """A job is given as the `Job` or by its name."""
    return label(getattr(job, "name", job), name)  # type: ignore[arg-type]


def is_error_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _flags(target: Callable[..., Any]) -> int | None:
    """Those of a function that nothing wraps or marks. They say what `inspect` would, much faster."""
    return target.__code__.co_flags if type(target) is FunctionType and not vars(target) else None


def is_async(target: Callable[..., Any]) -> bool:
    if (flags := _flags(target)) is not None:
        return bool(flags & inspect.CO_COROUTINE)
    return inspect.iscoroutinefunction(target) or inspect.iscoroutinefunction(type(target).__call__)


def is_generator(target: Callable[..., Any]) -> bool:
    if (flags := _flags(target)) is not None:
        return bool(flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR))
    return inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target)


def _accepted_counts(target: Callable[..., Any], name: str, argument: str) -> list[int]:
    if (flags := _flags(target)) is not None and not flags & inspect.CO_VARARGS:
        code = target.__code__
        if code.co_argcount <= 1 and not code.co_kwonlyargcount and not target.__defaults__:
            return [code.co_argcount]
    try:
        signature = inspect.signature(target)
    except ValueError:  # some built-ins do not say
        return [0, 1]
    counts = []
    for number in (0, 1):
        with suppress(TypeError):
            signature.bind(*[None] * number)
            counts.append(number)
    if not counts:
        raise ConfigError(
            f"{name}={function_name(target)}{signature} must take {argument}, or nothing. "
            "Bind other arguments with functools.partial.",
            setting=name,
        )
    return counts


def takes_argument(target: Callable[..., Any], name: str, argument: str) -> bool:
    """Whether a user's function can take the one `argument` on offer. If not, it must take nothing."""
    return 1 in _accepted_counts(target, name, argument)


def needs_argument(target: Callable[..., Any], name: str, argument: str) -> bool:
    """Whether a user's function cannot do without the one `argument` on offer."""
    return 0 not in _accepted_counts(target, name, argument)


def function_name(target: object) -> str:
    target = getattr(target, "func", target)
    return str(getattr(target, "__name__", type(target).__name__))
