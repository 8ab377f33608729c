"""The built-in stores, and the values that a `Store` takes and returns."""

from jobflow.core.store import (
    SUSPECT_CRASHES,
    Claim,
    Exchange,
    Identity,
    Lease,
    Note,
    NoteChange,
    Record,
    Survey,
    Tally,
    Where,
)
from jobflow.stores.sqlite.store import SQLiteStore

__all__ = [
    "SUSPECT_CRASHES",
    "Claim",
    "Exchange",
    "Identity",
    "Lease",
    "Note",
    "NoteChange",
    "Record",
    "SQLiteStore",
    "Survey",
    "Tally",
    "Where",
]
