"""Sweeping a queue folder for files that have no record, after a crash or a lost store."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress

import attrs

from jobflow.core.context import Context
from jobflow.core.parcel import Parcel
from jobflow.core.poller import Found
from jobflow.core.store import Record
from jobflow.files.names import join
from jobflow.files.queue import Manifest, Move, QueueFolder, is_gone, piece_of

logger = logging.getLogger(__name__)

_UNIQUE = re.compile(r"(?P<owner>\w{16})-(?P<id>\w+)(\.\d+)?")
_PAGE = 500


def item_id_of(unique: str, owner: str) -> str | None:
    """The id of the item that one of this store's folders was made for."""
    match = _UNIQUE.fullmatch(unique)
    return match["id"] if match and match["owner"][8:] == owner[8:] else None


def accounts_for(record: Record | None, unique: str) -> bool:
    """Whether the record still expects files in that folder."""
    if record is None or record.parcel is None:
        return False
    parcel = Parcel.decode(record.parcel)
    return unique == parcel.recall_from or (
        unique == parcel.unique and (record.ended is None or parcel.shelf is None)
    )


async def sweep(queue: QueueFolder, context: Context, *, take_all: bool = False) -> tuple[list[Found], int]:
    """The items to record for what was left behind, and how many files are stranded there."""
    queue.untidy = False
    try:
        uniques = await context.run_sync(queue.uniques)
        orphans, stranded = {}, 0
        for start in range(0, len(uniques), _PAGE):
            ids = {unique: item_id_of(unique, queue.owner) for unique in uniques[start : start + _PAGE]}
            records = await context.store.get([item_id for item_id in ids.values() if item_id])
            for unique, item_id in ids.items():
                record = records.get(item_id or "")
                if accounts_for(record, unique):
                    continue
                if item_id or take_all or is_gone(unique, queue.owner):
                    orphans[unique] = record is None and item_id is not None and "." not in unique
                else:
                    stranded += len(await context.run_sync(queue.contents, unique))
        queue.claimed, queue.obstacle = set(), None
        found = await context.run_sync(_adopt_all, queue, orphans, context.clock.time()) if orphans else []
    except BaseException:
        queue.untidy = True
        raise
    return found, stranded


def _adopt_all(queue: QueueFolder, orphans: Mapping[str, bool], now: float) -> list[Found]:
    """`orphans` says of each folder whether its item may keep the id that the folder was made for."""
    manifests = {unique: queue.manifest(unique) for unique in orphans}
    found = []
    # A take that was finishing an earlier one has the better list of their files.
    for unique in sorted(orphans, key=lambda name: -(manifests[name] or Manifest(())).generation):
        manifest, inside = manifests[unique], f"{queue.relative}/{unique}/"
        if any(source.startswith(inside) for source in queue.claimed):
            continue
        try:
            item = _finish_take(queue, unique, manifest, orphans[unique])
        except OSError as error:
            logger.debug("Cannot adopt %r yet: %r", queue.path_of(unique), error)
            queue.obstacle = error
            queue.untidy = True
            queue.claimed.update(move.source for move in (manifest.moves if manifest else ()))
            continue
        if item is not None and item.parcel is not None:
            logger.info("Adopted %r", [piece.name for piece in item.parcel.pieces])
            found.append(attrs.evolve(item, parcel=item.parcel._replace(adopted=True, unsettled_since=now)))
    return found


def _finish_take(queue: QueueFolder, unique: str, manifest: Manifest | None, keep_id: bool) -> Found | None:
    if queue.clear_if_empty(unique):
        return None
    # A paused engine may have written its manifest since we looked.
    present, manifest = queue.contents(unique), manifest or queue.manifest(unique)
    left_behind = set(filter(queue.is_at_source, manifest.moves if manifest else ()))
    for move in left_behind:
        if move.entry.name in present and not queue.filesystem.renames:
            # Copied but not deleted. If this fails too, the item's key refuses a second copy.
            with suppress(OSError):
                source, copy = join(queue.root.path, move.source), queue.path_of(unique, move.entry.name)
                queue.filesystem.move(source, copy, move.entry)
    plan = manifest or Manifest(())
    absent = (move for move in plan.moves if move.entry.name not in present)
    missing = list(
        filter(None, (move if move in left_behind else queue.strayed(move, plan) for move in absent))
    )

    if keep_id and not missing:
        if manifest is not None:
            return queue.gathered(unique, manifest)
        return queue.found(unique, [piece_of(entry) for entry in present.values()])

    # Into a fresh folder: the engine that began this take may only be paused, and must not meet us there.
    roles = {move.entry.name: move.role for move in manifest.moves} if manifest else {}
    order = {name: index for index, name in enumerate(roles)}
    moves = [
        Move(f"{queue.relative}/{unique}/{name}", entry, roles.get(name, "input"))
        for name, entry in queue.contents(unique).items()
    ]
    moves = sorted(moves + missing, key=lambda move: order.get(move.entry.name, len(order)))
    folders = [*(name for name in plan.earlier if queue.filesystem.stat(queue.path_of(name))), unique]
    found = queue.take(plan._replace(moves=moves, generation=plan.generation + 1, earlier=folders))
    queue.clear_if_empty(unique)
    return found
