"""A cattrs converter that coerces nothing. By default it would read "false" as True, and 2.9 as 2."""

import json
import types
from collections import abc
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from functools import cache
from importlib import import_module
from pathlib import Path, PurePath
from typing import (
    Any,
    Literal,
    NotRequired,
    TypeAlias,
    TypedDict,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)
from uuid import UUID

from cattrs import Converter, override
from cattrs.cols import list_structure_factory, mapping_structure_factory
from cattrs.errors import ClassValidationError, ForbiddenExtraKeysError, IterableValidationError
from cattrs.gen import make_dict_structure_fn, typeddicts

from jobflow.values import calendar
from jobflow.values.models import is_model, is_typed_dict, typed_dict_keys
from jobflow.values.passwords import short_repr
from jobflow.values.plain import plain
from jobflow.values.times import duration

Hook: TypeAlias = Callable[[Any, Any], Any]

_COLLECTIONS: dict[object, Callable[[Any], object]] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **dict.fromkeys([set, abc.MutableSet], set),
    **dict.fromkeys([frozenset, abc.Set], frozenset),
    tuple: tuple,
}


class _MisfitError(ValueError):
    """A value is not of the type that is wanted."""

    def __init__(self, value: object, wanted: Any) -> None:
        name = wanted.__name__ if isinstance(wanted, type) else str(wanted).replace("typing.", "")
        super().__init__(f"{short_repr(value)} is not a valid {name}")


def _only(*allowed: type, make: Callable[[Any], Any] | None = None) -> Hook:
    def hook(value: Any, wanted: Any) -> Any:
        if type(value) is wanted:
            return value
        if type(value) in allowed:
            with suppress(ValueError, ArithmeticError):
                return (make or wanted)(value)
        raise _MisfitError(value, wanted)

    return hook


def _given(kind: type, hook: Hook) -> Hook:
    """A hook that is only for a list, or only for a dict."""

    def checked(value: Any, wanted: Any) -> Any:
        if not isinstance(value, kind):
            raise _MisfitError(value, wanted)
        return hook(value, wanted)

    return checked


def _literal(value: Any, wanted: Any) -> Any:
    for choice in get_args(wanted):
        stored = choice.value if isinstance(choice, Enum) else choice
        if (type(stored), stored) == (type(value), value):
            return choice
    raise _MisfitError(value, wanted)


def _finite(value: object) -> Decimal:
    if not (number := Decimal(str(value))).is_finite():
        raise ValueError(value)
    return number


def _member(value: Any, wanted: Any) -> Any:
    with suppress(ValueError):
        return wanted(value)
    for each in wanted:  # its value may be one that JSON has in another form
        if plain(each.value) == value:
            return each
    raise _MisfitError(value, wanted)


def _is_pydantics(hint: Any) -> bool:
    return hasattr(hint, "__get_pydantic_core_schema__") or hasattr(hint, "__pydantic_validator__")


def _class_of(hint: Any) -> Any:
    return get_origin(hint) or hint


