"""Recognising content that a job has had before.

A note for each content names the item that has it, and is stored with that item. A duplicate is done only
once that item is. Until then it waits, and if the item fails, the duplicate takes its place.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence

from jobflow.files.steps import StepResult
from jobflow.files.systems.streams import content_hash
from jobflow.model import rules
from jobflow.model.fileset import FileRef, FileSet
from jobflow.model.filestore import FileContext
from jobflow.model.history import read_history
from jobflow.protocols.filesystem import FileSystem
from jobflow.protocols.store import Note, Record, Transition
from jobflow.state.codec import Stored
from jobflow.state.scopes import CONTENTS, CONTENTS_TIDIED, ItemId, Moment

logger = logging.getLogger(__name__)

#: How often, in seconds, the notes of pruned records are deleted.
TIDY_INTERVAL = 86_400
_PAGE = 500


class Duplicates:
    """The contents that one job has had."""

    def __init__(
        self, context: FileContext, filesystem: FileSystem, path_of: Callable[[FileSet, FileRef], str]
    ) -> None:
        self._context = context
        self._filesystem = filesystem
        self._path_of = path_of
        self._scope = CONTENTS.of(context.stored_as)

    async def mark(self, records: Sequence[Record]) -> tuple[list[Record], list[Note]]:
        """New records, with the duplicates among them ended or waiting, and the notes to store with them."""
        context, now = self._context, self._context.clock.time()
        hashes = await context.run_sync(lambda: [self._hash(record) for record in records])
        await self._tidy_if_due()
        notes, holders = await self._read(filter(None, hashes))
        marked, changes = [], []
        for record, content in zip(records, hashes, strict=True):
            if content is not None:
                record = record._replace(files=FileSet.of(record)._replace(content=content).encode())
                if content in holders:
                    record = rules.duplicate(record, holders[content], now)
                else:
                    holders[content] = record
                    changes.append(notes[content].replaced_by(ItemId(record.id)))
            marked.append(record)
        return marked, changes

    async def review(self, records: Sequence[Record]) -> list[StepResult]:
        """For duplicates that wait: end those whose original is done, and start those that have none."""
        contents, now = [FileSet.of(record).content or "" for record in records], self._context.clock.time()
        notes, holders = await self._read(contents)
        steps: list[StepResult] = []
        for record, content in zip(records, contents, strict=True):
            if content not in holders or holders[content].id == record.id:
                logger.info(
                    "Item %s runs after all, since the one that it duplicates did not end done", record.id
                )
                holders[content] = record
                started = rules.advanced(record._replace(waits_for=None), "retried", now)
                steps.append(Transition(started, notes=[notes[content].replaced_by(ItemId(record.id))]))
            elif holders[content].state == "done":
                steps.append(Transition(rules.duplicate(record, holders[content], now)))
            else:
                steps.append(None)
        return steps

    async def _read(self, contents: Iterable[str]) -> tuple[dict[str, Stored[ItemId]], dict[str, Record]]:
        """The note of each content, and the item that has it, if one does."""
        store = self._context.store
        notes = await self._scope.read_each(store, list(contents))
        items = {content: note.value.item for content, note in notes.items() if note.value.item}
        records = await store.get(list(items.values()))
        return notes, {content: records[item] for content, item in items.items() if _holds(records.get(item))}

    async def _tidy_if_due(self) -> None:
        store, now = self._context.store, self._context.clock.time()
        tidied = await CONTENTS_TIDIED.get(store, self._context.stored_as)
        if tidied.value.at is not None and abs(now - tidied.value.at) < TIDY_INTERVAL:
            return
        await tidied.write(store, Moment(now), now)
        notes = await store.notes(self._scope.name)
        for start in range(0, len(notes), _PAGE):  # decoded a page at a time, so as not to stall the loop
            page = list(map(self._scope.decode, notes[start : start + _PAGE]))
            records = await store.get([note.value.item for note in page])
            if spent := [note.to_delete() for note in page if note.value.item not in records]:
                await store.delete_notes(spent)

    def _hash(self, record: Record) -> str | None:
        """One hash for all of an item's inputs. None if that cannot be had: then the item is simply run."""
        if record.files is None or record.ended is not None or record.failed_in is not None:
            return None
        files, hashes = FileSet.of(record), []
        for ref in files.inputs:
            path = self._path_of(files, ref)
            try:
                hashes.append(content_hash(self._filesystem, path))
                entry = self._filesystem.stat(path)
            except OSError as error:
                logger.warning("Cannot tell whether %r is a duplicate: %r", ref.name, error)
                return None
            if entry is None or entry.fingerprint != ref.fingerprint:
                return None
        return hashlib.sha256(b"".join(sorted(hashes))).hexdigest() if hashes else None


def _holds(record: Record | None) -> bool:
    """Whether an item has dealt with the content that it arrived with, or still may."""
    if record is None or record.state in ("failed", "cancelled") or record.failed_in is not None:
        return False
    return all(entry.what != "started over" for entry in read_history(record.history))
