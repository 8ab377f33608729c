"""What may be written for a setting, worked out from the signature of the class that takes it."""

import inspect
import os
import re
import sys
import types
import typing
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from functools import partial
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import attrs

from jobflow.config.registry import FAMILIES
from jobflow.files.destination import Destination
from jobflow.model.job import Job
from jobflow.model.lane import Lane
from jobflow.model.retry import Cause, Exponential, RetryPolicy
from jobflow.values.checks import Named
from jobflow.values.models import is_model, is_pydantic_model, is_typed_dict, typed_dict_keys
from jobflow.values.times import Duration

# The settings whose type in a file differs from the one in their class's signature.
_HINTS: Mapping[tuple[object, str], Any] = {
    (RetryPolicy, "delays"): Mapping[Cause, Duration | Exponential],
    (Job, "data"): Callable[..., object] | None,  # the name of a registered class
    (Lane, "jobs"): list[str],
}
_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection, abc.Container)
_SETS = {set: set, abc.MutableSet: set, frozenset: frozenset, abc.Set: frozenset}
_WORDS: Mapping[object, str] = {
    str: "text in quotes",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    timedelta: "a duration such as '90s'",
    datetime: "a date with a time",
    date: "a date",
    time: "a time of day",
}


class Setting(NamedTuple):
    """One argument of a class or a function."""

    hint: Any
    attribute: str  # where an instance keeps it
    required: bool
    default: object = None
    converter: Callable[[Any], Any] | None = None
    validator: Callable[[Any], object] | None = None  # that of an attrs field, called with no instance
    spread: bool = False  # whether it is *args


def settings_of(target: Any) -> dict[str, Setting]:
    if is_typed_dict(target):
        return {name: Setting(hint, name, needed) for name, (hint, needed) in typed_dict_keys(target).items()}
    if is_pydantic_model(target):
        return {
            (field.validation_alias if isinstance(field.validation_alias, str) else name): Setting(
                field.annotation, name, field.is_required(), field.default
            )
            for name, field in target.model_fields.items()
        }
    fields = {f.alias: f for f in attrs.fields(target)} if attrs.has(target) else {}
    settings = {}
    for name, parameter in inspect.signature(target).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        field, spread = fields.get(name), parameter.kind is parameter.VAR_POSITIONAL
        # For an attrs field with a converter, the signature has the type that the converter takes.
        hint = parameter.annotation
        if hint is parameter.empty:
            hint = field.type if field and field.type else Any
        hint = _HINTS.get(
            (target, name) if isinstance(target, type) else (None, name), _resolved(hint, target)
        )
        settings[name] = Setting(
            hint=types.GenericAlias(list, hint) if spread else hint,
            attribute=field.name if field else name,
            required=parameter.default is parameter.empty,
            default=field.default if field else parameter.default,
            converter=field.converter if field and not isinstance(field.converter, attrs.Converter) else None,
            validator=partial(field.validator, None, field) if field and field.validator else None,
            spread=spread,
        )
    return settings


def _resolved(hint: Any, owner: object) -> Any:
    """A hint with its quoted names looked up. If only a type checker can see them, it takes any object."""
    for source in getattr(owner, "__mro__", [owner]):
        module = sys.modules.get(getattr(source, "__module__", ""))
        holder = types.SimpleNamespace(__annotations__={"hint": hint})
        try:
            return typing.get_type_hints(holder, vars(module) if module else {})["hint"]
        except (NameError, AttributeError, SyntaxError, TypeError):
            continue
    return object


def _options(hint: Any) -> Iterator[Any]:
    if get_origin(hint) in (Union, types.UnionType):
        for option in get_args(hint):
            yield from _options(option)
    elif get_origin(hint) is Annotated:
        yield from _options(get_args(hint)[0])
    elif isinstance(hint, typing.NewType):
        yield from _options(hint.__supertype__)
    elif type(hint).__name__ == "TypeAliasType":
        yield from _options(hint.__value__)
    else:
        yield hint


