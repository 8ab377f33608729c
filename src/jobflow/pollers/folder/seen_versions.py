"""Which version of each file a job has had, for folders whose files are left in place.

Each name has a note. New versions go first into one more note, the head, in the transaction that adds their
items, so a crash can neither lose nor repeat one, and of two engines that race only one gets through. The
head is folded into the names' notes before it is next replaced.
"""

import hashlib
import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

from jobflow.model.context import Context
from jobflow.protocols.store import Note, NoteChange, Record, Transition
from jobflow.values.data import to_json

#: A name is forgotten once it has been missing for this many seconds.
FORGET_AFTER = 30 * 86_400
_REVIEW_INTERVAL = 3600
_HEAD = "head"
_PAGE = 500


class Version(NamedTuple):
    files: str
    markers: str = ""
    missing_since: float | None = None

    @classmethod
    def decode(cls, text: str) -> Self:
        return cls(*json.loads(text))


def key_of(text: str) -> str:
    """Of one length, since a path may be longer than a store can index."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


class SeenVersions:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._scope = f"seen:{context.job.name}"
        self._head: Note | None = None  # None while what we hold may be out of date
        self._versions: dict[str, str] = {}  # as stored, which garbage collections pass over
        self._revisions: dict[str, int] = {}
        self._next_review = -math.inf

    def version_of(self, name: str) -> Version | None:
        text = self._versions.get(key_of(name))
        return None if text is None else Version.decode(text)

    async def open(self, *, doubt: bool) -> None:
        """Catch up with the store. With `doubt`, another engine may have polled since we did."""
        store = self._context.store
        if doubt and any(note != self._head for note in await store.notes(self._scope, [_HEAD])):
            self._head = None
        while self._head is None:
            head = await self._context.run_sync(self._load, await store.notes(self._scope))
            unfolded = {
                key: Version(*version)
                for key, version in json.loads(head.value).items()
                if self._revisions.get(key, 0) < head.revision
            }
            if await self._write(unfolded):
                self._head = head

    def _load(self, notes: Sequence[Note]) -> Note:
        """Returns the head."""
        self._versions = {note.name: note.value for note in notes}
        self._revisions = {note.name: note.revision for note in notes}
        return Note(self._scope, _HEAD, self._versions.pop(_HEAD, "{}"), self._revisions.pop(_HEAD, 0))

    async def add(
        self, versions: Mapping[str, Version], records: Sequence[Record], notes: Sequence[Note]
    ) -> bool:
        """Store items together with the versions that they are for, unless another engine came between."""
        assert self._head is not None
        keyed = {key_of(name): version for name, version in versions.items()}
        transition = Transition(added=records, notes=[self._head._replace(value=to_json(keyed)), *notes])
        self._head = None
        [written] = await self._context.store.commit([transition], self._context.clock.time())
        if written is not None and await self._write(keyed):
            self._head = written[0]
        return written is not None

    async def _write(self, versions: Mapping[str, Version]) -> bool:
        changes = [
            NoteChange(Note(self._scope, key, to_json(version), self._revisions.get(key, 0)))
            for key, version in versions.items()
        ]
        if not changes:
            return True
        written = await self._context.store.write_notes(changes, self._context.clock.time())
        for note in filter(None, written):
            self._versions[note.name], self._revisions[note.name] = note.value, note.revision
        return all(written)

    async def review(self, present: Collection[str]) -> None:
        """Now and then, forget the names that have long been missing from complete listings."""
        context, head = self._context, self._head
        if head is None or context.clock.monotonic() < self._next_review:
            return
        changes, forgotten = await context.run_sync(self._compare, present, head, context.clock.time())
        self._head, pending, sound = None, list(changes.items()), True
        for start in range(0, len(pending), _PAGE):
            sound &= await self._write(dict(pending[start : start + _PAGE]))
        for start in range(0, len(forgotten), _PAGE):
            page = forgotten[start : start + _PAGE]
            await context.store.delete_notes([Note(self._scope, k, "", self._revisions[k]) for k in page])
            for key in page:
                del self._versions[key], self._revisions[key]
        self._head = head if sound else None
        self._next_review = context.clock.monotonic() + _REVIEW_INTERVAL

    def _compare(
        self, present: Collection[str], head: Note, now: float
    ) -> tuple[dict[str, Version], list[str]]:
        """The versions whose names have gone or come back, and the keys of those to forget."""
        keys, latest = set(map(key_of, present)), json.loads(head.value)
        changes, forgotten = {}, []
        for key, text in self._versions.items():
            version = Version.decode(text)
            if (key in keys) != (version.missing_since is None):
                changes[key] = version._replace(missing_since=None if key in keys else now)
            elif version.missing_since and now - version.missing_since >= FORGET_AFTER and key not in latest:
                forgotten.append(key)
        return changes, forgotten
