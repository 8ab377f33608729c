"""Storing a message so that a kill at any step neither loses it nor makes it two items.

1. Its files and its data are written to a draft folder, which nothing adopts, and synced.
2. One rename puts that folder in the queue, so whatever recovery finds there is whole.
3. One transaction adds the item and a receipt, which outlives the item's record.

The server hears of it only after that. A message that is fetched again meets its receipt.
"""

import errno
import io
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import attrs

from jobflow.core.data import to_json
from jobflow.core.errors import FolderUnavailableError
from jobflow.core.ids import new_ids, random_hex
from jobflow.core.notes import FOLDERS
from jobflow.core.poller import Found
from jobflow.core.store import Note, NoteChange, Record
from jobflow.files.keeper import QueueKeeper
from jobflow.files.listing import make_folder_and_parents, make_folders, write_text
from jobflow.files.names import OURS, fitted, join, leaf, parent
from jobflow.files.queue import MANIFEST, Manifest, Move, piece_of
from jobflow.files.systems.local import sync_folder

#: The scope of the notes that are named by a message's digest and a job, and hold its item's id.
RECEIPTS = "mail_receipt"
ORIGINAL = "message.eml"


class MailKeeper(QueueKeeper):
    @property
    def _drafts(self) -> str:
        """Below the root. No job's queue has this name, since theirs hold no dot."""
        return join(OURS, fitted(leaf(self.queue.relative), append=".drafts"))

    async def connect(self, *, create: bool) -> None:
        try:
            await super().connect(create=create)
        except FolderUnavailableError:
            # A folder that was there before is a dropped mount, and must not be rebuilt.
            context, root = self._context, self.queue.root
            known = await context.store.notes(FOLDERS, [context.job.name])
            if not create or any(to_json(root.address) in note.value for note in known):
                raise
            await context.run_sync(make_folder_and_parents, root.filesystem, root.path)
            await super().connect(create=create)

    async def recover(self) -> None:
        await self._context.run_sync(self._prepare_folders)
        await super().recover()

    def _prepare_folders(self) -> None:
        filesystem, root = self.queue.filesystem, self.queue.root.path
        for folder in (self.queue.relative, self._drafts):
            make_folders(filesystem, root, folder)
        for folder in (join(root, OURS), root, parent(root)):
            sync_folder(folder)
        drafts = join(root, self._drafts)
        for entry in filesystem.list(drafts):
            # Renamed first: its writer may only be paused, and must not queue what is left of it.
            abandoned = join(drafts, random_hex(12))
            with suppress(FileNotFoundError):
                filesystem.move(join(drafts, entry.name), abandoned)
                shutil.rmtree(abandoned)

    async def has_taken(self, digest: str) -> bool:
        return bool(await self._context.store.notes(RECEIPTS, [self._receipt_name(digest)]))

    async def take(self, data: dict[str, Any], files: Mapping[str, bytes]) -> None:
        """Once this returns, the message is safe and may leave the server."""
        item_id = new_ids()()
        try:
            found = await self._context.run_sync(self._store, item_id, data, files) if files else None
            await self.record([found or Found(data, id=item_id)])
        except BaseException:
            self.queue.untidy = True
            raise

    def _store(self, item_id: str, data: dict[str, Any], files: Mapping[str, bytes]) -> Found | None:
        queue, filesystem = self.queue, self.queue.filesystem
        self.marker.require()
        relative = join(self._drafts, item_id)
        draft, unique = join(queue.root.path, relative), f"{queue.owner}-{item_id}"
        filesystem.make_folder(draft)
        entries = []
        for name, content in files.items():
            filesystem.write(join(draft, name), io.BytesIO(content))
            if (entry := filesystem.stat(join(draft, name))) is None:
                raise FileNotFoundError(errno.ENOENT, "Another engine has cleared the draft", draft)
            entries.append(entry)
        manifest = Manifest([Move(join(relative, entry.name), entry) for entry in entries], data=data)
        write_text(filesystem, join(draft, MANIFEST), to_json(manifest))
        filesystem.move(draft, queue.path_of(unique))
        sync_folder(queue.path)
        return queue.found(unique, [piece_of(entry) for entry in entries], data)

    async def record(self, found: Sequence[Found]) -> None:
        """Record new and recovered messages alike."""
        try:
            for each in found:
                if each.data is None:  # a stray file, such as one that a late handler wrote
                    await super().record([each])
                else:
                    await self._record_message(each)
        except BaseException:
            self.queue.untidy = True
            raise

    async def _record_message(self, found: Found) -> None:
        context, data = self._context, found.data
        assert found.id is not None
        parcel = found.parcel and found.parcel._replace(unsettled_since=None)  # it is whole, even if adopted
        found, name = attrs.evolve(found, parcel=parcel), self._receipt_name(data["sha256"])
        if data["damage"]:
            # Only the engine can route a failure. Until the receipt follows, the key refuses a repeat.
            await super().record([attrs.evolve(found, key=data["sha256"], failure=data["damage"])])
        records = [] if data["damage"] else [self._record_of(found)]
        change = NoteChange(Note(RECEIPTS, name, str(found.id)), records)
        if any(await context.store.write_notes([change], context.clock.time())) or not (records and parcel):
            return
        [receipt] = await context.store.notes(RECEIPTS, [name])
        if receipt.value == found.id:
            return
        sent = {ORIGINAL, *(attachment["name"] for attachment in data["attachments"])}
        if all(piece.name in sent for piece in parcel.pieces):
            await context.run_sync(self.queue.drop_copy, parcel)  # another engine's copy was recorded first
        else:
            await super().record([found])

    def _record_of(self, found: Found) -> Record:
        custody = self._custody
        return self._context.record_of(attrs.evolve(found, priority=custody.priority, tags=custody.tags))

    def _receipt_name(self, digest: str) -> str:
        return f"{digest} {self._context.job.name}"
