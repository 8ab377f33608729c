"""Finding the files of records from format 1, which did not say how far a filing or a retry had got.

Once they are found, the filing is planned afresh, and a retry follows it as usual. It all blocks.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from jobflow.files import reasons
from jobflow.files.archive import Archive
from jobflow.files.listing import read_text, remove_tree, same_content, walk
from jobflow.files.names import OURS, digest, fitted, folders_of, join, leaf, parent
from jobflow.files.spool import Move, Spool, Unique
from jobflow.files.steps import for_each
from jobflow.files.transfer import put_back
from jobflow.model.fileset import FileRef, FileSet
from jobflow.protocols.store import Record


def locate(records: Sequence[Record], spool: Spool, archive: Archive) -> list[FileSet | Exception]:
    """Each record's files, either in its folder of the spool or under their `filed_as`, and durably so."""
    located = for_each(records, lambda record: _locate(record, spool, archive))
    # Once for all, since most are filed. A try that was cut off may have put one back without a sync.
    filed = (each for each in located if isinstance(each, FileSet) and each.archive is not None)
    archive.sync_above([archive.path_of(ref.name) for files in filed for ref in files.refs])
    return located


def _locate(record: Record, spool: Spool, archive: Archive) -> FileSet:
    files = FileSet.of(record)
    unique = Unique.parse(files.unique)
    tags = [unique._replace(generation=number).tag for number in range(unique.generation + 1)]
    for ref in files.refs:
        for name in dict.fromkeys([*filter(None, [ref.filed_as]), *_names(ref.name, tags)]):
            _bring_back(archive, name, tags)
    if files.archive is not None and files.previous is None:
        return files

    spool.make(files.unique)
    if files.previous is not None:
        for name, entry in spool.contents(files.previous).items():
            spool.move_in(files.unique, Move(f"{spool.relative}/{files.previous}/{name}", entry))
    refs = [_find(spool, archive, files, ref, tags) for ref in files.refs if ref.role != "reason"]
    for ref in [*files.inputs, *refs]:
        _remove_reasons(archive, record, ref.filed_as or ref.name, tags)
    # The archive first, or a file that format 1 linked and unlinked could end up in neither.
    archive.sync_above([archive.path_of(ref.name) for ref in refs])
    names = [*spool.contents(files.unique), *(ref.name for ref in refs)]
    spool.sync(dict.fromkeys(filter(None, [files.unique, files.previous]), names))
    spool.needs_recovery = True
    return files._replace(refs=tuple(refs), archive=None)


def _names(name: str, tags: list[str]) -> Iterator[str]:
    """The names that format 1 may have filed a file under. Only the last is shared."""
    for tag in tags:
        yield join(parent(name), fitted(leaf(name), f".{tag}"))
        if parent(name):
            yield fitted(leaf(name), f".{tag}-{digest(name)}")
    yield name


def _bring_back(archive: Archive, name: str, tags: list[str]) -> None:
    for tag in tags:
        if entry := archive.stat(path := archive.path_of(f"{OURS}-{tag}-{digest(name)}")):
            put_back(archive.filesystem, path, entry, archive.place.path, name, item_id=tags[0])


def _find(spool: Spool, archive: Archive, files: FileSet, ref: FileRef, tags: list[str]) -> FileRef:
    announced = set(_announced_copies(spool, archive, files, ref))
    queued, path = spool.stat(files.unique, ref.name), spool.path_of(files.unique, ref.name)
    for name in [*filter(None, [ref.filed_as]), *_names(ref.name, tags)]:
        entry = archive.stat(archive.path_of(name))
        is_ours = entry and (name != ref.name or name in announced or entry.fingerprint == ref.fingerprint)
        if entry is None or entry.kind != "file" or not is_ours:
            continue
        if queued is not None:
            if not same_content(spool.filesystem, path, archive.filesystem, archive.path_of(name)):
                continue
            # A copy or a link was made, and may not be on the disk yet. It must be before its source goes.
            archive.sync([archive.path_of(name), *folders_of(archive.place.path, name)])
            spool.remove(files.unique, ref.name)
        return FileRef(ref.name, entry.size, entry.fingerprint, ref.role, name)
    return ref._replace(filed_as=None)


def _announced_copies(spool: Spool, archive: Archive, files: FileSet, ref: FileRef) -> Iterator[str]:
    """The names that copies were about to be given. Their drafts are removed."""
    for unique in filter(None, [files.unique, files.previous]):
        with suppress(FileNotFoundError):
            for entry in walk(spool.filesystem, spool.path_of(unique), lambda name: name.startswith(OURS)):
                folder, _, author = entry.name.partition("/")
                if folder.startswith(f"{OURS}-filing-") and author:
                    archive.filesystem.remove(archive.path_of(f"{OURS}-{author}"))
                    with suppress(ValueError):  # cut off before the step that it announces
                        name = json.loads(
                            read_text(spool.filesystem, spool.path_of(unique, entry.name)) or ""
                        )
                        yield from [name] if name and folder.endswith(digest(ref.name)) else []


def _remove_reasons(archive: Archive, record: Record, beside: str, tags: list[str]) -> None:
    """The new plan writes them again."""
    for name in _names(join(parent(beside), fitted(leaf(beside), append=reasons.SUFFIX)), tags):
        _bring_back(archive, name, tags)
        if (entry := archive.stat(path := archive.path_of(name))) and entry.kind == "file":
            with archive.filesystem.open(path) as text:
                is_ours = f"\nItem: {record.id}\n".encode() in text.read(64 * 1024)
            if is_ours:
                archive.filesystem.remove(path)


def remove_mail_drafts(spool: Spool) -> None:
    """Format 1 wrote messages to a folder beside the spool. What is left there is still on the server."""
    remove_tree(spool.filesystem, join(parent(spool.path), fitted(leaf(spool.path), append=".drafts")))
