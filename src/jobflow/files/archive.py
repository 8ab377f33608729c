"""`done` and `failed`. People and other programs use them too, so any name there may change hands.

Work in progress lies in one private folder, with a subfolder for each try at a step. A subfolder is named
after the version of the record that the try began from. Once the record has moved on without naming it, the
try can never be committed, and `sweep` undoes it.
"""

import errno
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypeVar

from jobflow.files.destination import dated_folder
from jobflow.files.listing import make_folder_and_parents, walk
from jobflow.files.names import OURS, digest, folders_of, join
from jobflow.files.sentinel import MountSentinel, has_mounts, id_of
from jobflow.files.spool import Spool, is_gone, is_same_store
from jobflow.files.systems import Place
from jobflow.files.systems.streams import content_hash
from jobflow.files.transfer import PARTIAL, put_back
from jobflow.model.fileset import ArchiveName, FileRef, FileSet
from jobflow.model.filestore import FileContext
from jobflow.protocols.filesystem import Entry
from jobflow.protocols.store import Record
from jobflow.runtime.ids import random_hex
from jobflow.state.scopes import ARCHIVES, ERASED, PUT_BACK, KnownArchive, Moment
from jobflow.values.errors import ConfigError

logger = logging.getLogger(__name__)

T = TypeVar("T")

PRIVATE = f"{OURS}-work"
_TRY = re.compile(r"(\w{16})-(\w+)-(\d+)-(draft|withdrawn)-(\w{8})-\w+")


class Try(NamedTuple):
    """The name of a subfolder of the private folder."""

    owner: str
    item: str
    version: int
    kind: str  # "draft" for copies on their way in, and "withdrawn" for files on their way out
    spool: str  # a digest that tells the spools apart which share this archive

    @classmethod
    def parse(cls, name: str) -> "Try | None":
        match = _TRY.fullmatch(name)
        return match and cls(match[1], match[2], int(match[3]), match[4], match[5])


class Hidden(NamedTuple):
    """A file that a try has withdrawn, and may yet commit."""

    folder: str
    item: str
    entry: Entry  # named as it was in the archive


def private_files(record: Record | None) -> set[tuple[str, str]]:
    """The subfolder and name of each file that a record places in the private folder."""
    refs = FileSet.of(record).refs if record and record.files else ()
    return {(f, ref.filed_as) for ref in refs for f in (ref.draft, ref.withdrawn) if f and ref.filed_as}


def _strays(folder: str, attempt: Try, entries: Sequence[Entry], record: Record | None) -> list[Entry]:
    """The files of a try that were not committed, and no longer can be."""
    if record is not None and record.version == attempt.version:
        return []
    in_use = private_files(record)
    return [entry for entry in entries if entry.kind != "folder" and (folder, entry.name) not in in_use]


