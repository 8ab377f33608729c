"""The classes with named fields that users may give for data and configuration."""

import dataclasses
import sys
from typing import TypeVar

import attrs

from jobflow.values.errors import ConfigError

T = TypeVar("T")


def is_typed_dict(cls: object) -> bool:
    """`typing.is_typeddict` does not know the one of typing_extensions."""
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def is_pydantic_model(cls: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(cls, type) and issubclass(cls, pydantic.BaseModel)


def is_model(cls: object) -> bool:
    """Whether it is a class with named fields."""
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
