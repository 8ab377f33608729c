"""Users' own classes, and values such as `Decimal`, in JSON's types."""

import json
import os
from collections.abc import Mapping, Set
from datetime import date, time, timedelta
from enum import Enum
from typing import Any

from jobflow.values.models import fields_of
from jobflow.values.passwords import short_repr


def unstructure(value: Any) -> Any:
    """A value that is none of JSON's, in JSON's types. Raises `TypeError` if it has no such form."""
    from decimal import Decimal
    from uuid import UUID

    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, Decimal | UUID):
        return str(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if (names := fields_of(type(value))) is None:
        raise TypeError(f"{short_repr(value)} is a {type(value).__name__}")
    if serializer := getattr(type(value), "__pydantic_serializer__", None):
        return serializer.to_python(value, mode="json", by_alias=False, round_trip=True)
    return {name: plain(getattr(value, name)) for name in names}


def plain(value: Any) -> Any:
    """Any value. Inside a class, sets and all kinds of key are allowed, since annotations bring them back."""
    if isinstance(value, Mapping):
        return {_key(plain(key)): plain(member) for key, member in value.items()}
    if isinstance(value, Set | list | tuple):
        return list(map(plain, sorted(value, key=repr) if isinstance(value, Set) else value))
    return value if isinstance(value, str | int | float | None) else unstructure(value)


def _key(key: object) -> str:
    return key if isinstance(key, str) else json.dumps(key)
