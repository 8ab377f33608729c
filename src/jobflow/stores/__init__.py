"""The built-in stores, and the values that a `Store` takes and returns."""

from typing import TYPE_CHECKING

from jobflow.protocols.store import (
    SUSPECT_CRASHES,
    Changed,
    Claim,
    Exchange,
    Identity,
    Lease,
    Note,
    NoteChange,
    Record,
    Revision,
    Survey,
    Tally,
    Transition,
    Where,
)
from jobflow.stores.copy import copy_store
from jobflow.stores.sqlite.store import SQLiteStore

if TYPE_CHECKING:
    from jobflow.stores.postgres.store import PostgresStore as PostgresStore

__all__ = [
    "SUSPECT_CRASHES",
    "Changed",
    "Claim",
    "Exchange",
    "Identity",
    "Lease",
    "Note",
    "NoteChange",
    "Record",
    "Revision",
    "SQLiteStore",
    "Survey",
    "Tally",
    "Transition",
    "Where",
    "copy_store",
]


def __getattr__(name: str) -> object:
    # psycopg is optional and slow to import, so `PostgresStore` is left out of `__all__` and loaded on use.
    if name == "PostgresStore":
        from jobflow.stores.postgres.store import PostgresStore

        return PostgresStore
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
