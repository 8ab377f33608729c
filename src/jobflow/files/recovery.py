"""Adopting the files that lie in a spool without a record, after a crash or the loss of a store.

The engine that left them may only be paused. So a take that was cut off is finished in a fresh folder. The
old one is removed first, which leaves that engine nowhere to move a file to. Only then is the rest of the
batch taken from the inbox, or the paused engine could take a later file under a name that has become free.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from jobflow.files.beside import unlisted
from jobflow.files.listing import remove_tree, same_content
from jobflow.files.names import digest
from jobflow.files.spool import (
    BATCH,
    COPIED,
    GATHERED,
    LISTED,
    ONE_FILE,
    WRITTEN,
    Manifest,
    Move,
    Spool,
    Unique,
    is_gone,
    is_same_store,
    ref_of,
)
from jobflow.files.staging import Pending, confirm_late, is_written
from jobflow.files.transfer import spare_name
from jobflow.model.fileset import OUTPUT, SPOOLED, FileRef, FileSet
from jobflow.model.filestore import FileContext
from jobflow.protocols.filesystem import Entry, FileChangedError
from jobflow.protocols.store import Record
from jobflow.state.scopes import ERASED

logger = logging.getLogger(__name__)

_PAGE = 500


class Orphan(NamedTuple):
    """A folder in the spool that no record accounts for."""

    name: str
    is_unrecorded: bool  # it is this store's, and its take never got as far as a record
    is_closed: bool  # its item has a record, which has moved on
    is_ahead: bool  # its item has a record, but a restored one, from before the retry that filled this folder


#: The orphans of one take with their manifests, oldest first.
Tries = list[tuple[Orphan, Manifest | None]]


class Adoption(NamedTuple):
    """The plan for the orphans of one take."""

    unique: str | None  # the folder to gather the files in; None if there is nothing to keep
    manifest: Manifest
    folders: Sequence[str]  # the others, oldest first
    spare: Collection[tuple[str, str]] = ()  # the outputs to delete, by folder and name


def accounts_for(record: Record | None, unique: str) -> bool:
    """Whether the record expects files in that folder."""
    if record is None or record.file_state not in SPOOLED:
        return False
    files = FileSet.of(record)
    return unique in (files.unique, files.previous)


async def find_orphans(spool: Spool, context: FileContext, *, take_all: bool) -> tuple[list[Orphan], int]:
    """The folders to adopt, and how many files of other stores are stranded. It deletes abandoned writes."""

    def is_adoptable(owner: str) -> bool:
        return take_all or is_same_store(owner, spool.owner) or is_gone(owner, spool.owner)

    names, orphans, stranded = await context.run_sync(spool.uniques), [], 0
    if batches := [n for n in names if (u := Unique.parse(n)).label == BATCH and is_adoptable(u.owner)]:
        for batch in batches:
            await _unpack(spool, context, batch)
        names = await context.run_sync(spool.uniques)
    spool.confirmed.intersection_update(names)
    for start in range(0, len(names), _PAGE):
        page = {name: Unique.parse(name) for name in names[start : start + _PAGE]}
        ours = {
            name: unique.item for name, unique in page.items() if is_same_store(unique.owner, spool.owner)
        }
        pending = {name: each for name in ours if (each := Pending.of(page[name]))}
        wanted = [each.maker for each in pending.values() if each.maker]
        makers = await context.store.get(wanted) if wanted else {}
        now = context.clock.time()
        records = await context.store.get(list(ours.values()))
        for name, unique in page.items():
            record = records.get(ours.get(name, ""))
            if record and accounts_for(record, name):
                if name in pending and not pending[name].maker and name not in spool.confirmed:
                    await context.run_sync(confirm_late, spool, FileSet.of(record))
                continue
            if name in ours and (
                record.waits_for == "erasure" if record else await _is_erased(context, unique)
            ):
                logger.info("Dropping the files in %s, whose item was erased", name)
                await context.run_sync(remove_tree, spool.filesystem, spool.path_of(name))
                continue
            write = None if _has_had(record, unique) else pending.get(name)
            if write and (write.maker or not await context.run_sync(spool.manifest, name)):
                if not write.may_commit(makers.get(write.maker or ""), now):
                    logger.info("Dropping the files in %s, which were never committed", name)
                    await context.run_sync(remove_tree, spool.filesystem, spool.path_of(name))
                continue
            # A submit with a manifest was committed: either just now, or to a store that was restored since.
            if write and await context.store.get([unique.item]):
                continue
            if is_adoptable(unique.owner):
                is_unrecorded = name in ours and record is None and not unique.generation
                is_ahead = record is not None and unique.generation > _generation_of(record)
                orphans.append(Orphan(name, is_unrecorded, record is not None and not is_ahead, is_ahead))
            else:
                stranded += len(await context.run_sync(spool.contents, name))
    return orphans, stranded


async def _unpack(spool: Spool, context: FileContext, batch: str) -> None:
    """Give each take of a batch that has no record a manifest of its own, which makes it an orphan."""
    takes = await context.run_sync(spool.read_batch, batch)
    recorded = await context.store.get([Unique.parse(unique).item for unique in takes])

    def unpack() -> None:
        for unique, manifest in takes.items():
            if Unique.parse(unique).item not in recorded:
                logger.info("The take of %r was cut off", manifest.moves[0].source)
                spool.make(unique)
                spool.write_manifest(unique, manifest)
        spool.remove_batch(batch)

    await context.run_sync(unpack)


async def _is_erased(context: FileContext, unique: Unique) -> bool:
    return bool(await ERASED.read(context.store, [unique.item]))


def _has_had(record: Record | None, unique: Unique) -> bool:
    return bool(record and record.files and Unique.parse(FileSet.of(record).unique).label == unique.label)


def _generation_of(record: Record) -> int:
    return Unique.parse(FileSet.of(record).unique).generation if record.files else 0


def takes_of(spool: Spool, orphans: Iterable[Orphan]) -> list[Tries]:
    """The orphans, grouped by take. It blocks."""
    tries = [(orphan, spool.manifest(orphan.name)) for orphan in orphans]
    # A folder that is half removed has lost its manifest, but a later try's still lists it.
    lines = [[*each.earlier, orphan.name] for orphan, each in tries if each and not orphan.is_closed]
    places = {name: (line[0], n) for line in sorted(lines, key=len) for n, name in enumerate(line)}
    takes = defaultdict(list)
    for orphan, manifest in sorted(tries, key=lambda each: places.get(each[0].name, ("", 0))[1]):
        takes[places.get(orphan.name, (orphan.name,))[0]].append((orphan, manifest))
    return list(takes.values())


def plan(spool: Spool, tries: Tries) -> Adoption:
    """Decide what becomes of one take's orphans, and prepare a folder. It blocks.

    Deletions are left to `gather`: until the token is checked, an orphan may be another engine's item by now.
    """
    newest, written = tries[-1]
    if not newest.is_closed:
        spool.keep_drafts(newest.name)
    expected = [move.entry.name for move in written.moves] if written else []
    present, spare = dict[str, Entry](), set[tuple[str, str]]()
    for orphan, _ in tries:
        contents = spool.contents(orphan.name, expected)
        for name in _spare_outputs(spool, orphan, written, contents):
            spare.add((orphan.name, name))
            del contents[name]
        present |= contents
    return _adoption_of(spool, tries, present)._replace(spare=spare)


def _spare_outputs(
    spool: Spool, orphan: Orphan, written: Manifest | None, contents: Mapping[str, Entry]
) -> list[str]:
    """Those that their item's record has left behind, and the copies of files that lie beside the inputs."""
    disk, path_of = spool.filesystem, partial(spool.path_of, orphan.name)
    moves = (written or _implied_manifest(orphan, contents)).moves
    taken = FileSet(orphan.name, tuple(ref_of(m.entry, m.role) for m in moves if m.role != "output"))
    beside = {taken.name_of(n): e for n, e in unlisted(taken, contents).items() if not OUTPUT.match(n)}

    def is_copy(name: str) -> bool:
        original = beside.get(taken.name_of(name))
        if original is None or (original.kind, original.size) != ("file", contents[name].size):
            return False
        return same_content(disk, path_of(name), disk, path_of(original.name))

    return [name for name in filter(OUTPUT.match, contents) if orphan.is_closed or is_copy(name)]


