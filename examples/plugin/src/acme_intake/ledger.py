"""A handler kind with a checked configuration."""

import json
from pathlib import Path

import attrs

from jobflow import Item, Kind


@attrs.frozen
class Ledger:
    folder: Path  # in a TOML file, a Path is relative to that file
    name_by: str = "id"


def book(item: Item) -> None:
    config: Ledger = item.config
    config.folder.mkdir(parents=True, exist_ok=True)
    # Named by the row, so an attempt that is repeated writes the same file again.
    entry = config.folder / f"{int(item.data[config.name_by])}.json"
    entry.write_text(json.dumps(item.data), encoding="utf-8")


LEDGER = Kind(book, config=Ledger)
