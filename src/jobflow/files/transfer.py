"""Moving one file: to a shared name without replacing another, or to another filesystem. It all blocks.

A file crosses filesystems in four steps, so that only one copy is ever published, whoever is killed or late:

1. `stage` copies it into a private folder of this try, and shows the copy to be whole.
2. The record is committed with that folder as the file's `draft`. Other tries' copies are now garbage.
3. The source is deleted, if it is still the version that was copied.
4. The draft is renamed, which can happen only once.
"""

import errno
import hashlib
import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, BinaryIO, NamedTuple, cast

from jobflow.files.listing import make_folders, remove_tree, same_content
from jobflow.files.names import OURS, digest, fitted, folders_of, join, leaf, parent
from jobflow.protocols.filesystem import Entry, FileChangedError, FileSystem

logger = logging.getLogger(__name__)

PARTIAL = f"{OURS}-partial"


class Published(NamedTuple):
    """A file has its shared name."""

    entry: Entry | None = None  # if it was copied there, and the server has said


class _Hashing(io.RawIOBase):
    """A stream that hashes what is read from it."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.hash = hashlib.sha256()

    def read(self, size: int = -1) -> Any:
        self.hash.update(data := self._stream.read(size))
        return data


def stage(source: FileSystem, path: str, entry: Entry, target: FileSystem, folder: str, name: str) -> str:
    """Copy the version `entry` of a file to `name` in a private folder that exists, and give its SHA-256."""
    whole = join(folder, name)
    # Under its real name only once it is whole, so that whoever finds it without a record can tell.
    draft = join(folder, PARTIAL) if target.renames else whole
    with source.open(path) as stream:
        target.write(draft, cast(BinaryIO, content := _Hashing(stream)))
    target.copy_metadata(draft, entry)
    if (after := source.stat(path)) is None or after.fingerprint != entry.fingerprint:
        logger.info("%r changed while it was being copied", name)
        raise FileChangedError(f"{name!r} changed while it was being copied.")
    if (copy := target.stat(draft)) is None or copy.size != entry.size:
        logger.info("The copy of %r is not whole", name)
        raise OSError(errno.EIO, f"The copy has {copy.size if copy else 0} of {entry.size} bytes", draft)
    if draft != whole:
        make_folders(target, folder, parent(name))
        target.move(draft, whole)
    target.sync([whole, *folders_of(parent(parent(folder)), f"{leaf(parent(folder))}/{leaf(folder)}/{name}")])
    return content.hash.hexdigest()


@contextmanager
def discarded_on_error(filesystem: FileSystem, folders: Sequence[str]) -> Iterator[None]:
    """For the private folders of one try. Otherwise each try would add its copies to a disk that is full."""
    try:
        yield
    except OSError:
        for folder in folders:
            with suppress(OSError):
                remove_tree(filesystem, folder)
        raise


def publish(
    filesystem: FileSystem, source: str, folder: str, name: str, *, is_own_name: bool
) -> Published | None:
    """Move a file to a name below a folder. None if the name is taken, or the source has gone.

    `is_own_name` says that no other file would ever be given that name. Without it, a filesystem that cannot
    move without replacing raises `io.UnsupportedOperation`.
    """
    target = join(folder, name)
    try:
        try:
            return Published(_publish(filesystem, source, target, is_own_name))
        except FileNotFoundError:
            if not parent(name) or filesystem.stat(source) is None:
                return None
            make_folders(filesystem, folder, parent(name))
            return Published(_publish(filesystem, source, target, is_own_name))
    except FileExistsError:
        if not _is_second_name(filesystem, source, target, is_own_name):
            return None
        logger.info("Finishing the move to %r, which was cut off halfway", name)
        filesystem.sync([parent(target)])
        filesystem.remove(source)
        return Published()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _publish(filesystem: FileSystem, source: str, target: str, is_own_name: bool) -> Entry | None:
    try:
        return filesystem.publish(source, target)
    except io.UnsupportedOperation:
        if not is_own_name:
            raise
        if filesystem.stat(target) is not None:
            raise FileExistsError(errno.EEXIST, "The name is taken", target) from None
        return filesystem.move(source, target)


def _is_second_name(filesystem: FileSystem, source: str, target: str, is_own_name: bool) -> bool:
    """Whether a link, or a copy, was made and the source not yet removed. Inode numbers may not show it."""
    ours, theirs = filesystem.stat(source), filesystem.stat(target)
    if ours is None or theirs is None or theirs.kind != "file" or ours.size != theirs.size:
        return False
    if is_own_name or (filesystem.renames and ours.fingerprint == theirs.fingerprint):
        with suppress(FileNotFoundError):
            return same_content(filesystem, source, filesystem, target)
    return False


def spare_name(name: str, fingerprint: str, number: int = 0) -> str:
    """Where a file is put back if its own name was taken meanwhile. Its record can work this out too."""
    return fitted(name, _mark(fingerprint) + (f"-{number}" if number else ""))


def _mark(fingerprint: str) -> str:
    return f".recovered-{digest(fingerprint)}"


def put_back(filesystem: FileSystem, source: str, entry: Entry, folder: str, name: str, item_id: str) -> None:
    """Give a file that was moved in error for an item a shared name again, the old one if that is free."""
    spares = (spare_name(name, entry.fingerprint, number) for number in count())
    for candidate in (name, next(spares), next(spares), leaf(next(spares))):
        # It may have been put back before. Its record could not work out a spare of that spare name.
        is_spare = _mark(entry.fingerprint) in leaf(candidate)
        try:
            done = publish(filesystem, source, folder, candidate, is_own_name=is_spare)
        except io.UnsupportedOperation:  # here, no other item is ever given a name that holds this id
            is_own = item_id in candidate
            done = publish(filesystem, source, folder, candidate, is_own_name=True) if is_own else None
        if done:
            return filesystem.sync([*folders_of(folder, candidate), parent(source)])
        if filesystem.stat(source) is None:
            return None
    raise FileExistsError(errno.EEXIST, "There is no free name to put it back under", source)
