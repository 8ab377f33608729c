"""Adopting the files that lie in a spool without a record, after a crash or the loss of a store.

The engine that left them may only be paused. So a take that was cut off is finished in a fresh folder, and
the old one is removed, which leaves that engine nowhere to move a file to.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jobflow.files.names import digest
from jobflow.files.spool import (
    COPIED,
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
from jobflow.files.transfer import put_back
from jobflow.model.fileset import SPOOLED, FileRef, FileSet
from jobflow.model.filestore import FileContext
from jobflow.protocols.filesystem import Entry, FileChangedError
from jobflow.protocols.store import Record

logger = logging.getLogger(__name__)

_PAGE = 500


class Orphan(NamedTuple):
    """A folder in the spool that no record accounts for."""

    name: str
    is_unrecorded: bool  # it is this store's, and its take never got as far as a record
    is_closed: bool  # its item has a record, which has moved on


class Adoption(NamedTuple):
    """The plan for the orphans of one take."""

    unique: str | None  # the folder to gather the files in; None if there is nothing to keep
    manifest: Manifest
    folders: Sequence[str]  # the others, oldest first


def accounts_for(record: Record | None, unique: str) -> bool:
    """Whether the record expects files in that folder."""
    if record is None or record.file_state not in SPOOLED:
        return False
    files = FileSet.of(record)
    return unique in (files.unique, files.previous)


async def find_orphans(spool: Spool, context: FileContext, *, take_all: bool) -> tuple[list[Orphan], int]:
    """The folders to adopt, and how many files of other stores are stranded."""
    names, orphans, stranded = await context.run_sync(spool.uniques), [], 0
    for start in range(0, len(names), _PAGE):
        page = {name: Unique.parse(name) for name in names[start : start + _PAGE]}
        ours = {
            name: unique.item for name, unique in page.items() if is_same_store(unique.owner, spool.owner)
        }
        records = await context.store.get(list(ours.values()))
        for name, unique in page.items():
            record = records.get(ours.get(name, ""))
            if accounts_for(record, name):
                continue
            if name in ours or take_all or is_gone(unique.owner, spool.owner):
                is_unrecorded = name in ours and record is None and not unique.generation
                orphans.append(Orphan(name, is_unrecorded, record is not None))
            else:
                stranded += len(await context.run_sync(spool.contents, name))
    return orphans, stranded


def takes_of(spool: Spool, orphans: Iterable[Orphan]) -> list[list[tuple[Orphan, Manifest | None]]]:
    """The orphans of each take, in the order of the tries at it. It blocks."""
    takes = defaultdict(list)
    for orphan in orphans:
        manifest = spool.manifest(orphan.name)
        continues = manifest is not None and manifest.earlier and not orphan.is_closed
        takes[manifest.earlier[0] if manifest and continues else orphan.name].append((orphan, manifest))
    return [sorted(tries, key=lambda each: each[1].generation if each[1] else 0) for tries in takes.values()]


def plan(spool: Spool, tries: Sequence[tuple[Orphan, Manifest | None]]) -> Adoption:
    """Decide what becomes of one take's orphans, and prepare a folder. It blocks."""
    if not tries[-1][0].is_closed:
        spool.keep_drafts(tries[-1][0].name)
    (orphan, written), folders = tries[-1], [each.name for each, _ in tries]
    label, expected = (
        Unique.parse(orphan.name).label,
        [m.entry.name for m in written.moves] if written else [],
    )
    present = {name: entry for each in folders for name, entry in spool.contents(each, expected).items()}
    manifest = written or Manifest([Move("", entry) for entry in _inputs(label, present)])
    if orphan.is_closed:  # a file of the same name in the inbox is none of its business
        manifest = manifest._replace(moves=[move._replace(source="") for move in manifest.moves])
    is_complete = written is not None and all(name in present for name in expected)

    if label == WRITTEN and not is_complete and (orphan.is_unrecorded or _is_first_try(orphan, written)):
        logger.info("Dropping files that were still being written in %s", orphan.name)
        return Adoption(None, Manifest([Move("", entry) for entry in present.values()]), folders)
    at_source = [spool.is_at_source(move) for move in manifest.moves]
    if not present and not (at_source and all(at_source)):
        return Adoption(None, Manifest(()), folders)

    listed = {move.entry.name for move in manifest.moves}
    outputs = [Move("", entry, "output") for name, entry in present.items() if name not in listed]
    manifest = manifest._replace(moves=[*manifest.moves, *outputs])
    if orphan.is_unrecorded and len(folders) == 1 and (is_complete or not written) and not any(at_source):
        return Adoption(orphan.name, manifest, ())
    logger.info("Moving the files of %s to a fresh folder", orphan.name)
    first = manifest.earlier[:1] if not orphan.is_closed else ()
    earlier = list(dict.fromkeys([*first, *folders]))
    manifest = manifest._replace(generation=manifest.generation + 1, earlier=earlier)
    return Adoption(spool.prepare(manifest, label if label[:1] == COPIED else ""), manifest, folders)


