"""What an item's steps have done that a repeat must know of."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jobflow.protocols.store import Record
from jobflow.values.data import fields_that_differ, to_json


class Journal(NamedTuple):
    """A record's `journal`."""

    parts: int | None = None  # how many its latest split made
    split_in: str | None = None  # the job that made them, until the item has gone on from there
    checkpoints: Mapping[str, dict[str, Any]] = {}  # by job and call: how far a built-in handler has got

    @staticmethod
    def of(record: Record) -> "Journal":
        return Journal() if record.journal is None else Journal(**json.loads(record.journal))

    def encode(self) -> str | None:
        return to_json(fields) if (fields := fields_that_differ(self)) else None


def has_split(record: Record) -> bool:
    """Whether its present step has made parts, so that all it has left to do is to wait for them."""
    return record.journal is not None and Journal.of(record).split_in == record.job


def after_step(record: Record) -> str | None:
    """The journal of an item that leaves its step. That of a failed step stays, for a retry."""
    if record.journal is None:
        return None
    journal = Journal.of(record)
    if record.failed_in is None:
        return Journal(journal.parts).encode()
    others = {job: value for job, value in journal.checkpoints.items() if job != record.job}
    return journal._replace(checkpoints=others).encode()
