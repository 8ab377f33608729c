"""Between what people type and what jobflow takes: the search form, and an item's data as fields."""

import json
import re
from collections.abc import Mapping
from datetime import date, datetime, time
from typing import Any, NamedTuple

from fastapi import HTTPException
from pydantic import BaseModel, model_validator

from jobflow import Item, Tag

from .pages import ZONE, as_json


class Search(BaseModel):
    job: str | None = None
    state: str | None = None
    key: str | None = None
    file: str | None = None
    tag: str | None = None
    error: str | None = None
    parent: str | None = None
    since: date | None = None
    until: date | None = None
    after: str | None = None  # the id of the last item of the page before

    @model_validator(mode="before")
    @classmethod
    def without_blanks(cls, typed: dict[str, str]) -> dict[str, str]:
        return {name: text.strip() for name, text in typed.items() if text and text.strip()}

    def query(self) -> dict[str, Any]:
        """For a link to its first page."""
        return self.model_dump(exclude_none=True, exclude={"after"})

    def filters(self) -> dict[str, Any]:
        """For `items`, `count` and `retry_all`, which therefore agree on what matches."""
        return self.model_dump(exclude={"tag", "after"}) | {
            "tags": self.tag and tags_in(self.tag),
            "since": self.since and datetime.combine(self.since, time.min, ZONE),
            "until": self.until and datetime.combine(self.until, time.max, ZONE),
        }


def tags_in(text: str) -> dict[str, list[Tag]]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise HTTPException(422, f"Write a tag as name=value, not as {text!r}.")
    # A form cannot tell 7 from "7", so both are looked for.
    is_typed = re.fullmatch(r"true|false|0|-?[1-9][0-9]{0,14}", value)
    return {name: [value, json.loads(value)] if is_typed else [value]}


class Field(NamedTuple):
    label: str
    value: Any

    @property
    def is_json(self) -> bool:
        return not isinstance(self.value, str | None)

    @property
    def text(self) -> str:
        return as_json(self.value) if self.is_json else self.value or ""

    def read(self, typed: str) -> Any:
        if typed.splitlines() == self.text.splitlines():  # browsers change line ends
            return self.value
        try:
            return json.loads(typed) if self.is_json else typed.replace("\r\n", "\n")
        except (ValueError, RecursionError):
            message = f"{self.label}: {typed!r:.80} is not a JSON value such as {self.text:.80}."
            raise HTTPException(422, message) from None


def fields_of(item: Item) -> list[Field]:
    if isinstance(item.data, dict):
        return [Field(*pair) for pair in item.data.items()]
    return [] if item.data is None else [Field("data", item.data)]


def version_of(item: Item) -> str:
    """Changes when anything but a claim happens to the item."""
    times = [entry.at for entry in item.history if entry.what not in ("claimed", "unclaimed")]
    return f"{len(times)} {max(times, default='')}"


def corrected(item: Item, form: Mapping[str, Any]) -> Any:
    """The item's data, with what was typed into its fields."""
    # A page left open must not overwrite a colleague's correction, or release the item from a later step.
    if form.get("version") != version_of(item):
        raise HTTPException(409, "This item has changed since you opened it. Open it again to see how.")
    values = {
        field.label: field.read(str(form.get(f"field-{index}", field.text)))
        for index, field in enumerate(fields_of(item))
    }
    return values if isinstance(item.data, dict) else values.get("data")
