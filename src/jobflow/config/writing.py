"""From values to the plain form. What is plain already stays as it is."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, time, timedelta, tzinfo
from enum import Enum
from typing import Any

import attrs

from jobflow.config import surroundings
from jobflow.config.forms import Form, Setting, settings_of, snake_case
from jobflow.config.problems import Place, Problems
from jobflow.config.reading import COMBINATIONS
from jobflow.config.registry import FAMILIES, Registry
from jobflow.model import condition, schedule
from jobflow.model.condition import Condition
from jobflow.model.job import Job
from jobflow.model.retry import RetryPolicy
from jobflow.model.schedule import Between, Schedule, Skipping
from jobflow.values import calendar, checks
from jobflow.values.errors import ConfigError
from jobflow.values.models import is_model
from jobflow.values.times import format_duration

MAX_DEPTH = 50
TOO_DEEP = f"It contains itself, or is nested over {MAX_DEPTH} deep."


class Writer:
    """Turns a job's settings into JSON values, and gathers the errors in `problems`."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.problems = Problems()

    def write(self, value: object, hint: Any, place: Place) -> Any:
        if len(place) > MAX_DEPTH:
            raise RecursionError  # stop altogether: going on could take for ever if a value contains itself
        try:
            return self._write(value, Form(hint), place)
        except ConfigError as error:
            self.problems.add(place, str(error))
            return None

    def _write(self, value: Any, form: Form, place: Place) -> Any:
        if value is None:
            return False if form.false_is_none else None
        if (scalar := _scalar(value)) is not None:
            return scalar
        if isinstance(value, Job):
            return value.name
        if type(value) is dict or (isinstance(value, Mapping) and (form.table or form.plain)):
            return self._table(value, form, place)
        if isinstance(value, list | tuple | set | frozenset):
            hint = form.items or (object if form.opaque else Any)
            members = [self.write(member, hint, (*place, index)) for index, member in enumerate(value)]
            return sorted(members, key=repr) if isinstance(value, set | frozenset) else members
        if form.opaque or not form.plain:
            if (name := self._name_of(value)) is not None:
                is_bare = form.error or (form.function and not (form.takes_text or form.tagged))
                return name if is_bare else {"object": name}
            if isinstance(value, tuple(FAMILIES)):
                return self._kind(value, place)
        cls = value if value in form.classes.values() else type(value)  # `ready=Marker` is `Marker()`
        if cls in form.classes.values() or (is_model(cls) and form.plain and not form.opaque):
            settings = {} if cls is value else self._instance(value, place)
            return {snake_case(cls): settings} if form.tagged else settings
        what = checks.function_name(value) if callable(value) else f"A {type(value).__name__}"
        if form.plain and not form.opaque:
            raise ConfigError(f"{what} cannot be stored. Use dict, list, str, int, float, bool or None.")
        raise ConfigError(f"{what} cannot be stored. Give it a name, with Registry(objects=...) as kinds=.")

    def _name_of(self, value: object) -> str | None:
        name = getattr(value, "__name__", "")
        if surroundings.plain_errors().get(name) is value and name not in self._registry.objects:
            return name
        return self._registry.name_of("objects", value)

    def _table(self, table: Mapping[Any, Any], form: Form, place: Place) -> dict[str, Any]:
        if form.family or form.tagged:
            return {str(name): self._body(name, body, form, place) for name, body in table.items()}
        if form.classes:
            return self.settings(table, settings_of(next(iter(form.classes.values()))), place)
        key_hint, hint = form.table or (Any, object if form.opaque else Any)
        written = {}
        for key, value in table.items():
            if not isinstance(key, str) and key_hint is Any:
                raise ConfigError(f"The key {key!r:.80} would come back as text. Use a str.")
            name = str(self.write(key, key_hint, place))
            written[name] = self.write(value, hint, (*place, name))
        return written

    def _body(self, name: Any, body: object, form: Form, place: Place) -> Any:
        """Write the settings in `{kind: settings}`, which may still hold Python objects."""
        place = (*place, str(name))
        if form.family and (form.family, name) in COMBINATIONS:
            return self.write(body, COMBINATIONS[form.family, name][0], place)
        settings: Mapping[str, Setting] = {}
        with suppress(ConfigError, KeyError):  # an unknown name is reported when the form is read
            settings = settings_of(
                self._registry.find(FAMILIES[form.family], name) if form.family else form.classes[name]
            )
        if type(body) is dict:
            return self.settings(body, settings, place)
        return self.write(body, next((setting.hint for setting in settings.values()), object), place)

    def settings(
        self, given: Mapping[Any, Any], known: Mapping[str, Setting], place: Place
    ) -> dict[str, Any]:
        return {
            str(name): self.write(value, known[name].hint if name in known else object, (*place, str(name)))
            for name, value in given.items()
        }

    def _instance(self, value: object, place: Place, leave_out: str = "") -> dict[str, Any]:
        settings, given = settings_of(type(value)), {}
        for name, setting in settings.items():
            if not hasattr(value, setting.attribute):
                raise ConfigError(
                    f"A {type(value).__name__} cannot be stored, since it does not keep its {name!r}. "
                    "Make it an attrs class, or give its settings as a dict."
                )
            if name != leave_out and not _is_default(held := getattr(value, setting.attribute), setting):
                given[name] = held
        if isinstance(value, RetryPolicy) and value.delays:
            prefix = surroundings.CODE_PREFIX
            given["delays"] = {prefix + k if isinstance(k, str) else k: v for k, v in value.delays.items()}
        return self.settings(given, settings, place)

    def _kind(self, value: Any, place: Place) -> Any:
        if isinstance(value, condition.Not):
            return {"not": self.write(value.part, Condition, (*place, "not"))}
        if isinstance(value, condition.AllOf | condition.AnyOf):
            word = "all" if isinstance(value, condition.AllOf) else "any"
            return {word: self.write(value.parts, list[Condition], (*place, word))}
        if isinstance(value, schedule.AnyOf):
            return {"any": self.write(value.entries, list[Schedule], (*place, "any"))}
        if isinstance(value, Between | Skipping):
            word, inner = snake_case(type(value)), self.write(value.schedule, Schedule, place) or {}
            if inner.keys() & {"object", "skipping", word}:  # limits side by side apply in a fixed order
                inner = {"any": [inner]}
            return inner | {word: self._instance(value, (*place, word), leave_out="schedule")}
        group = next(group for family, group in FAMILIES.items() if isinstance(value, family))
        name = self._registry.name_of(group, type(value))
        if name is None:
            raise ConfigError(
                f"A {type(value).__name__} cannot be stored, since its class has no name. Register it with "
                f"Registry({group}=...) or a jobflow.{group} entry point."
            )
        return {name: self._instance(value, (*place, name))}


def _scalar(value: object) -> object:
    from decimal import Decimal
    from uuid import UUID

    if isinstance(value, Enum):
        return _scalar(value.value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{value} cannot be stored. Use a finite number.")
    if isinstance(value, timedelta) and value < timedelta(0):
        raise ConfigError("A negative duration cannot be stored. Use one of 0 or more.")
    if isinstance(value, tzinfo):
        return name if isinstance(name := calendar.plain_zone(value), str) else None
    spellings: tuple[tuple[Any, Callable[[Any], object]], ...] = (
        (bool, bool),
        (int, int),
        (float, float),
        (str | Decimal | UUID, str),
        (timedelta, format_duration),
        (date | time, lambda moment: moment.isoformat()),
        (os.PathLike, os.fsdecode),
    )
    return next((spell(value) for types, spell in spellings if isinstance(value, types)), None)


def _is_default(value: object, setting: Setting) -> bool:
    default: Any = setting.default
    if setting.required or isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        # A factory may give the engine something else, so only an empty table is left to it.
        return getattr(default, "factory", None) is dict and value == {}
    if setting.converter:
        try:
            default = setting.converter(default)
        except Exception:  # a default that only marks a setting as missing, as that of `tz` does
            return False
    return type(value) is type(default) and value == default
