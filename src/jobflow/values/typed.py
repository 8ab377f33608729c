"""Users' own classes, and values such as `Decimal`, to and from JSON's types.

pydantic is never imported here unless a user's class comes from it.
"""

import dataclasses
import json
import os
import reprlib
from collections.abc import Iterator, Mapping, Set
from datetime import date, time, timedelta
from enum import Enum
from typing import Any, TypeVar

import attrs

from jobflow.values.errors import ConfigError
from jobflow.values.models import is_pydantic_model

T = TypeVar("T")

_MOST_NAMED = 5


def unstructure(value: Any) -> Any:
    """A value that is none of JSON's, in JSON's types. Raises `TypeError` if it has no such form."""
    from decimal import Decimal
    from uuid import UUID

    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Decimal | UUID):
        return str(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if is_pydantic_model(type(value)):
        if any(hasattr(each, "get_secret_value") for each in _leaves(value.model_dump(warnings=False))):
            raise TypeError(f"the {type(value).__name__} holds a secret, which would be stored as stars")
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    if attrs.has(type(value)):
        names = [field.name for field in attrs.fields(type(value)) if field.init]
    elif dataclasses.is_dataclass(type(value)):
        names = [field.name for field in dataclasses.fields(value) if field.init]
    else:
        raise TypeError(f"{reprlib.repr(value)} is a {type(value).__name__}")
    return {name: _field(getattr(value, name)) for name in names}


def _field(value: Any) -> Any:
    """Inside a class, sets and keys of any type are allowed, since its annotations bring them back."""
    if isinstance(value, Mapping):
        return {_key(key): _field(member) for key, member in value.items()}
    if isinstance(value, Set):
        return [_field(member) for member in sorted(value, key=repr)]
    return list(map(_field, value)) if isinstance(value, list | tuple) else value


def _key(key: Any) -> str:
    plain = key if isinstance(key, str | int | float) else unstructure(key)
    return plain if isinstance(plain, str) else json.dumps(plain)


def _leaves(value: Any) -> Iterator[object]:
    if not isinstance(value, dict | list | tuple | Set):
        yield value
        return
    for member in value.values() if isinstance(value, dict) else value:
        yield from _leaves(member)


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