class Archive:
    """One job's `done` or `failed`. Apart from the async ones, its methods block."""

    def __init__(
        self, name: ArchiveName, place: Place, spool: Spool, context: FileContext, dated: str
    ) -> None:
        self._dated = dated
        self.name = name
        self.place = place
        self.filesystem = place.filesystem
        self._spool = spool
        self._context = context
        self._below = spool.root.path_to(place)
        self._own_sentinel = MountSentinel(place)
        self._is_probed = False
        #: Whether files get here by a copy, since no rename reaches it from the spool.
        self.copies = place.filesystem is not spool.filesystem
        #: If not, a rename here may replace a file, so every name must hold its item's id.
        self.publishes: bool = getattr(place.filesystem, "publishes", True)
        #: Vouches for the mount: the archive's own marker, or the spool's if the two are on one mount.
        self.sentinel: MountSentinel = spool.sentinel
        self.needs_sweep = False
        self._marked_id: str | None = None

    @property
    def id(self) -> str:
        """The same for every host and job, however each spells the archive's address."""
        if self._marked_id:
            return self._marked_id
        if self._below is not None:
            return id_of(self._spool.sentinel.folder_id, self._below)
        return f"{self.name} {self._context.stored_as}"  # on a server, where it has no marker

    def folder_for(self, record: Record) -> str:
        """The subfolder that an item is filed in."""
        return self._dated and dated_folder(self._dated, record.created)

    def path_of(self, name: str) -> str:
        return join(self.place.path, name)

    def private_path(self, folder: str, name: str = "") -> str:
        return self.path_of(f"{PRIVATE}/{folder}/{name}" if name else f"{PRIVATE}/{folder}")

    def stat(self, path: str) -> Entry | None:
        """None means that nothing is there, and not that the mount has dropped."""
        return self.confirm(lambda: self.filesystem.stat(path))

    def is_free(self, name: str) -> bool:
        quick, path = getattr(self.filesystem, "is_free", None), self.path_of(name)
        return quick(path) if quick else self.filesystem.stat(path) is None

    def confirm(self, look: Callable[[], T]) -> T:
        """On a server, only the watched folder has a marker."""
        is_marked = has_mounts(self.filesystem) and (self._below is not None or not self.filesystem.remote)
        return self.sentinel.confirm(look) if is_marked else look()

    def holds(self, path: str, entry: Entry, ref: FileRef) -> bool:
        """Whether the file at a path has the content that was filed. Its inode and its mtime may differ."""
        if entry.kind == "folder" or entry.size != ref.size:
            return False
        if ref.digest is None or entry.kind != "file":
            return entry.fingerprint == ref.fingerprint
        with suppress(FileNotFoundError):
            return content_hash(self.filesystem, path).hex() == ref.digest
        return False

    # The mount.

    async def connect(self) -> None:
        """Raise `FolderUnavailableError` if the archive's mount has dropped. The spool must be connected."""
        context, root = self._context, self._spool.sentinel
        if self.filesystem.remote:  # a server that is away says so itself
            return None
        name = f"{self.name} {root.folder_id[:16]} {context.stored_as}"
        note = await ARCHIVES.get(context.store, name)
        places, copies = note.value
        ours = self._below or self.place.address
        is_known = ours in places.values() or (bool(places) and root.place.address not in places)
        is_known |= note.error is not None
        self.copies |= copies and is_known
        if not self._is_probed:
            await context.run_sync(self._probe)
        if self._below is not None and not self.copies:
            return None
        await context.run_sync(self._check_mount, is_known)
        value = KnownArchive({**places, root.place.address: ours}, self.copies)
        if value != note.value:
            await context.run_sync(self._own_sentinel.make_final)
            if not await note.write(context.store, value, context.clock.time()):
                return await self.connect()
        return None

    def _probe(self) -> None:
        """Linux refuses a rename between mounts before it looks for the file. Elsewhere, filing finds out."""
        if not self.copies and self.filesystem.stat(self.place.path) is not None:
            with suppress(NotADirectoryError, PermissionError):
                self._marked_id = self._own_sentinel.read()  # by a job that knows it by its full path
            try:
                self.filesystem.move(self.path_of(f"{OURS}-nothing"), f"{self._spool.path}.nothing")
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                self._spool.sentinel.require()
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                self.copies = True
            self._is_probed = True

    def _check_mount(self, is_known: bool) -> None:
        sentinel = self._own_sentinel
        if not sentinel.in_place():
            folder_id = sentinel.read()
            if folder_id is None and is_known:
                raise sentinel.dropped()
            if not folder_id:
                make_folder_and_parents(self.filesystem, self.place.path)
                new_id = sentinel.id_from_above() or id_of(self._context.station, self.place.address)
                folder_id = sentinel.write(new_id, replace=folder_id is not None)
            if folder_id == self._spool.sentinel.folder_id:
                raise ConfigError(
                    f"{self.name}={self.place.address!r} is the watched folder under another name, or has a "
                    f"copy of its {OURS}. Use another folder."
                )
            sentinel.accept()
            self.sentinel, self._marked_id = sentinel, folder_id
        # Made only here, and never removed, so that no copy can be written into the bare mount point.
        if self.stat(self.path_of(PRIVATE)) is None:
            self.filesystem.make_folder(self.path_of(PRIVATE))

    @property
    def _has_own_mount(self) -> bool:
        return self.sentinel is self._own_sentinel

    def remove_marker_drafts(self) -> None:
        if self._has_own_mount:
            self._own_sentinel.remove_drafts()

    def make(self) -> None:
        """Make the archive when it is first needed, or again after someone has removed it."""
        if (entry := self.stat(self.place.path)) is None:
            make_folder_and_parents(self.filesystem, self.place.path)
        elif entry.kind == "file":
            raise NotADirectoryError(errno.ENOTDIR, "A file is in the place of the folder", self.place.path)

    # The private folder.

    def begin(self, record: Record, kind: Literal["draft", "withdrawn"]) -> str:
        """Make the subfolder for one try. Nothing else ever moves a file into it."""
        self.needs_sweep = True
        folder = f"{self._spool.owner}-{record.id}-{record.version}-{kind}-{self._spool_mark}-{random_hex(4)}"
        for tries_left in (2, 1, 0):  # a sweep removes the private folder when that is empty
            try:
                if not self._has_own_mount:
                    self.filesystem.make_folder(self.path_of(PRIVATE))
                self.filesystem.make_folder(self.private_path(folder))
                break
            except FileNotFoundError:
                self.sentinel.require()
                if not tries_left:
                    raise
        return folder

    def withdrawn_paths(self, record: Record, ref: FileRef) -> Iterator[str]:
        """Where any try has hidden one of a record's files. It needs no marker, so a client may ask."""
        for folder in self._walk_private():
            if (each := Try.parse(folder)) and (each.item, each.kind) == (record.id, "withdrawn"):
                yield f"{PRIVATE}/{folder}/{ref.filed_as}"

    def is_withdrawn(self, names: Collection[str]) -> bool:
        """Whether a try of this store's has a file of one of these names in hand at this moment."""
        return any(
            (each := Try.parse(folder)) and each.kind == "withdrawn" and self._is_ours(each, take_all=False)
            for folder, entries in (self._list_private() or {}).items()
            if any(entry.name in names for entry in entries)
        )

    def sync(self, paths: Iterable[str]) -> None:
        self.filesystem.sync(dict.fromkeys(paths))
        self.sentinel.require_after_sync(self.filesystem)

    def sync_above(self, paths: Sequence[str]) -> None:
        """Make it durable that these files have come or gone."""
        below = (path.removeprefix(self.path_of("")) for path in paths)
        self.sync(folder for name in below for folder in folders_of(self.place.path, name))

    def require_private(self, folder: str) -> None:
        """A subfolder stays for as long as a record names it. If it is missing, this is another archive."""
        if self.filesystem.renames and self.stat(path := self.private_path(folder)) is None:
            raise ConfigError(
                f"They were on their way through {PRIVATE}/{folder}, which is not in {self.place.address!r}. "
                f"If {self.name}= was changed, move that folder to {path!r}. If it was deleted, create it."
            )

    @property
    def _spool_mark(self) -> str:
        return digest(f"{self._spool.sentinel.folder_id} {self._spool.relative}")

    async def sweep(self, *, take_all: bool = False) -> list[Hidden]:
        """Undo the tries that can no longer be committed. Gives what the others have withdrawn."""
        context, self.needs_sweep = self._context, False
        try:
            # The listing first: a record that is read after it is no older than any try in it.
            listed = await context.run_sync(self._list_private)
            if listed is None:
                return []
            tries = {
                name: each for name in listed if (each := Try.parse(name)) and self._is_ours(each, take_all)
            }
            records = await context.store.get([each.item for each in tries.values()])
            unknown = {each.item for each in tries.values()} - records.keys()
            erased = {note.name for note in await ERASED.read(context.store, unknown)} if unknown else set()
            if any(
                each.kind == "withdrawn" and _strays(folder, each, listed[folder], records.get(each.item))
                for folder, each in tries.items()
            ):  # first, so that whoever misses one of them on its way back can tell
                now = context.clock.time()
                await PUT_BACK.put(context.store, "put_back", Moment(now), now)
            return await context.run_sync(lambda: list(self._undo(listed, tries, records, erased)))
        except BaseException:
            self.needs_sweep = True
            raise

    def _is_ours(self, attempt: Try, take_all: bool) -> bool:
        owner = self._spool.owner
        abandoned = attempt.spool == self._spool_mark and (take_all or is_gone(attempt.owner, owner))
        return abandoned or is_same_store(attempt.owner, owner)

    def _list_private(self) -> dict[str, list[Entry]] | None:
        return None if self.stat(self.path_of(PRIVATE)) is None else self._walk_private()

    def _walk_private(self) -> dict[str, list[Entry]]:
        listed: dict[str, list[Entry]] = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in walk(self.filesystem, self.path_of(PRIVATE), lambda _: True):
                folder, _, name = entry.name.partition("/")
                listed.setdefault(folder, []).extend([entry._replace(name=name)] if name else [])
        return listed

    def _undo(
        self,
        listed: Mapping[str, Sequence[Entry]],
        tries: Mapping[str, Try],
        records: Mapping[str, Record],
        erased: Collection[str],
    ) -> Iterator[Hidden]:
        for folder, attempt in tries.items():
            record = records.get(attempt.item)
            if record is not None and record.version == attempt.version:
                self.needs_sweep = True
                files = (entry for entry in listed[folder] if entry.kind != "folder")
                yield from (Hidden(folder, record.id, e) for e in files if attempt.kind == "withdrawn")
                continue
            is_over = record.version > attempt.version if record else attempt.item in erased
            for entry in _strays(folder, attempt, listed[folder], record):
                self._undo_file(folder, attempt, entry, is_over)
            if all(where != folder for where, _ in private_files(record)):
                for entry in reversed(listed[folder]):
                    if entry.kind == "folder":
                        self.filesystem.remove_folder(self.private_path(folder, entry.name))
                self.filesystem.remove_folder(self.private_path(folder))
        if not self._has_own_mount:
            self.filesystem.remove_folder(self.path_of(PRIVATE))

    def _undo_file(self, folder: str, attempt: Try, entry: Entry, record_is_newer: bool) -> None:
        path = self.private_path(folder, entry.name)
        # Without its record, a whole draft may be the only copy. A withdrawal by copy is one for deletion.
        is_garbage = record_is_newer if attempt.kind == "draft" else not self.filesystem.renames
        if is_garbage or entry.name == PARTIAL:
            logger.info("Removing a copy of %r that was never committed", entry.name)
            self.filesystem.remove(path)
        else:
            logger.info("Putting back %r, which was left under a private name", entry.name)
            put_back(self.filesystem, path, entry, self.place.path, entry.name, attempt.item)
