"""Single values, through a cattrs converter that coerces nothing."""

from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta, tzinfo
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from jobflow.config.forms import Form
from jobflow.values import calendar
from jobflow.values.errors import ConfigError, did_you_mean
from jobflow.values.times import duration

if TYPE_CHECKING:
    from cattrs import Converter

_TEMPORAL = (datetime, date, time)


def _only(*allowed: type, make: Callable[[Any], Any] | None = None) -> Callable[[Any, Any], Any]:
    def hook(value: Any, wanted: Any) -> Any:
        if type(value) not in allowed:
            raise TypeError(wanted)
        return (make or wanted)(value)

    return hook


@cache
def _converter() -> "Converter":
    from decimal import Decimal
    from uuid import UUID

    from cattrs import Converter

    converter = Converter(forbid_extra_keys=True)
    hooks: dict[type, Callable[[Any, Any], Any]] = {
        **{exact: _only(exact) for exact in (str, bool, int, bytes)},
        float: _only(int, float),
        Decimal: _only(int, float, str, make=lambda value: Decimal(str(value))),
        UUID: _only(str),
        timedelta: _only(int, float, str, make=duration),
        tzinfo: _only(str, make=calendar.zone),
    }
    for temporal in _TEMPORAL:
        hooks[temporal] = lambda value, wanted: (
            value if type(value) is wanted else wanted.fromisoformat(value)
        )
    for wanted, hook in hooks.items():
        converter.register_structure_hook(wanted, hook)

    def list_of(value: Any, wanted: Any) -> list[Any]:
        """Read a list inside a TypedDict. By default cattrs would take "abc" as three letters."""
        return [converter.structure(member, get_args(wanted)[0]) for member in _only(list)(value, list)]

    converter.register_structure_hook_func(lambda hint: _class_of(hint) is list, list_of)
    return converter


def read_scalar(value: object, form: Form) -> Any:
    """The value as the first of the form's types that fits it."""
    if type(value) in form.scalars:
        return value
    if isinstance(value, _TEMPORAL) and form.takes_text and any(t in form.scalars for t in _TEMPORAL):
        return value.isoformat()  # as in a stored definition, so that `date | str` takes a datetime too
    if isinstance(value, str) and form.scalars == [timedelta]:
        return duration(value)  # called directly, since its errors say more than the one below
    for wanted in form.scalars:
        if isinstance(value, list) or not issubclass(_class_of(wanted), tuple):
            with suppress(Exception):
                return _converter().structure(value, wanted)
    choices = [choice for s in form.scalars if get_origin(s) is Literal for choice in get_args(s)]
    nearest = did_you_mean(value, map(str, choices)) if isinstance(value, str) else ""
    raise ConfigError(f"{describe(value)} is not allowed. Use {form}.{nearest}")


def _class_of(hint: Any) -> type:
    origin = get_origin(hint) or hint
    return origin if isinstance(origin, type) else object


def describe(value: object) -> str:
    """A value as the subject of a sentence. A list or a table is not quoted, since it may hold a secret."""
    if isinstance(value, dict | list):
        return "A table" if isinstance(value, dict) else "A list"
    if isinstance(value, str):
        return f"The text {value!r}" if len(value) <= 80 else "A long text"
    return (
        {True: "true", False: "false", None: "null"}[value] if isinstance(value, bool | None) else str(value)
    )
