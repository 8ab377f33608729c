"""The marker file that tells a job's real folder from an empty mount point."""

import hashlib
import io
import json
from contextlib import suppress

from jobflow.core.context import Context
from jobflow.core.data import to_json
from jobflow.core.errors import FolderUnavailableError
from jobflow.core.ids import random_hex
from jobflow.core.item import UNFINISHED
from jobflow.core.notes import FOLDERS, PROFILES
from jobflow.core.reports import Profile
from jobflow.core.store import Note, Where
from jobflow.files.listing import make_durable, read_text, write_text
from jobflow.files.names import OURS, join, leaf, parent
from jobflow.files.systems import Place

MARKER = f"{OURS}/folder-id"


class FolderMarker:
    def __init__(self, root: Place, context: Context) -> None:
        self._root = root
        self._context = context
        self._path = join(root.path, MARKER)
        self._accepted: str | None = None  # the marker's fingerprint

    def in_place(self) -> bool:
        """Whether the marker that `connect` accepted is still there. It blocks."""
        entry = self._root.filesystem.stat(self._path)
        return entry is not None and entry.fingerprint == self._accepted

    def require(self) -> None:
        """Call this before concluding that a file is gone. It blocks."""
        if not self.in_place():
            raise FolderUnavailableError(f"The folder {self._root.address!r} has gone, or lost its marker.")

    async def connect(self, *, create: bool) -> None:
        context, address = self._context, self._root.address
        if self._accepted is not None and await context.run_sync(self.in_place):
            return None
        notes = await context.store.notes(FOLDERS, [context.job.name])
        note = notes[0] if notes else Note(FOLDERS, context.job.name, to_json([None, []]))
        known_id, places = json.loads(note.value)
        if known_id is None and not create:
            return None  # nothing has been taken from it, so there is nothing to reach
        folder_id = await context.run_sync(self._read)

        if folder_id is None and known_id and (address in places or await self._in_use()):
            raise FolderUnavailableError(
                f"The folder {address!r} has no {MARKER}, so it looks like a dropped mount. "
                "If it was replaced on purpose, create that file in it, empty."
            )
        if folder_id and known_id not in (None, folder_id) and await self._in_use():
            raise FolderUnavailableError(
                f"The folder {address!r} is not the one that {context.job.name!r} is working in: "
                f"its {MARKER} differs. Check the mount or, to change folders, empty that file."
            )
        if not folder_id:
            if not create:
                raise FolderUnavailableError(f"The folder {address!r} has no {MARKER}. Is it mounted?")
            folder_id = await context.run_sync(self._write, folder_id is not None)

        value = to_json([folder_id, sorted({*places, address})])
        if value != note.value:
            await context.run_sync(self._make_final)
            change = note.changed_to(value)
            if not any(await context.store.write_notes([change], context.clock.time())):
                return await self.connect(create=create)
        entry = await context.run_sync(self._root.filesystem.stat, self._path)
        self._accepted = entry.fingerprint if entry else None
        return None

    async def _in_use(self) -> bool:
        """Whether the known folder holds work or is served elsewhere, so that this one cannot replace it."""
        context, job = self._context, self._context.job.name
        if await context.store.find(Where(origin=job, states=UNFINISHED, parcel_has="unique"), 1):
            return True
        leases = await context.store.leases(context.clock.time())
        others = [
            lease.station for lease in leases if lease.remaining > 0 and lease.station != context.station
        ]
        profiles = [Profile.decode(note.value) for note in await context.store.notes(PROFILES, others)]
        return any(job in profile.run or job in profile.poll for profile in profiles)

    def _read(self) -> str | None:
        filesystem = self._root.filesystem
        try:
            text = read_text(filesystem, self._path)
            if text is None and ((root := filesystem.stat(self._root.path)) is None or root.kind != "folder"):
                filesystem.list(self._root.path)  # a link, or a prefix with no keys, may yet be a folder
        except (FileNotFoundError, NotADirectoryError):
            raise FolderUnavailableError(f"The folder {self._root.address!r} does not exist.") from None
        return text and text.strip()

    def _write(self, replace: bool) -> str:
        filesystem, draft = self._root.filesystem, f"{self._path}.{random_hex(8)}"
        # Two jobs may share the folder. They write one id, since not everywhere can the first marker win.
        folder_id = hashlib.sha256(to_json([self._context.station, self._root.address]).encode()).hexdigest()
        filesystem.make_folder(join(self._root.path, OURS))
        write_text(filesystem, draft, folder_id)
        with suppress(FileExistsError, FileNotFoundError):  # another was first, and may have tidied up
            try:
                (filesystem.move if replace else filesystem.publish)(draft, self._path)
            except io.UnsupportedOperation:
                if filesystem.stat(self._path) is None:
                    filesystem.move(draft, self._path)
        filesystem.remove(draft)
        if not (written := self._read()):
            raise FolderUnavailableError(f"The folder {self._root.address!r} did not keep its {MARKER}.")
        return written

    def _make_final(self) -> None:
        """Before the store hears of a marker, see that a power cut cannot undo it, and drop its drafts."""
        filesystem, folder = self._root.filesystem, parent(self._path)
        for entry in filesystem.list(folder):
            if entry.kind == "file" and entry.name.startswith(f"{leaf(MARKER)}."):
                filesystem.remove(join(folder, entry.name))
        make_durable(filesystem, folder, self._root.path)
