"""The receipts that keep a message from making two items.

A receipt is stored in one transaction with its message's item, and outlives the item's record. The server
hears of the message only after that, so one that is fetched again meets its receipt. It is kept for as long
as the message is in the mailbox, since a server that renumbers its messages offers them all again.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jobflow.files.settings import Receipt
from jobflow.model.filestore import FileContext
from jobflow.protocols.store import Note, NoteChange
from jobflow.state.scopes import MAIL_RECEIPTS

#: A receipt is deleted once its message has been out of the mailbox for this many seconds.
FORGET_AFTER = 30 * 86_400
_PAGE = 500


def receipt_for(job: str, data: dict[str, Any]) -> Receipt:
    return Receipt(MAIL_RECEIPTS, f"{data['sha256']} {job}", data["damage"])


async def locate(context: FileContext, numbering: str, receipts: Mapping[int, str]) -> None:
    """Note in these receipts, which are given by UID, where their messages are."""
    uids, changes = defaultdict(list), []
    for uid, name in receipts.items():
        uids[name].append(uid)
    for note in await MAIL_RECEIPTS.read(context.store, uids):
        known = note.value.uids if note.value.numbering == numbering else ()
        found = tuple(sorted({*known, *uids[note.name]}))
        changes.append(
            note.changed_to(note.value._replace(numbering=numbering, uids=found, missing_since=None))
        )
    await context.store.write_notes(changes, context.clock.time())


async def review(context: FileContext, numbering: str, present: Collection[int], last_review: float) -> None:
    """Delete the receipts of messages that left the mailbox long ago. `present` has its UIDs now."""
    store, now = context.store, context.clock.time()

    def compare(notes: Sequence[Note]) -> tuple[list[NoteChange], list[Note]]:
        changes, expired = [], []
        for note in (MAIL_RECEIPTS.decode(n) for n in notes if n.name.partition(" ")[2] == context.stored_as):
            receipt = note.value
            uids = tuple(uid for uid in receipt.uids if uid in present and receipt.numbering == numbering)
            since = None if uids or not receipt.numbering else receipt.missing_since or last_review
            if since is not None and now - since >= FORGET_AFTER:
                expired.append(note.to_delete())
            elif (changed := receipt._replace(uids=uids, missing_since=since)) != receipt:
                changes.append(note.changed_to(changed))
        return changes, expired

    changes, expired = await context.run_sync(compare, await store.notes(MAIL_RECEIPTS.name))
    for start in range(0, len(changes), _PAGE):
        await store.write_notes(changes[start : start + _PAGE], now)
    for start in range(0, len(expired), _PAGE):
        await store.delete_notes(expired[start : start + _PAGE])