def _is_first_try(orphan: Orphan, manifest: Manifest | None) -> bool:
    return manifest is None and not orphan.is_closed and not Unique.parse(orphan.name).generation


def _inputs(label: str, present: Mapping[str, Entry]) -> Iterator[Entry]:
    """Which files of a folder without a manifest were taken. The others were written beside them."""
    if label[:1] == ONE_FILE:
        yield from (entry for name, entry in present.items() if digest(name) == label[1:])
    elif present and not label:  # format 1 took one file, and it is older than what was made of it
        yield min(present.values(), key=lambda entry: entry.modified)


def gather(spool: Spool, adoption: Adoption) -> list[FileRef]:
    """Carry out a plan, and give the files that are in its folder. It blocks."""
    unique, manifest, folders = adoption
    if unique is None:
        for folder in folders:
            spool.discard(folder, (move.entry.name for move in manifest.moves))
        return []

    def from_folder(folder: str, move: Move) -> bool:
        entry = spool.stat(folder, move.entry.name)
        return entry is not None and spool.move_in(
            unique, Move(f"{spool.relative}/{folder}/{entry.name}", entry)
        )

    def fetch(move: Move) -> bool:
        if not folders:
            return spool.stat(unique, move.entry.name) is not None
        # Where a move is a copy, one that was cut off has left the source too.
        if not spool.filesystem.renames and spool.is_at_source(move) and spool.move_in(unique, move):
            return True
        # A paused engine moves files on meanwhile, so the last looks follow them on their way.
        return (
            any(from_folder(folder, move) for folder in reversed(folders))
            or (spool.is_at_source(move) and spool.move_in(unique, move))
            or any(from_folder(folder, move) for folder in folders)
        )

    try:
        refs = spool.fill(unique, manifest, fetch)
        # A filing that was cut off, and then lost its record, may have left a marker without its file.
        taken = {ref.name for ref in refs}
        for move in manifest.moves:
            is_left = move.role == "marker" and move.entry.name not in taken
            if is_left and any(from_folder(folder, move) for folder in folders):
                refs.append(ref_of(move.entry, "marker"))
    finally:
        occupied = [folder for folder in folders if not spool.clear_if_empty(folder)]
    for folder in occupied:
        _close(spool, folder, {ref.name: ref for ref in refs}, manifest)
    if not refs:
        spool.discard(unique, ())
    return refs


def _close(spool: Spool, folder: str, taken: Mapping[str, FileRef], manifest: Manifest) -> None:
    """Empty the folder of an earlier try, into which a paused engine has moved files since."""
    sources = {move.entry.name: move.source for move in manifest.moves}
    for name, entry in spool.contents(folder).items():
        path = spool.path_of(folder, name)
        if not spool.filesystem.renames and name in taken and taken[name].fingerprint == entry.fingerprint:
            logger.info("Dropping a second copy of %r", name)
            spool.filesystem.remove(path)
        elif sources.get(name):
            logger.info("Returning %r to the inbox: it is a later file of that name", name)
            put_back(spool.filesystem, path, entry, spool.root.path, sources[name])
    if not spool.clear_if_empty(folder):
        raise FileChangedError(f"Another engine is still moving files into {spool.path_of(folder)!r}.")
