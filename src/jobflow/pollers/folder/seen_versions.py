"""Which version of each file a job has had, for folders whose files are left in place.

Each name has a note. New versions go first into one more note, the head, in the transaction that adds their
items, so a crash can neither lose nor repeat one, and of two engines that race only one gets through. The
head is folded into the names' notes before it is next replaced.
"""

import hashlib
import math
from collections.abc import Collection, Mapping, Sequence

from jobflow.files.names import spellings
from jobflow.model.filestore import FileContext
from jobflow.protocols.store import Note, Record, Transition
from jobflow.state.codec import Stored
from jobflow.state.scopes import NEW_VERSIONS, VERSIONS, NewVersions, Version

#: A name is forgotten once it has been missing for this many seconds.
FORGET_AFTER = 30 * 86_400
_REVIEW_INTERVAL = 3600
_HEAD = "head"
_PAGE = 500


def key_of(text: str) -> str:
    """Of one length, since a path may be longer than a store can index."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


class SeenVersions:
    """A copy of one job's notes on versions, which only the engine that polls it writes."""

    def __init__(self, context: FileContext) -> None:
        self._context = context
        self._scope = VERSIONS.of(context.stored_as)
        self._head_scope = NEW_VERSIONS.of(context.stored_as)
        self._head: Stored[NewVersions] | None = None  # None while the copy may be out of date
        # Plain tuples, since garbage collections pass over those, and there may be a great many.
        self._versions: dict[str, tuple[str, str, float | None]] = {}
        self._revisions: dict[str, int] = {}
        self._next_review = -math.inf

    def version_of(self, name: str) -> Version | None:
        fields = self._versions.get(key_of(name))
        return None if fields is None else Version(*fields)

    async def open(self, *, recheck: bool) -> None:
        """Catch up with the store. With `recheck`, another engine may have polled since this one did."""
        store = self._context.store
        if recheck and await self._head_scope.get(store, _HEAD) != self._head:
            self._head = None
        while self._head is None:
            head = await self._context.run_sync(self._load, await store.notes(self._scope.name))
            versions = head.value.versions.items()
            if await self._write(
                {k: new for k, new in versions if self._revisions.get(k, 0) < head.revision}
            ):
                self._head = head

    def _load(self, notes: Sequence[Note]) -> Stored[NewVersions]:
        """Returns the head."""
        self._versions, self._revisions, head = {}, {}, self._head_scope.absent(_HEAD)
        for note in notes:
            if note.name == _HEAD:
                head = self._head_scope.decode(note)
            else:
                self._learn(note.name, self._scope.decode(note).value, note.revision)
        return head

    def _learn(self, key: str, version: Version, revision: int) -> None:
        self._versions[key], self._revisions[key] = version[:], revision

    def _stored(self, key: str) -> Stored[Version]:
        return self._scope.absent(key)._replace(revision=self._revisions.get(key, 0))

    async def add(
        self, versions: Mapping[str, Version], records: Sequence[Record], notes: Sequence[Note]
    ) -> bool:
        """Store items together with the versions that they are for, unless another engine came between."""
        assert self._head is not None
        head, self._head = self._head, None
        new = NewVersions({key_of(name): version for name, version in versions.items()})
        transition = Transition(added=records, notes=[head.replaced_by(new), *notes])
        [written] = await self._context.store.commit([transition], self._context.clock.time())
        if written is not None and await self._write(new.versions):
            self._head = head._replace(value=new, revision=written[0].revision, error=None)
        return written is not None

    async def _write(self, versions: Mapping[str, Version]) -> bool:
        changes = [self._stored(key).changed_to(version) for key, version in versions.items()]
        written = (
            await self._context.store.write_notes(changes, self._context.clock.time()) if changes else ()
        )
        for note in filter(None, written):
            self._learn(note.name, versions[note.name], note.revision)
        return all(written)

    async def review(self, present: Collection[str]) -> None:
        """Now and then, forget the names that have long been missing from complete listings."""
        context, head = self._context, self._head
        if head is None or context.clock.monotonic() < self._next_review:
            return
        changes, forgotten = await context.run_sync(self._compare, present, head.value, context.clock.time())
        self._head, pending, sound = None, list(changes.items()), True
        for start in range(0, len(pending), _PAGE):
            sound &= await self._write(dict(pending[start : start + _PAGE]))
        for start in range(0, len(forgotten), _PAGE):
            page = forgotten[start : start + _PAGE]
            await context.store.delete_notes([self._stored(key).to_delete() for key in page])
            for key in page:
                del self._versions[key], self._revisions[key]
        self._head = head if sound else None
        self._next_review = context.clock.monotonic() + _REVIEW_INTERVAL

    def _compare(
        self, present: Collection[str], head: NewVersions, now: float
    ) -> tuple[dict[str, Version], list[str]]:
        """The versions whose names have gone or come back, and the keys of those to forget."""
        keys, changes, forgotten = {key_of(each) for name in present for each in spellings(name)}, {}, []
        for key, fields in self._versions.items():
            version = Version(*fields)
            if (key in keys) != (version.missing_since is None):
                changes[key] = version._replace(missing_since=None if key in keys else now)
            elif now - (version.missing_since or now) >= FORGET_AFTER and key not in head.versions:
                forgotten.append(key)
        return changes, forgotten
