"""From the plain form to values. Every error is noted with its place, and reading goes on."""

import json
import math
import operator
import os
import re
from collections.abc import Callable, Mapping
from datetime import date, time
from functools import reduce
from typing import Any

from jobflow.config import surroundings
from jobflow.config.credentials import credentials_in_text, names_a_secret
from jobflow.config.forms import Form, Setting, settings_of
from jobflow.config.making import Gap, gap_among, make
from jobflow.config.problems import Place, Problems, abridged
from jobflow.config.registry import FAMILIES, Registry
from jobflow.config.scalars import describe, read_scalar
from jobflow.model.condition import AllOf, AnyOf, Condition, Not
from jobflow.model.schedule import Schedule
from jobflow.values.errors import ConfigError, closest, did_you_mean

#: Written beside a schedule's kind, and applied in this order.
LIMITS = ("between", "skipping")
_SCHEDULE_TEXTS = {
    'schedule.cron = { expression = ?, tz = "UTC" }, with your zone': r"[\d*]\S*( +\S+){4,5}",
    'schedule.daily = { at = ?, tz = "UTC" }, with your zone': r"\d\d?:\d\d",
    "schedule.every = ?": r"[\d.]+ ?[a-z][\da-z]*",
}


class Placeholder(str):
    """Stands for the text of a variable that is not set here."""


