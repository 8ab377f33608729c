"""Calling a class with settings that were read, and learning of every error instead of the first."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from jobflow.config.forms import Setting
from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError


class Gap(Enum):
    """Takes the place of a value that could not be made, so that reading can go on."""

    WRONG = "an error has been noted"
    UNKNOWN = "it needs an environment variable that only the engine has"


def gap_among(values: Collection[object]) -> Gap | None:
    return next((gap for gap in Gap if any(value is gap for value in values)), None)


def _message(error: Exception, origin: str) -> str:
    if isinstance(error, ConfigError):
        return str(error)
    if not origin and hasattr(error, "errors"):  # pydantic's
        return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    # Validators raise these. Those of attrs put the field and the value in further arguments.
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

    A class stops at its first error. To find the others, a setting that is wrong in itself is left out and
    the class is called again.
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
        try:
            made = _call(target, settings, good)
        except Exception as error:
            if culprit := _wrong_in_itself(error, settings, good):
                values[culprit] = report(culprit, _message(error, origin))
            elif len(good) < len(values):
                break  # the error may only be that the class misses a setting that was left out
            else:
                return report(_only_obstacle(target, settings, good), _message(error, origin))
        else:
            return gap_among(values.values()) or made
    return gap_among(values.values())


def _wrong_in_itself(
    error: Exception, settings: Mapping[str, Setting], values: Mapping[str, Any]
) -> str | None:
    """The setting that the error carries, or whose attrs validator raises the same error when run alone."""
    if isinstance(error, ConfigError) and error.setting in values:
        return error.setting
    for name, value in values.items():
        convert, validate = settings[name].converter, settings[name].validator
        try:
            if validate:
                validate(convert(value) if convert else value)
        except Exception as alone:
            if (type(alone), alone.args) == (type(error), error.args):
                return name
    return None


def _only_obstacle(
    target: Callable[..., Any], settings: Mapping[str, Setting], values: Mapping[str, Any]
) -> str | None:
    """The optional setting without which the class accepts the rest, if there is exactly one."""
    obstacles = []
    for name in values:
        if not settings[name].required:
            with suppress(Exception):
                _call(target, settings, {other: value for other, value in values.items() if other != name})
                obstacles.append(name)
    return obstacles[0] if len(obstacles) == 1 else None


def _call(target: Callable[..., Any], settings: Mapping[str, Setting], values: Mapping[str, Any]) -> Any:
    keywords, positional = dict(values), []
    if spread := next((name for name in values if settings[name].spread), None):
        names = list(settings)
        positional = [keywords.pop(name, settings[name].default) for name in names[: names.index(spread)]]
        positional += keywords.pop(spread)
    return target(*positional, **keywords)
