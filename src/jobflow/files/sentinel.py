"""The marker file that tells a real folder from the empty mount point that a dropped mount leaves."""

import hashlib
import io
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from jobflow.files.listing import make_folder_and_parents, read_text, write_text
from jobflow.files.names import OURS, join, leaf, parent
from jobflow.files.systems import Place
from jobflow.model.fileset import SHARED_HOME, TAKEN
from jobflow.model.filestore import FileContext
from jobflow.model.item import UNFINISHED
from jobflow.protocols.filesystem import FileSystem
from jobflow.protocols.store import Where
from jobflow.runtime.ids import random_hex
from jobflow.state.codec import Stored
from jobflow.state.scopes import FOLDERS, PROFILES, KnownFolder
from jobflow.values.data import to_json
from jobflow.values.errors import FolderUnavailableError

T = TypeVar("T")

MARKER = f"{OURS}/folder-id"
_SHARE = re.compile("//[^/]+/[^/]+")  # on Windows, where no folder is above it


def id_of(*facts: str) -> str:
    """Not random: two jobs may mark a folder at once, and not everywhere can the first marker win."""
    return hashlib.sha256(to_json(facts).encode()).hexdigest()


def has_mounts(filesystem: FileSystem) -> bool:
    """All but a bucket have."""
    return filesystem.renames or not filesystem.remote


