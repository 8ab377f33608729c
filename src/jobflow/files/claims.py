"""Which item a name in an archive belongs to.

A user may move a failed file back to the inbox, where it fails again and is filed under the same name, with
the same size, times and inode. Only the store can tell the first item that the file is no longer its own.
A claim is a note. It is made with the plan for a filing, and kept while the file may yet be withdrawn.
"""

import hashlib
from collections.abc import Iterable, Mapping

from jobflow.files.archive import Archive
from jobflow.model.fileset import FileState
from jobflow.model.filestore import FileContext
from jobflow.protocols.store import Note, Record
from jobflow.state.codec import Stored
from jobflow.state.scopes import CLAIMS, NameClaim

#: While its holder is in one of these states, a name may look free although its file is on the way.
_MOVING = (FileState.PUBLISHING, FileState.RECALLING, FileState.EXPIRING)


class Claims:
    """The claims on some names, as they were read, with the records of their holders."""

    def __init__(self, claims: Mapping[str, Stored[NameClaim]], holders: Mapping[str, Record]) -> None:
        self._claims = claims
        self._holders = holders

    @classmethod
    async def read(
        cls, context: FileContext, archive: Archive, names: Iterable[str], records: Iterable[Record]
    ) -> "Claims":
        archive_id = archive.id
        keys = {name: _key(archive_id, name) for name in names}
        stored = await CLAIMS.read_each(context.store, keys.values())
        holders = {record.id: record for record in records}
        if others := {claim.value.holder for claim in stored.values()} - holders.keys() - {""}:
            holders.update(await context.store.get(others))
        return cls({name: stored[key] for name, key in keys.items()}, holders)

    def holder(self, name: str) -> str:
        """An item's id, or nothing."""
        return self._claims[name].value.holder

    def previous(self, name: str) -> str:
        return self._claims[name].value.previous

    def is_moving(self, name: str, besides: Record) -> bool:
        holder = self._holders.get(self.holder(name))
        return holder is not None and holder.id != besides.id and holder.file_state in _MOVING

    def may_return_to(self, name: str, record: Record) -> bool:
        """Whether another item has only planned to take the name over, and may yet find it in use."""
        return self.previous(name) == record.id and self.is_moving(name, record)

    def taken(self, name: str, record: Record) -> Note:
        return self._claims[name].replaced_by(NameClaim(record.id, self.holder(name)))

    def handed_back(self, name: str) -> Note:
        return self._claims[name].replaced_by(NameClaim(self.previous(name)))

    def held_by(self, record: Record, names: Iterable[str]) -> list[Note]:
        """The notes to delete, for a record to give up these names."""
        return [self._claims[n].to_delete() for n in dict.fromkeys(names) if self.holder(n) == record.id]


def _key(archive_id: str, name: str) -> str:
    """Of one length, since a path may be longer than a store can index."""
    return hashlib.blake2b(f"{archive_id}/{name}".encode(errors="surrogatepass"), digest_size=16).hexdigest()
