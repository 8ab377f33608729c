"""Erasing an item and its parts.

The intent is stored first, so that an engine finishes whatever a kill leaves. Each record is then emptied,
its files are deleted as any others are, and it gives way to its trace.
"""

from collections.abc import Iterator, Sequence

import attrs

from jobflow.client.paging import pages
from jobflow.client.session import Session
from jobflow.display.blocks import Block, counted
from jobflow.display.printable import Printable
from jobflow.model import repairs
from jobflow.model.fileset import FileSet, FileState, home_of
from jobflow.model.filestore import Lifetimes
from jobflow.model.item import Item
from jobflow.protocols.store import Record, Where
from jobflow.state.scopes import CONTENTS, ERASED, ERASING, Action, Trace
from jobflow.values.errors import ConfigError, FolderUnavailableError, NotFoundError

_BEYOND_REACH = (
    "copies that were delivered, or that handlers and people made",
    "other items: its duplicates with their files, and alerts that quote its error",
    "parts that an interrupted attempt was writing, until the next sweep",
    "backups, logs, and the database's own log files until it reuses them",
    "after a restore, files that were filed since the backup",
    "the source, such as a message in a mailbox, and the key or digest that keeps it from being taken again",
)
#: How often in a row the files may be found in another engine's hands.
_MAX_IDLE_ROUNDS = 50


@attrs.frozen
class Erasure(Printable):
    """What `erase` did: the ids of the `items` that are gone, and a clause for each thing that it `left`."""

    items: Sequence[str]
    left: Sequence[str]

    def _blocks(self) -> Iterator[Block]:
        yield f"Erased {counted(len(self.items), 'item')}. That does not reach:"
        yield from (f"- {clause}" for clause in self.left)


async def erase(session: Session, item: str | Item, by: str | None, reason: str | None) -> Erasure:
    record, left = await session.record(item), []
    for member in await _family(session, record.id):
        files = FileSet.of(member) if member.files else FileSet("", ())
        in_place = files.left if files.unique else files.refs
        left += [f"{ref.name!r}, which was left in place" for ref in in_place]
        if member.file_state in (FileState.QUEUED, FileState.SETTLING, FileState.FILED):
            left += [
                f"{name!r}, which was moved or changed in {files.archive or 'the queue folder'}"
                for name in await session.missing_files(member)
            ]
    trace = Trace(record.job, session.clock.time(), by, reason)
    await ERASING.put(session.store, record.id, trace, trace.at)
    try:
        erased = await carry_out(session, record.id, trace)
    except (OSError, ConfigError) as error:
        raise FolderUnavailableError(
            f"The data of item {record.id} is erased, and its files cannot be deleted from here. "
            f"An engine that can reach them will finish. {error}"
        ) from error
    if not await ERASED.read(session.store, [record.id]):
        raise NotFoundError(f"Item {record.id} was pruned just before it could be erased. Its files stay.")
    return Erasure(erased, [*left, *_BEYOND_REACH])


async def _family(session: Session, item_id: str) -> list[Record]:
    """With the parts of all its splits, each after its parent."""
    family = list((await session.store.get([item_id])).values())
    for record in family:
        if record.journal is not None:
            family.extend(
                [part async for page in pages(session.store, Where(parent=record.id)) for part in page]
            )
    return family


async def carry_out(session: Session, item_id: str, trace: Trace) -> list[str]:
    """Gives the ids that it has erased. It may run in several places at once."""
    store, erased, idle = session.store, dict[str, None](), 0
    while family := await _family(session, item_id):
        now = session.clock.time()
        erased |= dict.fromkeys(record.id for record in family)
        if whole := [repairs.erased(record, now) for record in family if record.waits_for != "erasure"]:
            await store.update(whole, now)
        elif pending := [
            r for r in family if r.file_state not in (None, FileState.IN_PLACE, FileState.DELETED)
        ]:
            idle = 0 if await _delete_files(session, pending) else idle + 1
            if idle > _MAX_IDLE_ROUNDS:
                raise FolderUnavailableError("Another engine has them in hand.")
            await session.clock.wait(0.2 if idle else 0, pace="eager")
        else:
            await _replace_with_traces(session, family, trace)
    await ERASING.delete(store, item_id)
    await session.operated(Action("erased", tuple(erased), session.clock.time(), trace.by, trace.reason))
    return list(erased)


async def _delete_files(session: Session, records: Sequence[Record]) -> bool:
    """Take one step towards deleting each record's files. Returns whether any got further."""
    await session.homes.find()
    has_moved = False
    for home in dict.fromkeys(map(home_of, records)):
        batch = [record for record in records if home_of(record) == home]
        results = await session.files_in(home).finalize(batch, lambda _: Lifetimes(None, None))
        stored = await session.store.get([record.id for record in batch])
        for record, result in zip(batch, results, strict=True):
            if isinstance(result, Exception) and stored.get(record.id) == record:
                raise result
            has_moved |= record.id not in stored or stored[record.id].file_state != record.file_state
    return has_moved


async def _replace_with_traces(session: Session, family: Sequence[Record], trace: Trace) -> None:
    store = session.store
    traces = [ERASED.absent(record.id).changed_to(trace._replace(job=record.job)) for record in family]
    await store.write_notes(traces, session.clock.time())
    for record in family:
        if record.files and (content := FileSet.of(record).content):
            note = await CONTENTS.of(session.catalog.stored_as(record.origin)).get(store, content)
            await store.delete_notes([note.to_delete()] if note.value.item == record.id else [])
    await store.delete(family)
