"""Calling a class with settings that were read, and learning of every error instead of the first."""

import re
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from typing import Any

from jobflow.config.forms import Setting
from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError


class Gap(Enum):
    """Stands where a value could not be made."""

    WRONG = "an error has been noted"
    UNKNOWN = "it needs an environment variable that only the engine has"


def gap_among(values: Collection[object]) -> Gap | None:
    return next((gap for gap in Gap if any(value is gap for value in values)), None)


def _message(error: Exception, origin: str) -> str:
    if isinstance(error, ConfigError):
        return str(error)
    # What a validator raises. Those of attrs add more arguments.
    if not origin and isinstance(error, ValueError | TypeError) and error.args:
        return str(error.args[0])
    return f"{origin or 'It'} failed: {describe_error(error)}"


def make(
    target: Callable[..., Any],
    settings: Mapping[str, Setting],
    given: Mapping[str, Any],
    report: Callable[[str | None, str], Gap],
    origin: str = "",
) -> Any:
    """The instance, or a `Gap`. `report` gets each error, with the setting that is to blame if one is.

    A class stops at its first error. So a setting that is wrong is left out, and the class is asked again.
    """
    values = dict(given)
    for name, value in given.items():
        if not isinstance(value, Gap) and (convert := settings[name].converter):
            try:
                convert(value)
            except Exception as error:
                values[name] = report(name, _message(error, origin))

    while not any(isinstance(value, Gap) and settings[name].required for name, value in values.items()):
        good = {name: value for name, value in values.items() if not isinstance(value, Gap)}
        left_out = values.keys() - good.keys()
        try:
            made = _call(target, settings, good)
        except Exception as error:
            message = _message(error, origin)
        else:
            return gap_among(values.values()) or made
        if left_out & set(re.findall(r"\w+", message)):
            break  # it misses what was left out
        # Errors start with the setting's name, ours and those of attrs' validators.
        first = re.match(r"'?(\w+)['=\[ ]", message)
        if first is None or first[1] not in good:
            return gap_among([report(None, message), *values.values()])
        values[first[1]] = report(first[1], message)
    return gap_among(values.values())


def _call(target: Callable[..., Any], settings: Mapping[str, Setting], values: Mapping[str, Any]) -> Any:
    keywords, positional = dict(values), []
    if spread := next((name for name in values if settings[name].spread), None):
        names = list(settings)
        positional = [keywords.pop(name, settings[name].default) for name in names[: names.index(spread)]]
        positional += keywords.pop(spread)
    return target(*positional, **keywords)
