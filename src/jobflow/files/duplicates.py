"""Recognising content that a job has had before.

A note for each content names the item that has it. The note is written before that item is recorded, and
counts only while the record does, so a crash between the two hides no file.
"""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence

import attrs

from jobflow.core.context import Context
from jobflow.core.filesystem import FileSystem
from jobflow.core.history import read_history
from jobflow.core.parcel import Parcel, Piece
from jobflow.core.poller import Found
from jobflow.core.store import Note, Record
from jobflow.files.listing import content_hash

logger = logging.getLogger(__name__)

#: How often, in seconds, the notes of pruned records are deleted.
TIDY_INTERVAL = 86_400
_TIDIED = "tidied"
_PAGE = 500


class Duplicates:
    def __init__(
        self, context: Context, filesystem: FileSystem, path_of: Callable[[Parcel, Piece], str]
    ) -> None:
        self._context = context
        self._filesystem = filesystem
        self._path_of = path_of
        self._scope = f"content:{context.job.name}"

    async def mark(self, found: Sequence[Found]) -> Sequence[Found]:
        """The same items, with `duplicate` set on those whose content an earlier one has."""
        if not found:
            return found
        context, store = self._context, self._context.store
        hashes = await context.run_sync(lambda: [self._hash(each) for each in found])
        notes = {note.name: note for note in await store.notes(self._scope, [_TIDIED, *filter(None, hashes)])}
        tidied = notes.pop(_TIDIED, Note(self._scope, _TIDIED, ""))
        records = await store.get([note.value for note in notes.values()])
        holders = {name: note.value for name, note in notes.items() if _holds(records.get(note.value))}

        marked, changes = [], []
        for each, content in zip(found, hashes, strict=True):
            if content is not None and each.id is not None:
                if content not in holders:
                    holders[content] = each.id
                    note = notes.get(content, Note(self._scope, content, ""))
                    changes.append(note.changed_to(each.id))
                elif holders[content] != each.id:
                    each = attrs.evolve(each, duplicate=f"it is a duplicate of item {holders[content]}")
            marked.append(each)

        now = context.clock.time()
        if abs(now - float(tidied.value or math.inf)) >= TIDY_INTERVAL:
            await self._tidy(keep={_TIDIED, *holders})
            changes.append(tidied.changed_to(str(now)))
        if changes:
            await store.write_notes(changes, now)
        return marked

    async def _tidy(self, keep: set[str]) -> None:
        store = self._context.store
        notes = await store.notes(self._scope)
        for start in range(0, len(notes), _PAGE):
            page = [note for note in notes[start : start + _PAGE] if note.name not in keep]
            records = await store.get([note.value for note in page])
            if spent := [note for note in page if note.value not in records]:
                await store.delete_notes(spent)

    def _hash(self, found: Found) -> str | None:
        """One hash for all of an item's inputs. None if that cannot be had: then the item is simply run."""
        if found.parcel is None or found.failure is not None:
            return None
        hashes = []
        for piece in found.parcel.inputs:
            path = self._path_of(found.parcel, piece)
            try:
                hashes.append(content_hash(self._filesystem, path))
                entry = self._filesystem.stat(path)
            except OSError as error:
                logger.warning("Cannot tell whether %r is a duplicate: %r", piece.name, error)
                return None
            if entry is None or entry.fingerprint != piece.fingerprint:
                return None
        return hashlib.sha256(b"".join(sorted(hashes))).hexdigest() if hashes else None


def _holds(record: Record | None) -> bool:
    """Whether an item has dealt with the content that it arrived with, or still may."""
    if record is None or record.state in ("failed", "cancelled") or record.failed_in is not None:
        return False
    return all(happening.what != "started over" for happening in read_history(record.history))
