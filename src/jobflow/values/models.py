"""The classes with named fields that users may give for data and configuration."""

import dataclasses
import sys
from typing import Any, NotRequired, Required, TypeVar, get_origin, get_type_hints

import attrs

from jobflow.values.errors import ConfigError

T = TypeVar("T")


def is_typed_dict(cls: object) -> bool:
    """`typing.is_typeddict` does not know the one of typing_extensions."""
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def typed_dict_keys(cls: Any) -> dict[str, tuple[Any, bool]]:
    """Each key's type, and whether it is required. `__required_keys__` is wrong for a quoted annotation."""
    marked = get_type_hints(cls, include_extras=True)
    said: dict[object, bool] = {Required: True, NotRequired: False}
    return {
        name: (hint, said.get(get_origin(marked[name]), name in cls.__required_keys__))
        for name, hint in get_type_hints(cls).items()
    }


def fields_of(cls: Any) -> list[str] | None:
    """The fields that an instance is made from. None for any other class, and for a `TypedDict`."""
    if is_pydantic_model(cls):
        return list(cls.model_fields)
    if attrs.has(cls):
        return [field.name for field in attrs.fields(cls) if field.init]
    return (
        [field.name for field in dataclasses.fields(cls) if field.init]
        if dataclasses.is_dataclass(cls)
        else None
    )


def is_pydantic_model(cls: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(cls, type) and issubclass(cls, pydantic.BaseModel)


def is_model(cls: object) -> bool:
    """Whether it is a class with named fields."""
    cls = get_origin(cls) or cls
    is_record = isinstance(cls, type) and (attrs.has(cls) or dataclasses.is_dataclass(cls))
    return is_record or is_typed_dict(cls) or is_pydantic_model(cls)


def check_model(cls: T, name: str) -> T:
    if cls is not None and not is_model(cls):
        what = f"The class {cls.__name__}" if isinstance(cls, type) else f"A {type(cls).__name__}"
        raise ConfigError(
            f"{what} cannot be {name}=. Pass the class itself: an attrs class, a dataclass, a TypedDict or a "
            "pydantic model.",
            setting=name,
        )
    return cls
