"""Our values as JSON."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import attrs


def as_json(value: object) -> str:
    """Instants are in ISO 8601, and durations in seconds. A value may choose its fields with `_plain`."""
    return json.dumps(_plain(value))


def _plain(value: Any) -> Any:
    if hasattr(value, "_plain"):
        value = value._plain()
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    elif attrs.has(type(value)):
        value = attrs.asdict(value, recurse=False)
    if isinstance(value, Mapping):
        return {name: _plain(member) for name, member in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(_plain, value))
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, datetime) else value