@cache
def converter() -> Converter:
    made = Converter(forbid_extra_keys=True)
    hooks: dict[type, Hook] = {  # each is also for its subclasses, such as enums
        **{exact: _only(exact) for exact in (str, bool, int, bytes, types.NoneType)},
        **{moment: _only(str, make=moment.fromisoformat) for moment in (datetime, date, time)},
        **{from_text: _only(str) for from_text in (UUID, Path, PurePath)},
        Enum: _member,
        float: _only(int, float),
        Decimal: _only(int, float, str, make=_finite),
        timedelta: lambda value, wanted: (
            timedelta(seconds=value)
            if type(value) in (int, float)
            else _only(str, make=duration)(value, wanted)
        ),
        tzinfo: _only(str, make=calendar.zone),
    }
    for wanted, hook in hooks.items():
        made.register_structure_hook(wanted, hook)

    def collection(hint: Any) -> Hook:
        member, *rest = get_args(hint) or (Any, ...)
        if _class_of(hint) is tuple and rest != [...]:
            return _given(list, fixed_tuple)
        as_list = types.GenericAlias(list, member)
        members: Hook = list_structure_factory(as_list, made)  # type: ignore[arg-type]
        return _given(list, lambda value, _: _COLLECTIONS[_class_of(hint)](members(value, as_list)))

    def fixed_tuple(value: list[Any], wanted: Any) -> Any:
        if len(value) != len(get_args(wanted)):
            raise _MisfitError(value, wanted)
        return tuple(map(made.structure, value, get_args(wanted)))

    def mapping(hint: Any) -> Hook:
        key_type, member = get_args(hint) or (Any, Any)
        members: Hook = mapping_structure_factory(types.GenericAlias(dict, (str, member)), made)  # type: ignore[arg-type]
        return _given(dict, lambda value, _: {key(k, key_type): v for k, v in members(value, hint).items()})

    def key(text: str, wanted: Any) -> Any:
        """JSON has only text for keys."""
        with suppress(Exception):
            return made.structure(text, wanted)
        with suppress(Exception):
            return made.structure(json.loads(text), wanted)
        raise _MisfitError(text, wanted)

    def union(value: Any, wanted: Any) -> Any:
        if type(value) in (options := get_args(wanted)):
            return value
        if len(others := [option for option in options if option is not types.NoneType]) == 1:
            return made.structure(value, others[0])
        fitting = []
        for option in others:
            with suppress(Exception):
                fitting.append(made.structure(value, option))
        if not fitting:
            raise _MisfitError(value, wanted)
        for each in fitting:  # a date also reads as a datetime, which is not what was stored
            with suppress(TypeError):
                if plain(each) == value:
                    return each
        return fitting[0]

    def model(hint: Any) -> Hook:
        cls = _class_of(hint)
        if getattr(cls, "__parameters__", ()):
            make = made.gen_structure_typeddict if is_typed_dict(cls) else made.gen_structure_attrs_fromdict
            return _given(dict, make(hint))
        # cattrs resolves neither a quoted name inside an annotation, nor a quoted NotRequired.
        generate: Callable[..., Hook]
        if is_typed_dict(cls):
            keys = {
                name: Any if needed else NotRequired[Any]
                for name, (_, needed) in typed_dict_keys(cls).items()
            }
            generate, shape = typeddicts.make_dict_structure_fn, cast(Any, TypedDict)(cls.__name__, keys)
        else:
            generate, shape = make_dict_structure_fn, cls
        hints = get_type_hints(cls, localns={cls.__name__: cls})
        hooks: dict[str, Any] = {name: override(struct_hook=read_as(each)) for name, each in hints.items()}
        return _given(dict, generate(shape, made, _cattrs_forbid_extra_keys=True, **hooks))

    def read_as(hint: Any) -> Hook:
        return lambda value, _: made.structure(value, hint)

    def by_pydantic(hint: Any) -> Hook:
        adapter = import_module("pydantic").TypeAdapter(hint)
        return lambda value, _: adapter.validate_json(json.dumps(value, default=str), by_name=True)

    made.register_structure_hook_factory(lambda hint: _class_of(hint) in _COLLECTIONS, collection)
    made.register_structure_hook_factory(
        lambda hint: _class_of(hint) in (dict, abc.Mapping, abc.MutableMapping), mapping
    )
    made.register_structure_hook_factory(lambda hint: is_model(_class_of(hint)), model)
    made.register_structure_hook_factory(_is_pydantics, by_pydantic)
    made.register_structure_hook_func(lambda hint: _class_of(hint) in (Union, types.UnionType), union)
    made.register_structure_hook_func(lambda hint: hint is object, lambda value, _: value)
    made.register_structure_hook_func(lambda hint: _class_of(hint) is Literal, _literal)
    return made


def misfits(error: BaseException, path: str) -> Iterator[str]:
    """What an error of the converter says of each field. cattrs's own wording drops a validator's message."""
    if isinstance(error, ClassValidationError | IterableValidationError):
        placed, unplaced = error.group_exceptions()
        for cause, note in placed:
            where = f"{path}.{note.name}" if hasattr(note, "name") else f"{path}[{note.index!r}]"
            yield from [f"{where} is missing"] if type(cause) is KeyError else misfits(cause, where)
        for cause in unplaced:
            yield from misfits(cause, path)
    elif isinstance(error, ForbiddenExtraKeysError):
        yield from (f"{path}.{name:.80} is not one of its fields" for name in sorted(error.extra_fields))
    elif type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        for each in error.errors():
            steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in each["loc"])
            yield f"{path}{''.join(steps)}: {each['msg']}"
    else:
        yield f"{path}: {error.args[0] if error.args else type(error).__name__}"
