"""What an item may carry: JSON data, tags, a key and a priority."""

import json
from collections.abc import Mapping
from math import isfinite
from typing import NamedTuple, TypeAlias

from jobflow.values.errors import ConfigError
from jobflow.values.passwords import short_repr, without_passwords
from jobflow.values.plain import unstructure
from jobflow.values.typed import stored_form

Tag: TypeAlias = str | int | bool

MAX_DATA_BYTES = 1024 * 1024
MAX_DATA_DEPTH = 100
MAX_KEY_BYTES = 1024
MAX_TAGS = 100
MAX_TAG_LENGTH = 500
NO_DATA = "null"
NO_TAGS = "{}"

# ASCII, so that NUL and the lone surrogates of undecodable file names fit any database.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=unstructure).encode


class _NotJsonError(Exception):
    """A value that JSON cannot hold. `place` is the path to it within an item's data."""

    place = ""


def encode_data(data: object) -> str:
    """Give data as JSON text. Refuses what neither JSON nor a class in `Job(data=)` could bring back."""
    if data is None:
        return NO_DATA
    try:
        fits = _room_after(data, MAX_DATA_BYTES, 0) >= 0
    except _NotJsonError as error:
        place = error.place if len(error.place) < 120 else error.place[:120] + "..."
        raise ConfigError(
            f"data{place} is not JSON: {error}. Use dict, list, str, int, float, bool, None, Decimal, "
            "a date, a UUID, a Path, an enum, or a dataclass or the like that holds those."
        ) from None
    if not fits or len(text := to_json(data)) > MAX_DATA_BYTES:
        raise ConfigError(
            "data is over the size limit of 1 MiB as JSON. Keep it in a file and pass its name."
        )
    return text


def _room_after(value: object, room: int, depth: int) -> int:
    """Check a value, stopping as soon as it cannot fit, so that huge data is refused quickly."""
    if isinstance(value, str):
        return room - len(value) - 2
    if isinstance(value, int):
        if value.bit_length() > 10_000:
            raise _NotJsonError("the number has too many digits")
        return room - 1
    if value is None or (isinstance(value, float) and isfinite(value)):
        return room - 1
    if depth >= MAX_DATA_DEPTH:
        raise _NotJsonError(f"it contains itself or is nested over {MAX_DATA_DEPTH} deep")
    if not isinstance(value, dict | list | tuple):
        try:
            return _room_after(stored_form(value), room, depth)
        except RecursionError:
            raise _NotJsonError("it contains itself") from None
        except (TypeError, ValueError) as error:
            raise _NotJsonError(error) from None
    named = isinstance(value, dict)
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        if named and not isinstance(key, str):
            raise _NotJsonError(f"the key {short_repr(key)} is not a string")
        try:
            room = _room_after(member, room - 1, depth + 1)
        except _NotJsonError as error:
            error.place = f"[{key!r}]{error.place}"
            raise
        if room < 0:
            break
    return room


def fields_that_differ(value: NamedTuple) -> dict[str, object]:
    """The fields of a named tuple, apart from those at their defaults."""
    defaults, fields = value._field_defaults, zip(value._fields, value, strict=True)
    return {name: held for name, held in fields if name not in defaults or held != defaults[name]}


def check_tag(name: object, value: object) -> None:
    for part in (name, value):
        if isinstance(part, str) and (len(part) > MAX_TAG_LENGTH or storable(part) != part):
            raise ConfigError(
                f"The tag {short_repr(name)} cannot hold {short_repr(part)}. "
                f"Use valid text of at most {MAX_TAG_LENGTH} characters."
            )
    if not isinstance(name, str) or not (
        isinstance(value, str) or (isinstance(value, int) and value.bit_length() < 64)
    ):
        raise ConfigError(
            f"The tag {short_repr(name)}: {short_repr(value)} is not allowed. "
            "Name a tag with a str, and give it a str, a 64-bit int or a bool."
        )


def encode_tags(tags: Mapping[str, Tag] | None) -> str:
    if tags is not None and (not isinstance(tags, Mapping) or len(tags) > MAX_TAGS):
        raise ConfigError(f"tags={short_repr(tags)} is not allowed. Use a dict of up to {MAX_TAGS} tags.")
    if not tags:
        return NO_TAGS
    for name, value in tags.items():
        check_tag(name, value)
    return to_json(dict(tags))


def encode_key(key: object) -> str:
    """Give a key as text. A key without a stable text form would never match itself, so it is refused."""
    if isinstance(key, tuple):
        text = to_json([encode_key(part) for part in key])
    elif key is not None and (isinstance(key, int | bytes) or type(key).__str__ is not object.__str__):
        text = storable(str(key))
    else:
        raise ConfigError(f"key={short_repr(key)} is not allowed. Use a str, an int, a UUID or a tuple.")
    if len(text.encode()) > MAX_KEY_BYTES:
        raise ConfigError(f"key={short_repr(key)} is over {MAX_KEY_BYTES} bytes. Use a hash of it.")
    return text


def check_priority(priority: int) -> int:
    if isinstance(priority, bool) or not isinstance(priority, int) or abs(priority) >= 2**31:
        raise ConfigError(
            f"priority={priority!r} is not allowed. Use a whole number that fits in 32 bits.",
            setting="priority",
        )
    return priority


def storable(text: str, limit: int | None = None) -> str:
    """Escape what a database or a UTF-8 file refuses, and cut the middle out of text over `limit`."""
    if limit is not None and len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def describe_error(error: BaseException) -> str:
    """An exception's class and message, safe to store."""
    try:
        message = without_passwords(str(error))
    except Exception:
        message = "(its message cannot be printed)"
    return storable(f"{type(error).__name__}: {message}" if message else type(error).__name__, 2000)
