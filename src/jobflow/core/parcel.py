"""An item's files, as its record describes them."""

import json
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from jobflow.core.data import fields_that_differ, to_json

Shelf: TypeAlias = Literal["done", "failed"]
#: Only inputs are shown to handlers. An extra is a file that a handler wrote beside its input.
Role: TypeAlias = Literal["input", "marker", "reason", "extra"]

#: Text that only an encoded parcel which has to become ready again contains.
UNSETTLED = '"unsettled_since":'


class Piece(NamedTuple):
    """One file. Paths are relative, so that hosts may mount the folder anywhere."""

    name: str  # as it arrived, below the watched folder
    size: int
    fingerprint: str
    identity: str
    role: Role = "input"
    filed_as: str | None = None  # below its shelf


class Parcel(NamedTuple):
    unique: str  # its folder in the queue; empty for files that are left in place
    pieces: tuple[Piece, ...]
    shelf: Shelf | None = None  # where it was filed
    unsettled_since: float | None = None  # set while it has to become ready again
    adopted: bool = False  # found in the queue without a record, and not seen by a step since
    restarts: int = 0  # how often it changed under a handler
    recall_from: str | None = None  # its earlier `unique`, until an operator's retry has fetched it back

    @property
    def tag(self) -> str:
        """The item's id and the number of recalls: no other filing has the same."""
        return self.unique.partition("-")[2]

    @property
    def is_settled(self) -> bool:
        """Whether its files should be where they were put, as they were when they passed readiness."""
        return self.unsettled_since is None and self.recall_from is None and not self.adopted

    @property
    def inputs(self) -> tuple[Piece, ...]:
        return tuple([piece for piece in self.pieces if piece.role == "input"])

    def encode(self) -> str:
        return to_json(fields_that_differ(self))

    @staticmethod
    @lru_cache(maxsize=1024)  # each step reads its parcel several times
    def decode(text: str) -> "Parcel":
        fields = json.loads(text)
        return Parcel(**fields | {"pieces": tuple([Piece(*piece) for piece in fields["pieces"]])})

    def recalled(self) -> "Parcel":
        """The parcel for an operator's retry: bound for a fresh folder, which no late filer can reach."""
        if not self.unique or self.recall_from:
            return self
        base, _, recalls = self.unique.partition(".")
        return self._replace(unique=f"{base}.{int(recalls or 0) + 1}", recall_from=self.unique, restarts=0)
