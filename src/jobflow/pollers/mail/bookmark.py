"""How far a job has read a mailbox. It only saves work: the receipts decide what is new."""

import json
from typing import NamedTuple, Self

from jobflow.protocols.store import Note
from jobflow.values.data import to_json

#: The scope of the notes that are named by a job and hold its `Bookmark`.
BOOKMARKS = "mail_bookmark"


class Bookmark(NamedTuple):
    source: str  # the mailbox, its UIDVALIDITY and the settings that select messages
    through: int  # every UID up to this is dealt with, or is in `left`
    left: dict[int, tuple[str, str]]  # the messages to look at again, with a code and a clause for why

    def encode(self) -> str:
        return to_json([self.source, self.through, sorted(self.left.items())])

    @classmethod
    def resume(cls, note: Note, source: str, next_uid: int | None) -> Self:
        """The stored bookmark if it still applies, or else one at the start."""
        stored_source, through, left = json.loads(note.value) if note.value else (None, 0, [])
        # A server that was restored from a backup may give out the same UIDs again.
        if stored_source != source or (next_uid is not None and next_uid <= through):
            return cls(source, 0, {})
        return cls(source, through, {uid: (code, why) for uid, (code, why) in left})
