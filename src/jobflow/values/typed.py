"""An item's data as an instance of a user's class."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from jobflow.values.errors import ConfigError
from jobflow.values.models import fields_of
from jobflow.values.passwords import short_repr
from jobflow.values.plain import plain, unstructure

T = TypeVar("T")

_MOST_NAMED = 5


def read_data(text: str, model: type[T]) -> T:
    """An item's JSON as an instance of a class. The error names each field that does not fit."""
    from jobflow.values.structuring import converter, misfits

    try:
        return converter().structure(json.loads(text), model)
    except Exception as error:
        found = list(misfits(error, "data"))
        more = f"; and {len(found) - _MOST_NAMED:,} more" if len(found) > _MOST_NAMED else ""
        raise ConfigError(
            f"The data does not fit {model.__name__}: {'; '.join(found[:_MOST_NAMED])}{more}."
        ) from None


def stored_form(value: object) -> Any:
    """`unstructure`, but raises `ValueError` for an instance that its class would read back changed."""
    form, back = unstructure(value), value
    if fields_of(type(value)):
        with suppress(ConfigError):  # a job that asks for this class will say so
            back = read_data(json.dumps(form), type(value))
    for path, changed in () if back is value else _changes(value, back, type(value).__name__):
        raise ValueError(f"{path} would be read back as {short_repr(changed)}")
    return form


def _changes(given: Any, back: Any, path: str) -> Iterator[tuple[str, object]]:
    if (names := fields_of(type(given))) and type(given) is type(back):
        for name in names:
            yield from _changes(getattr(given, name), getattr(back, name), f"{path}.{name}")
    elif isinstance(given, Mapping) and isinstance(back, Mapping) and given.keys() == back.keys():
        for key in given:
            yield from _changes(given[key], back[key], f"{path}[{key!r}]")
    elif isinstance(given, list | tuple) and isinstance(back, list | tuple) and len(given) == len(back):
        for index, pair in enumerate(zip(given, back, strict=True)):
            yield from _changes(*pair, f"{path}[{index}]")
    elif given != back and not _is_other_spelling(given, back):
        yield path, back


def _is_other_spelling(given: object, back: object) -> bool:
    """As with 1.5 for a `Decimal`, or a date in a field of any type. An instance of another class is not."""
    if fields_of(type(back)):
        return isinstance(given, Mapping)
    with suppress(TypeError):
        return str(plain(given)) == str(plain(back))
    return False