class MountSentinel:
    """One folder's marker file. Its methods block."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._path = join(place.path, MARKER)
        self._accepted: str | None = None  # the marker's fingerprint

    def accept(self) -> None:
        """Take the marker that is there now for the right one."""
        entry = self.place.filesystem.stat(self._path)
        self._accepted = entry.fingerprint if entry else None

    def in_place(self) -> bool:
        entry = None if self._accepted is None else self.place.filesystem.stat(self._path)
        return entry is not None and entry.fingerprint == self._accepted

    def require(self) -> None:
        if not self.in_place():
            raise FolderUnavailableError(f"The folder {self.place.address!r} has gone, or lost its marker.")

    def require_after_sync(self, synced: FileSystem) -> None:
        """On a dropped mount there is nothing to sync, and no error."""
        if has_mounts(synced):
            self.require()

    def confirm(self, look: Callable[[], T]) -> T:
        """Repeat a look that found nothing, once the marker shows that the mount is there.

        The marker alone would not do: the mount may have been away for the first look, and be back by now.
        """
        if found := look():
            return found
        self.require()
        return look()

    def read(self) -> str | None:
        text = read_text(self.place.filesystem, self._path)
        return text and text.strip()

    def id_from_above(self) -> str | None:
        """The id that this folder has for the nearest marked folder that holds it, if there is one."""
        above, below = self.place.path, ""
        while parent(above) not in ("", above) and not _SHARE.fullmatch(above):
            above, below = parent(above), f"{leaf(above)}/{below}".rstrip("/")
            with suppress(PermissionError):
                if outer := read_text(self.place.filesystem, join(above, MARKER)):
                    return id_of(outer.strip(), below)
        return None

    def write(self, folder_id: str, *, replace: bool) -> str:
        """Give the folder an id, unless someone else is first, and return the one that it has."""
        filesystem, draft = self.place.filesystem, f"{self._path}.{random_hex(8)}"
        filesystem.make_folder(parent(self._path))
        write_text(filesystem, draft, folder_id)
        with suppress(FileExistsError, FileNotFoundError):  # another was first, and may have tidied up
            (self._replace if replace else self._publish)(draft)
        filesystem.remove(draft)
        if not (written := self.read()):
            raise FolderUnavailableError(f"The folder {self.place.address!r} did not keep its {MARKER}.")
        return written

    def _publish(self, draft: str) -> None:
        filesystem = self.place.filesystem
        try:
            filesystem.publish(draft, self._path)
        except io.UnsupportedOperation:
            if filesystem.stat(self._path) is None:
                filesystem.move(draft, self._path)

    def _replace(self, draft: str) -> None:
        filesystem = self.place.filesystem
        try:
            filesystem.move(draft, self._path)
        except FileExistsError:
            # Some servers never rename over a file. A kill in between leaves what looks like a dropped mount.
            if self.read() == "":
                filesystem.remove(self._path)
            self._publish(draft)

    def make_final(self) -> None:
        """Before the store hears of a marker, see that a power cut cannot undo it."""
        self.remove_drafts()
        self.place.filesystem.sync([self._path, parent(self._path), self.place.path, parent(self.place.path)])

    def remove_drafts(self) -> None:
        filesystem, folder = self.place.filesystem, parent(self._path)
        for entry in filesystem.list(folder):
            if entry.kind == "file" and entry.name.startswith(f"{leaf(MARKER)}."):
                filesystem.remove(join(folder, entry.name))

    def dropped(self) -> FolderUnavailableError:
        return FolderUnavailableError(
            f"The folder {self.place.address!r} has no {MARKER}, so it looks like a dropped mount. "
            "If it was replaced on purpose, create that file in it, empty."
        )


class RootSentinel(MountSentinel):
    """The marker of the folder that holds a job's spool, and what the store knows of that folder."""

    def __init__(self, root: Place, context: FileContext, *, makes_root: bool) -> None:
        super().__init__(root)
        self._context = context
        self._makes_root = makes_root
        self.folder_id = ""
        self._new_id: str | None = None  # of a folder that is marked, and that the store has not heard of

    async def connect(self, *, create: bool) -> None:
        context, address = self._context, self.place.address
        if self._accepted is not None and await context.run_sync(self.in_place):
            return None
        note = await FOLDERS.get(context.store, context.stored_as)
        known_id, places = note.value
        addresses = tuple(sorted({*places, address}))
        if known_id is None and self._makes_root and not (create or note.error):
            create = bool(await context.run_sync(self.read))  # marked by a client that could not say so
        if known_id is None and not (create or note.error):
            # There is nothing to reach yet. The address tells this host's dropped mount from a new folder.
            if address in places or await note.write(
                context.store, KnownFolder(None, addresses), context.clock.time()
            ):
                return None
            return await self.connect(create=create)
        # A folder that was there before is a dropped mount, and must not be rebuilt.
        if create and self._makes_root and not await self._was_there(note):
            await context.run_sync(make_folder_and_parents, self.place.filesystem, self.place.path)
        folder_id = await context.run_sync(self._read_id)

        if folder_id is None and await self._was_there(note):
            raise self.dropped()
        follows = self._successors_mark(known_id)
        is_expected = known_id in (None, folder_id) or (follows and (folder_id or "").endswith(follows))
        if folder_id and not is_expected and await self._in_use():
            raise FolderUnavailableError(
                f"The folder {address!r} is not the one that {context.job.name!r} is working in: "
                f"its {MARKER} differs. Check the mount or, to change folders, empty that file."
            )
        if not folder_id:
            if not create:
                raise FolderUnavailableError(f"The folder {address!r} has no {MARKER}. Is it mounted?")
            replaces = folder_id is not None
            new_id = id_of(context.station, address) + (follows if replaces else "")
            folder_id = await context.run_sync(partial(self.write, new_id, replace=replaces))

        if context.job.name == SHARED_HOME and known_id not in (None, folder_id):
            addresses = (address,)  # or clients without `files=` would go to the folder that it replaced
        if (known := KnownFolder(folder_id, addresses)) != note.value:
            await context.run_sync(self.make_final)
            self._new_id = None if known_id else folder_id
            if not await note.write(context.store, known, context.clock.time()):
                return await self.connect(create=create)
        self.folder_id, self._new_id = folder_id, None
        return await context.run_sync(self.accept)

    def _successors_mark(self, known_id: str | None) -> str:
        """How the id ends of a folder that replaces the shared one, which always counts as in use.

        By that it is accepted, even if its maker died before the store heard of it.
        """
        return id_of(known_id)[:16] if known_id and self._context.job.name == SHARED_HOME else ""

    def accept_if_new(self) -> bool:
        """After a `connect` that failed only to tell the store of the job's first folder, do without that."""
        if self._new_id is not None:
            self.folder_id = self._new_id
            self.accept()
        return self._new_id is not None

    async def _was_there(self, note: Stored[KnownFolder]) -> bool:
        """Whether this place should have a marker already."""
        known_id, places = note.value
        if known_id is None:
            return bool(note.error)
        return self.place.address in places or await self._in_use()

    async def _in_use(self) -> bool:
        """Whether the known folder holds work or is served elsewhere, so that this one cannot replace it."""
        context, job = self._context, self._context.job.name
        if job == SHARED_HOME:
            return True  # any client may be using it, and clients do not show in the store
        if await context.store.find(Where(origin=job, states=UNFINISHED, file_states=TAKEN), 1):
            return True
        leases = await context.store.leases(context.clock.time())
        others = [
            lease.station for lease in leases if lease.remaining > 0 and lease.station != context.station
        ]
        profiles = [note.value for note in await PROFILES.read(context.store, others)]
        return any(job in profile.run or job in profile.poll for profile in profiles)

    def _read_id(self) -> str | None:
        filesystem, path = self.place.filesystem, self.place.path
        try:
            folder_id = self.read()
            if folder_id is None and ((root := filesystem.stat(path)) is None or root.kind != "folder"):
                filesystem.list(path)  # a link, or a prefix with no keys, may yet be a folder
        except (FileNotFoundError, NotADirectoryError):
            remedy = f" To begin a new one, create it with an empty {MARKER}." if self._makes_root else ""
            raise FolderUnavailableError(
                f"The folder {self.place.address!r} does not exist.{remedy}"
            ) from None
        return folder_id