class Reader:
    """Turns TOML or JSON values into the objects that settings take, and gathers the errors in `problems`.

    Relative paths start at `base`. With `stand_in`, an unset environment variable is not an error.
    """

    def __init__(self, registry: Registry, *, base: str | None = None, stand_in: bool = False) -> None:
        self.registry = registry
        self.problems = Problems()
        self.stand_in = stand_in
        self.anchored: dict[Place, str] = {}  # the relative paths that were written, as absolute ones
        self._base = base
        self._unset: list[Place] = []

    def wrong(self, place: Place, message: str) -> Gap:
        self.problems.add(place, message)
        return Gap.WRONG

    def read(self, value: object, hint: Any, place: Place, *, anchor: bool = True) -> Any:
        """The value as the type `hint`, or a `Gap`."""
        try:
            return self._read(value, Form(hint), place, anchor)
        except ConfigError as error:
            return self.wrong(place, str(error))

    def _read(self, value: Any, form: Form, place: Place, anchor: bool) -> Any:
        if (value is None and form.optional) or (value is False and form.false_is_none):
            return None
        reference = form.reference(value)
        if reference == "env":
            return self._variable(surroundings.variable_name(value["env"]), form, place, anchor)
        if reference == "object":
            return self.registry.find("objects", read_scalar(value["object"], Form(str)))
        if isinstance(value, dict):
            if form.family or form.tagged:
                return self._tagged(value, form, place)
            if form.classes:
                return self.instance(next(iter(form.classes.values())), value, place)
            if form.table or form.plain:
                key_hint, value_hint = form.table or (Any, Any)
                return self._table(value, key_hint, value_hint, place)
        if isinstance(value, list) and (form.items is not None or form.plain):
            hint = Any if form.items is None else form.items
            members = [self.read(member, hint, (*place, index)) for index, member in enumerate(value)]
            return gap_among(members) or form.collection(members)
        if isinstance(value, str) and not form.takes_text:
            if form.family and (example := self._example_for(value, form.family)):
                raise ConfigError(f"{abridged(value)!r} names no kind. Write {example}.")
            if form.family or (form.tagged and (value in form.classes or not self._is_function(value, form))):
                return self._tagged({value: {}}, form, place)
            if form.error:
                return surroundings.find_error(value, self.registry)
            if form.function:
                return surroundings.find_function(value, self.registry)
        found = self._scalar(value, form, place, anchor)
        if isinstance(value, str) and self._is_path(form, place) and str(found) != value:
            self.anchored[place] = str(found)
        return found

    def _example_for(self, text: str, family: type) -> str | None:
        """What was most likely meant by text that is not the name of a kind, even misspelt."""
        if closest(text.lower(), self.registry.names(FAMILIES[family]), 0.8):
            return None
        quoted = json.dumps(abridged(text), ensure_ascii=False)
        for form, looks in _SCHEDULE_TEXTS.items() if family is Schedule else ():
            if re.fullmatch(looks, text):
                return form.replace("?", quoted)
        return f"poller.folder = {quoted}" if FAMILIES[family] == "pollers" else None

    def _is_function(self, name: str, form: Form) -> bool:
        return form.function and self.registry.has("objects", name)

    def _is_path(self, form: Form, place: Place) -> bool:
        is_option = "storage_options" in place and any(name in place for name in surroundings.FILE_OPTIONS)
        return form.path is not None or is_option

    def _scalar(self, value: object, form: Form, place: Place, anchor: bool) -> Any:
        if isinstance(value, str) and self._is_path(form, place):
            path = surroundings.anchored(value, self._base if anchor and not form.relative_to_inbox else None)
            return path if form.takes_text or form.path is None else form.path(os.path.expanduser(path))
        if isinstance(value, float) and not math.isfinite(value):
            raise ConfigError(f"{value} is not allowed. Use a finite number.")
        if form.plain:
            return value.isoformat() if isinstance(value, date | time) else value
        return read_scalar(value, form)

    def _variable(self, name: str, form: Form, place: Place, anchor: bool) -> Any:
        if name in os.environ:
            text = os.environ[name]
            for secret in (text, *credentials_in_text(text)):
                self.problems.hide(place, secret)
            try:
                value = surroundings.from_text(text, form)
                if value is False and form.false_is_none:
                    return None
                return self._scalar(value, form, place, anchor)
            except ConfigError as error:
                raise ConfigError(f"The environment variable {name} does not fit. {error}") from None
        if not self.stand_in:
            raise ConfigError(f"The environment variable {name} is not set.")
        self._unset.append(place)
        return Placeholder(f"${name}") if form.takes_text else Gap.UNKNOWN

    def _table(self, table: dict[str, Any], key_hint: Any, value_hint: Any, place: Place) -> Any:
        keys = [self._key(key, Form(key_hint), (*place, key)) for key in table]
        values = [self.read(value, value_hint, (*place, key)) for key, value in table.items()]
        return gap_among([*keys, *values]) or dict(zip(keys, values, strict=True))

    def _key(self, key: str, form: Form, place: Place) -> Any:
        try:
            if form.error:
                return surroundings.find_cause(key, self.registry)
            return self._scalar(surroundings.from_text(key, form), form, (), anchor=False)
        except ConfigError as error:
            return self.wrong(place, str(error))

    def _tagged(self, table: dict[str, Any], form: Form, place: Place) -> Any:
        """A table whose one key names a kind: `{ every = "5m" }`."""
        limits = [name for name in LIMITS if name in table] if form.family is Schedule else []
        names = [name for name in table if name not in limits]
        if len(names) != 1:
            raise ConfigError(self._not_one_kind(names, form))
        made = self._kind(names[0], table[names[0]], form, (*place, names[0]))
        for name in limits:
            if isinstance(made, Gap):  # the schedule is wrong, but its limit can still be checked
                self.arguments(settings_of(getattr(UnknownSchedule(), name)), table[name], (*place, name))
            else:
                made = self.instance(getattr(made, name), table[name], (*place, name))
        return made

    def _not_one_kind(self, names: list[str], form: Form) -> str:
        known = self.registry.names(FAMILIES[form.family]) if form.family else list(form.classes)
        if not names:
            return f"It names no kind. Use one of {', '.join(known)}."
        kinds = [name for name in names if name in known]
        if len(kinds) > 1 and form.family in (Schedule, Condition):
            return f"It names {' and '.join(kinds)}. Give each a table of its own, in a list."
        beside = [name for name in names if name not in kinds[:1]]
        example = (
            f"{kinds[0]} = {{ {beside[0]} = ... }}" if kinds else f"{(known or ['kind'])[0]} = {{ ... }}"
        )
        nearest = "".join(did_you_mean(name, LIMITS) for name in beside) if form.family is Schedule else ""
        return (
            f"It has the keys {', '.join(names)}. Use one key, which names the kind, and put the settings "
            f"inside it: {example}.{nearest}"
        )

    def _kind(self, name: str, body: object, form: Form, place: Place) -> Any:
        if form.family is None:
            if name not in form.classes:
                nearest = did_you_mean(name, form.classes)
                return self.wrong(place, f"There is no such kind. Use {form}.{nearest}")
            return self.instance(form.classes[name], body, place)
        if (form.family, name) in COMBINATIONS:
            hint, combine = COMBINATIONS[form.family, name]
            parts = self.read(body, hint, place)
            if parts == []:
                return self.wrong(place, "The list is empty. Give it one or more entries.")
            return parts if isinstance(parts, Gap) else combine(parts)
        group = FAMILIES[form.family]
        try:
            target = self.registry.find(group, name)
        except ConfigError as error:
            return self.wrong(place[:-1], str(error))
        origin = self.registry.origin(group, name)
        made = self.instance(target, body, place, origin)
        if not isinstance(made, (Gap, form.family)):
            return self.wrong(place, f"{origin} gave a {type(made).__name__}, not a {form.family.__name__}.")
        return made

    def instance(self, target: Callable[..., Any], body: object, place: Place, origin: str = "") -> Any:
        """Call a class with a table of its settings, or with a value for the first of them."""
        settings = settings_of(target)
        values, places = self.arguments(settings, body, place)
        return self.make(target, settings, values, places, place, origin)

    def arguments(
        self, settings: Mapping[str, Setting], body: Any, place: Place
    ) -> tuple[dict[str, Any], dict[str, Place]]:
        first = next(iter(settings), None)
        if body is True and (first is None or bool not in Form(settings[first].hint).scalars):
            body = {}
        if isinstance(body, dict) and Form(object).reference(body) in (None, *settings):
            table, places = body, {name: (*place, name) for name in body}
        elif first is not None:
            table, places = {first: body}, {first: place}
        else:
            self.wrong(place, f"{describe(body)} is not allowed, since it has no settings. Write true.")
            return {}, {}
        anchor = not table.get("filesystem")  # a path on another filesystem is not relative to ours
        values = {
            name: self.read(value, settings[name].hint, places[name], anchor=anchor)
            for name, value in table.items()
            if name in settings
        }
        absent = [name for name in settings if name not in table]
        missing = [name for name in absent if settings[name].required]
        for name in (name for name in table if name not in settings):
            # A required setting that is missing is the likelier aim than one that looks a little like it.
            meant = closest(name.lower(), settings, 0.8) or closest(name.lower(), missing)
            meant = meant or (missing[0] if len(missing) == 1 else closest(name.lower(), settings))
            listed = f" Use {', '.join(settings)}." if settings else ""
            hint = f" Did you mean {meant!r}?" if meant else listed
            self.wrong(places[name], f"There is no such setting.{hint}")
            if meant in absent:
                values[meant] = Gap.WRONG  # so that a misspelt setting is not also reported as missing
        for name in absent:
            if settings[name].required and name not in values:
                values[name] = self.wrong((*place, name), "It is missing, and has no default.")
        return values, places

    def make(
        self,
        target: Callable[..., Any],
        settings: Mapping[str, Setting],
        values: Mapping[str, Any],
        places: Mapping[str, Place],
        place: Place,
        origin: str = "",
    ) -> Any:
        def report(name: str | None, message: str) -> Gap:
            where = places.get(name or "", place)
            # The class may have refused the placeholder of an unset variable, which is not the user's error.
            # Any text passes for a password, so its placeholder is suspected only if it is blamed itself.
            inside = [unset for unset in self._unset if unset[: len(where)] == where]
            if where in inside or not all(map(names_a_secret, inside)):
                return Gap.UNKNOWN
            return self.wrong(where, message)

        return make(target, settings, values, report, origin)


class UnknownSchedule(Schedule):
    """Stands for a schedule that could not be made here."""

    def next_after(self, instant: object) -> None:
        return None

    def ended_by(self, instant: object) -> bool:
        return False

    def __str__(self) -> str:
        return "as the engine's environment says"


#: The keys that combine kinds: the type of what they hold, and what to do with it.
COMBINATIONS: Mapping[tuple[type, str], tuple[Any, Callable[[Any], Any]]] = {
    (Condition, "all"): (list[Condition], AllOf),
    (Condition, "any"): (list[Condition], AnyOf),
    (Condition, "not"): (Condition, Not),
    (Schedule, "any"): (list[Schedule], lambda entries: reduce(operator.or_, entries)),
}
