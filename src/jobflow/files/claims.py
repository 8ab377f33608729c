"""Which item a name in an archive belongs to.

A user may move a failed file back to the inbox, where it fails again and is filed under the same name, with
the same size, times and inode. Only the store can tell the first item that the file is no longer its own.
A claim is a note. It is made with the plan for a filing, and kept while the file may yet be withdrawn.
"""

import hashlib
from collections.abc import Iterable, Mapping

from jobflow.files.archive import Archive
from jobflow.model.context import Context
from jobflow.model.fileset import FileState
from jobflow.model.notes import CLAIMS
from jobflow.protocols.store import Note, Record

#: While its holder is in one of these states, a name may look free although its file is on the way.
_MOVING = (FileState.PUBLISHING, FileState.RECALLING, FileState.EXPIRING)


class Claims:
    """The claims on some names, as they were read. A note's value is its holder, and then the one before."""

    def __init__(self, notes: Mapping[str, Note], holders: Mapping[str, Record]) -> None:
        self._notes = notes
        self._holders = holders

    @classmethod
    async def read(
        cls, context: Context, archive: Archive, names: Iterable[str], records: Iterable[Record]
    ) -> "Claims":
        keys = {name: _key(archive, name) for name in names}
        stored = (
            {note.name: note for note in await context.store.notes(CLAIMS, keys.values())} if keys else {}
        )
        holders = {record.id: record for record in records}
        if others := {note.value.partition(" ")[0] for note in stored.values()} - holders.keys():
            holders.update(await context.store.get(others))
        return cls({name: stored.get(key) or Note(CLAIMS, key, "") for name, key in keys.items()}, holders)

    def holder(self, name: str) -> str:
        """An item's id, or nothing."""
        return self._notes[name].value.partition(" ")[0]

    def is_moving(self, name: str, besides: Record) -> bool:
        holder = self._holders.get(self.holder(name))
        return holder is not None and holder.id != besides.id and holder.file_state in _MOVING

    def may_return_to(self, name: str, record: Record) -> bool:
        """Whether another item has only planned to take the name over, and may yet find it in use."""
        return self._notes[name].value.endswith(f" {record.id}") and self.is_moving(name, record)

    def taken(self, name: str, record: Record) -> Note:
        return self._notes[name]._replace(value=f"{record.id} {self.holder(name)}".strip())

    def handed_back(self, name: str) -> Note:
        """The claim as it was before its holder took it. Its value is empty if there was none."""
        return self._notes[name]._replace(value=self._notes[name].value.partition(" ")[2])

    def held_by(self, record: Record, names: Iterable[str]) -> list[Note]:
        return [self._notes[name] for name in dict.fromkeys(names) if self.holder(name) == record.id]


def _key(archive: Archive, name: str) -> str:
    """Of one length, since a path may be longer than a store can index."""
    return hashlib.blake2b(f"{archive.id}/{name}".encode(errors="surrogatepass"), digest_size=16).hexdigest()
