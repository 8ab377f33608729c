"""Writing files into a spool ahead of the commit that gives them to an item. It all blocks.

Until that commit they are nobody's. The label of their folder says when it can no longer come, so that a
sweep may delete them: see `Pending`. A submit writes a manifest after its commit, or else the first sweep
that sees its record does. That keeps its files if the store forgets the item, as after a restore.
"""

import errno
import io
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, BinaryIO, NamedTuple, cast

from jobflow.files.listing import remove_tree
from jobflow.files.spool import GATHERED, WRITTEN, Manifest, Move, Spool, Unique, ref_of
from jobflow.model.fileset import FileRef, FileSet, Role
from jobflow.model.sources import Source, opened
from jobflow.protocols.filesystem import Entry
from jobflow.protocols.store import Record
from jobflow.runtime.ids import random_hex
from jobflow.values.errors import ConfigError

logger = logging.getLogger(__name__)

#: The seconds within which a submit must commit, even in a transaction of the host's.
SUBMIT_WITHIN = 86_400

_LABEL = re.compile(r"s(\d+)|p(\w+)v(\d+)")


class Pending(NamedTuple):
    """Who may yet commit a folder: an attempt, or a submit that began at a time."""

    maker: str | None = None  # the id of the attempt's item
    version: int = 0  # the attempt's token
    began: int = 0

    @classmethod
    def of(cls, unique: Unique) -> "Pending | None":
        """None for a folder that was filled in another way, or by a retry."""
        match = None if unique.generation else _LABEL.fullmatch(unique.label)
        return match and cls(match[2], int(match[3] or 0), int(match[1] or 0))

    @property
    def label(self) -> str:
        return f"p{self.maker}v{self.version}" if self.maker else f"s{self.began}"

    def may_commit(self, maker: Record | None, now: float) -> bool:
        """Read `maker` and `now` before the folder's own record, so that a commit in between shows."""
        if self.maker is None:
            return now < self.began + SUBMIT_WITHIN
        return maker is not None and maker.version <= self.version


def is_written(folder: str) -> bool:
    """Whether jobflow wrote a folder's files itself, so that no sender can still be at them."""
    unique = Unique.parse(folder)._replace(generation=0)
    return unique.label in (WRITTEN, GATHERED) or Pending.of(unique) is not None


class _Counting(io.RawIOBase):
    """A stream that counts what is read from it."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self._name = stream, name
        self.count = 0

    def read(self, size: int = -1) -> Any:
        if not isinstance(data := self._stream.read(size), bytes | bytearray):
            raise ConfigError(
                f"Reading {self._name!r} gave a {type(data).__name__}. Use a plain binary stream."
            )
        self.count += len(data)
        return data


class Staging:
    """The files that one submit or one attempt writes."""

    def __init__(self, spool: Spool, home: str, pending: Pending) -> None:
        self._spool = spool
        self._home = home
        self._label = pending.label
        self._folders: list[str] = []
        self._written: dict[str, list[Entry]] = {}  # by the item's folder

    def new_item(self, item_id: str, sources: Mapping[str, Source]) -> FileSet:
        unique = str(Unique(self._spool.owner, item_id, self._label))
        self._folders.append(self._spool.path_of(unique))
        self._spool.make(unique)
        refs = (self._write(unique, name, source, "input") for name, source in sources.items())
        return FileSet(unique, tuple(refs), home=self._home)

    def with_outputs(self, files: FileSet, outputs: Mapping[str, tuple[Source, bool]]) -> FileSet:
        """`outputs` has the source and the `keep` of each, by name."""
        folder = f".output-{random_hex(4)}"
        self._folders.append(self._spool.path_of(files.unique, folder))
        new = [
            self._write(files.unique, f"{folder}/{name}", source, "output")._replace(keep=keep)
            for name, (source, keep) in outputs.items()
        ]
        replaced = [ref for ref in files.refs if ref.role == "output" and files.name_of(ref.name) in outputs]
        return files._replace(refs=(*(ref for ref in files.refs if ref not in replaced), *new))

    def _write(self, unique: str, name: str, source: Source, role: Role) -> FileRef:
        with opened(source) as stream:
            self._spool.write(unique, name, cast(BinaryIO, content := _Counting(stream, name)))
        if (entry := self._spool.stat(unique, name)) is None:
            raise FileNotFoundError(errno.ENOENT, "The copy was deleted as soon as it was made", name)
        if entry.size != content.count:
            raise OSError(errno.EIO, f"The copy has {entry.size} of {content.count} bytes", name)
        self._written.setdefault(unique, []).append(entry)
        return ref_of(entry, role)

    def sync(self) -> None:
        """Call it before the commit."""
        self._spool.sync({unique: [e.name for e in entries] for unique, entries in self._written.items()})

    def confirm(self, uniques: Iterable[str]) -> None:
        """Call it after the commit of new items. It cannot fail, or the caller would submit them again."""
        for unique in uniques:
            with _confirming(unique):
                self._spool.write_manifest(unique, Manifest([Move("", e) for e in self._written[unique]]))

    def discard(self, uniques: Iterable[str] | None = None) -> None:
        """Delete all, or some items' folders, if their commit is sure not to come. A sweep finds the rest."""
        for folder in self._folders if uniques is None else map(self._spool.path_of, uniques):
            with suppress(OSError):
                remove_tree(self._spool.filesystem, folder)


def confirm_late(spool: Spool, files: FileSet) -> None:
    """For a submit that did not see its own commit: the host made it, or the process died first."""
    with _confirming(files.unique):
        if spool.manifest(files.unique):
            spool.confirmed.add(files.unique)
            return
        moves = [Move("", entry) for ref in files.inputs if (entry := spool.stat(files.unique, ref.name))]
        if len(moves) == len(files.inputs):  # or the item is being filed
            logger.info("Confirming the files in %s, which were committed", files.unique)
            spool.write_manifest(files.unique, Manifest(moves))


@contextmanager
def _confirming(unique: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass  # an engine has filed the item already
    except OSError as error:
        logger.warning("A restore of the store would lose the files in %s: %s", unique, error)
