"""Single values, through a cattrs converter that coerces nothing."""

from contextlib import suppress
from datetime import date, datetime, time, timedelta
from typing import Any, Literal, get_args, get_origin

from jobflow.config.forms import Form
from jobflow.config.problems import abridged
from jobflow.values.errors import ConfigError, did_you_mean
from jobflow.values.times import duration

_TEMPORAL = (datetime, date, time)


def read_scalar(value: object, form: Form) -> Any:
    """The value as the first of the form's types that fits it."""
    from jobflow.values.structuring import converter  # only now, since cattrs is slow to import

    if type(value) in form.scalars:
        return value
    if isinstance(value, _TEMPORAL) and form.takes_text and any(t in form.scalars for t in _TEMPORAL):
        return value.isoformat()  # as in a stored definition, so that `date | str` takes a datetime too
    if isinstance(value, str) and form.scalars == [timedelta]:
        return duration(value)  # called directly, since its errors say more than the one below
    for wanted in form.scalars:
        if wanted is timedelta and type(value) in (int, float):
            return duration(value)  # type: ignore[arg-type]  # which may not be negative
        if isinstance(value, list) or not issubclass(_class_of(wanted), tuple):
            with suppress(Exception):
                return converter().structure(value, wanted)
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
        return f"The text {value!r}" if abridged(value) == value else "A long text"
    return (
        {True: "true", False: "false", None: "null"}[value] if isinstance(value, bool | None) else str(value)
    )
