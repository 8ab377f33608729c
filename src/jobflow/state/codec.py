"""Reading and writing notes as typed values.

A value is a named tuple, stored as a JSON object. A key that this version does not know is ignored, and one
that is missing has its default. A note that cannot be read at all counts as its scope's default, so it
stops no other job, and the next write replaces it. Where the default is not safe, check `Stored.error`.
"""

import json
import logging
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

from jobflow.protocols.store import Note, NoteChange, Record, Store
from jobflow.values.data import describe_error, to_json

logger = logging.getLogger(__name__)

T = TypeVar("T")


@cache
def _hooks(kind: type) -> tuple[Callable[[Any], Any], Callable[[Any, type], Any]]:
    """Functions from a type's values to plain data, and back."""
    from cattrs import Converter, cols  # on first use, since it is slow to import

    converter = Converter(detailed_validation=False)
    converter.register_structure_hook_factory(cols.is_namedtuple, cols.namedtuple_dict_structure_factory)
    converter.register_unstructure_hook_factory(
        cols.is_namedtuple, lambda each: cols.namedtuple_dict_unstructure_factory(each, converter, True)
    )
    return converter.get_unstructure_hook(kind), converter.get_structure_hook(kind)


class Stored(NamedTuple, Generic[T]):
    """A note as it was read. A change to it is accepted only if nobody has changed it since."""

    scope: "Scope[T]"
    name: str
    value: T
    revision: int = 0  # 0 if there is no such note
    error: str | None = None  # why it could not be read

    def replaced_by(self, value: T) -> Note:
        """For a `Transition`."""
        return Note(self.scope.name, self.name, self.scope.encode(value), self.revision)

    def changed_to(self, value: T, records: Sequence[Record] = ()) -> NoteChange:
        """For `Store.write_notes`."""
        return NoteChange(self.replaced_by(value), records)

    def to_delete(self) -> Note:
        return Note(self.scope.name, self.name, "", self.revision)

    async def write(self, store: Store, value: T, now: float) -> "Stored[T] | None":
        """Gives the new note, or None if another writer was first."""
        [note] = await store.write_notes([self.changed_to(value)], now)
        return note and Stored(self.scope, self.name, value, note.revision)


class Scope(Generic[T]):
    """The notes of one kind, each with a value of the type of `default`."""

    def __init__(self, name: str, default: T) -> None:
        self.name = name
        self.default = default
        self._kind: type = type(default)

    def of(self, job: str) -> "Scope[T]":
        """The same kind, in a scope of one job's own."""
        return Scope(f"{self.name}:{job}", self.default)

    def encode(self, value: T) -> str:
        unstructure, _ = _hooks(self._kind)
        return to_json(unstructure(value))

    def decode(self, note: Note) -> Stored[T]:
        _, structure = _hooks(self._kind)
        try:
            if not isinstance(fields := json.loads(note.value), dict):
                raise TypeError("it is not a JSON object")
            return Stored(self, note.name, structure(fields, self._kind), note.revision)
        except Exception as error:
            _warn(self.name, note.name, note.revision, cause := describe_error(error))
            return Stored(self, note.name, self.default, note.revision, cause)

    def absent(self, name: str) -> Stored[T]:
        return Stored(self, name, self.default)

    async def read(
        self, store: Store, names: Collection[str] | None = None, *, after: int = 0
    ) -> list[Stored[T]]:
        """The notes that exist, by revision."""
        return list(map(self.decode, await store.notes(self.name, names, after=after)))

    async def read_each(self, store: Store, names: Collection[str]) -> dict[str, Stored[T]]:
        """A note for each name, whether it exists or not."""
        found = {stored.name: stored for stored in await self.read(store, names)} if names else {}
        return {name: found.get(name) or self.absent(name) for name in names}

    async def get(self, store: Store, name: str) -> Stored[T]:
        return (await self.read_each(store, [name]))[name]

    async def put(self, store: Store, name: str, value: T, now: float) -> Stored[T]:
        """Write a note, whatever it holds by now."""
        while not (written := await (await self.get(store, name)).write(store, value, now)):
            pass
        return written

    async def delete(self, store: Store, name: str) -> None:
        await store.delete_notes([stored.to_delete() for stored in await self.read(store, [name])])


@cache
def _warn(scope: str, name: str, revision: int, cause: str) -> None:
    """Once for each version of a note, though some are read every second."""
    logger.warning("The %r note %r cannot be read: %r", scope, name, cause)