def _adoption_of(spool: Spool, tries: Tries, present: Mapping[str, Entry]) -> Adoption:
    (orphan, written), folders = tries[-1], [each.name for each, _ in tries]
    label = Unique.parse(orphan.name).label
    manifest = written or _implied_manifest(orphan, present)
    if orphan.is_closed:  # a file of the same name in the inbox is none of its business
        manifest = manifest._replace(moves=[move._replace(source="") for move in manifest.moves])
    is_complete = written is not None and all(move.entry.name in present for move in written.moves)

    if label == WRITTEN and not is_complete and (orphan.is_unrecorded or _is_first_try(orphan, written)):
        logger.info("Dropping files that were still being written in %s", orphan.name)
        return Adoption(None, Manifest([Move("", entry) for entry in present.values()]), folders)
    if not present and not any(move.source for move in manifest.moves):
        return Adoption(None, Manifest(()), folders)

    listed = {move.entry.name for move in manifest.moves}
    outputs = [Move("", entry, "output") for name, entry in present.items() if name not in listed]
    manifest = manifest._replace(moves=[*manifest.moves, *outputs])
    is_finished = (is_complete or not written) and not any(map(spool.is_at_source, manifest.moves))
    # A written folder cannot stay: a paused engine that saw it half full may be about to empty it.
    if orphan.is_unrecorded and len(folders) == 1 and is_finished and label != WRITTEN:
        return Adoption(orphan.name, manifest, ())
    logger.info("Moving the files of %s to a fresh folder", orphan.name)
    earlier = () if orphan.is_closed else manifest.earlier
    manifest = manifest._replace(earlier=list(dict.fromkeys([*earlier, *folders])))
    return Adoption(spool.prepare(manifest, _fresh_label(orphan)), manifest, folders)