def _own_kinds(base: type) -> Iterator[type]:
    """The records that derive from a base class in its own package, as the readiness rules do."""
    subclasses: list[type] = type.__subclasses__(base)
    for cls in subclasses:
        is_own = cls.__module__.partition(".")[0] == base.__module__.partition(".")[0]
        # attrs replaces a class to give it slots, and the first one lingers among the subclasses.
        if is_own and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls:
            yield from [cls] if is_model(cls) else ()
            yield from _own_kinds(cls)


def snake_case(cls: type) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()


class Form:
    """The ways to write a value of one type."""

    def __init__(self, hint: Any) -> None:
        self.optional = False
        self.plain = False  # any JSON value
        self.opaque = False  # any object
        self.function = False
        self.error = False  # an exception class
        self.path: type | None = None  # what to give a path as
        self.family: type | None = None
        self.table: tuple[Any, Any] | None = None  # the types of its keys and its values
        self.items: Any = None  # the type of a list's members
        self.collection: type = list
        self.classes: dict[str, type] = {}
        self.tagged = False  # whether a table must say which of the classes it is
        self.scalars: list[Any] = []
        for option in _options(hint):
            self._add(get_origin(option) or option, get_args(option), option)
        self.tagged |= len(self.classes) > 1

    def _add(self, origin: Any, arguments: tuple[Any, ...], option: Any) -> None:
        if origin is types.NoneType:
            self.optional = True
        elif origin in (Any, object):
            self.plain, self.opaque = True, origin is object
        elif origin in FAMILIES:
            self.family = origin
        elif origin is abc.Callable:
            self.function = True
        elif origin is type:
            self.error = True
        elif origin in (os.PathLike, Path, PurePath):
            self.path = Path
        elif origin in (dict, abc.Mapping, abc.MutableMapping):
            self.table = arguments or (Any, Any)
        elif origin in (*_LISTS, *_SETS) or (origin is tuple and arguments[1:] in ((), (...,))):
            item = arguments[0] if arguments else Any
            self.items = item if self.items is None else Union[self.items, item]  # noqa: UP007
            self.collection = tuple if origin is tuple else _SETS.get(origin, list)
        elif is_model(origin):
            self.classes[snake_case(origin)] = origin
        elif isinstance(origin, type) and (kinds := list(_own_kinds(origin))):
            self.classes |= {snake_case(kind): kind for kind in kinds}
            self.tagged = True
        elif origin is not Named:
            self.scalars.append(option)

    @property
    def takes_text(self) -> bool:
        return self.plain or str in self.scalars

    @property
    def false_is_none(self) -> bool:
        """TOML has no null, so `false` stands for it wherever that is not a value itself."""
        return self.optional and not self.plain and bool not in self.scalars

    @property
    def relative_to_inbox(self) -> bool:
        return Destination in self.classes.values()

    def reference(self, value: object) -> Literal["env", "object"] | None:
        """Whether a value is `{ env = ... }` or `{ object = ... }`, and not a table that has such a key."""
        if not isinstance(value, dict) or len(value) != 1:
            return None
        if isinstance(value.get("env"), str) and (self.plain or self.path or self.scalars):
            return "env"
        if "object" in value and not self.table and (self.opaque or not self.plain):
            return None if any("object" in settings_of(cls) for cls in self.classes.values()) else "object"
        return None

    def __str__(self) -> str:
        words: list[str] = []
        for scalar in self.scalars:
            if get_origin(scalar) is Literal:
                words += map(repr, get_args(scalar))
            elif members := getattr(scalar, "__members__", None):
                words += (repr(member.value) for member in members.values())
            elif scalar in _WORDS or not self.takes_text:
                words.append(_WORDS.get(scalar) or f"a {getattr(scalar, '__name__', scalar)}")
        others = {
            "a path in quotes": self.path and not self.takes_text,
            "the name of a registered function": self.function,
            "the name of an exception class": self.error,
            f"a table that names a {snake_case(self.family or object)}": self.family,
            f"a table that names one of {', '.join(self.classes)}": self.tagged,
            "a table": self.table or (self.classes and not self.tagged),
            "a list": self.items is not None,
            "false for none": self.false_is_none,
        }
        words += (text for text, allowed in others.items() if allowed)
        return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