def _fresh_label(orphan: Orphan) -> str:
    """The label of the folder that its files move to. It is empty if any take's would do."""
    if is_written(orphan.name):
        return GATHERED
    if orphan.is_ahead:  # the restored record has its key, which would make these files look like a repeat
        return LISTED
    label = Unique.parse(orphan.name).label
    return label if label[:1] in (COPIED, LISTED) else ""


def _is_first_try(orphan: Orphan, manifest: Manifest | None) -> bool:
    return manifest is None and not orphan.is_closed and not Unique.parse(orphan.name).generation


def _implied_manifest(orphan: Orphan, present: Mapping[str, Entry]) -> Manifest:
    """Which files of a folder without a manifest were taken. The others were written beside them."""
    label, inputs = Unique.parse(orphan.name).label, list[Entry]()
    if label[:1] in (ONE_FILE, COPIED):
        inputs = [entry for name, entry in present.items() if label.endswith(digest(name))]
    elif present and not label:  # format 1 took one file, and it is older than what was made of it
        inputs = [min(present.values(), key=lambda entry: entry.modified)]
    return Manifest([Move("", entry) for entry in inputs])


def gather(spool: Spool, adoption: Adoption) -> list[FileRef]:
    """Carry out a plan, and give the files that are in its folder. It blocks."""
    unique, manifest, folders, spare = adoption
    for folder, name in spare:
        spool.remove(folder, name)
    if unique is None:
        for folder in folders:
            spool.discard(folder, (move.entry.name for move in manifest.moves))
        return []

    is_untouched = all(map(spool.is_at_source, manifest.moves))
    came = {} if folders else spool.contents(unique, [move.entry.name for move in manifest.moves])
    # The newest first, since its engine may be emptying the older ones. Where a move is a copy, a folder is
    # only a prefix and stops nobody, so the later looks follow the files on their way.
    _close(spool, [*reversed(folders), *folders], unique, came)

    def fetch(move: Move) -> Entry | None:
        if move.entry.name in came and spool.filesystem.renames:  # a copy may have left its source too
            return move.entry
        if (came or is_untouched) and spool.is_at_source(move) and (entry := spool.move_in(unique, move)):
            return entry
        _close(spool, folders, unique, came)
        return came.get(move.entry.name) and (spool.stat(unique, move.entry.name) or move.entry)

    refs = spool.fill(unique, manifest, fetch)
    if folders and not spool.filesystem.renames:
        spool.needs_recovery = True  # until the sources went, a paused engine could copy to its old folder
    # What else came is an output, or a marker whose file was filed before its record was lost.
    roles, taken = {move.entry.name: move.role for move in manifest.moves}, {ref.name for ref in refs}
    refs += [ref_of(entry, roles.get(name, "output")) for name, entry in came.items() if name not in taken]
    if not refs:
        spool.discard(unique, ())
    if manifest.data is not None and any(roles[name] == "input" for name in roles.keys() - taken):
        logger.info("Some of the files that were written with %r are gone", sorted(taken))
        return [ref._replace(role="output") for ref in refs]  # so the rest does not pass for the whole
    return refs


def _close(spool: Spool, folders: Iterable[str], unique: str, came: dict[str, Entry]) -> None:
    """Move all that is in the folders of earlier tries into `unique`, note it in `came`, and remove them."""
    for folder in folders:
        while not spool.clear_if_empty(folder):
            for name, entry in spool.contents(folder).items():
                first = came.get(name)
                is_copy = first and not spool.filesystem.renames and first.fingerprint == entry.fingerprint
                if first and not is_copy:  # a late handler has written it again
                    entry = entry._replace(name=spare_name(name, f"{entry.fingerprint}{len(came)}"))
                if not spool.move_in(unique, Move(f"{spool.relative}/{folder}/{name}", entry)):
                    raise FileChangedError(
                        f"Another engine is moving the files of {spool.path_of(folder)!r}."
                    )
                came[entry.name] = entry
