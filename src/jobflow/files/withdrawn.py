"""Restoring or deleting files whose withdrawal is committed, by private names that no later file can have."""

import errno
from collections.abc import Sequence

from jobflow.files import transfer
from jobflow.files.archive import Archive
from jobflow.files.listing import make_folders
from jobflow.files.names import parent
from jobflow.files.spool import DRAFT, ONE_FILE, Manifest, Move, Spool, Unique, ref_of
from jobflow.files.steps import StepResult, for_each
from jobflow.model import rules
from jobflow.model.fileset import FileRef, FileSet
from jobflow.model.filestore import FileContext
from jobflow.protocols.filesystem import Entry, FileChangedError
from jobflow.protocols.store import Record, Transition
from jobflow.runtime.ids import random_hex
from jobflow.values.errors import FolderUnavailableError


class Withdrawn:
    """One batch of files that were withdrawn from one archive."""

    def __init__(self, spool: Spool, archive: Archive, context: FileContext) -> None:
        self._spool = spool
        self._archive = archive
        self._context = context
        self._now = context.clock.time()

    async def restore(self, records: Sequence[Record]) -> list[StepResult]:
        return list(await self._context.run_sync(for_each, records, self._restore))

    async def delete(self, records: Sequence[Record]) -> list[StepResult]:
        return list(await self._context.run_sync(for_each, records, self._delete))

    def _source(self, ref: FileRef) -> tuple[str, Entry | None]:
        """The path of a withdrawn file, and its entry unless it has moved on."""
        archive = self._archive
        assert ref.withdrawn is not None
        assert ref.filed_as is not None
        if archive.filesystem.renames:
            path = archive.private_path(ref.withdrawn, ref.filed_as)
            return path, archive.stat(path)
        entry = archive.stat(path := archive.path_of(ref.filed_as))
        is_ours = entry is not None and (entry.fingerprint, entry.modified) == (ref.fingerprint, ref.modified)
        return path, entry if is_ours else None

    def _remove(self, ref: FileRef) -> None:
        archive, (path, entry) = self._archive, self._source(ref)
        archive.needs_sweep = True
        if archive.filesystem.renames:
            archive.filesystem.remove(path)
        elif entry is not None:  # it still has its shared name
            archive.filesystem.remove(path, entry)
        if self._source(ref)[1] is not None:  # on a dropped mount, it found nothing to do
            raise FolderUnavailableError(f"The folder {archive.place.address!r} was away for a moment.")
        archive.sync_above([path])

    # Deleting.

    def _delete(self, record: Record) -> Transition:
        files = FileSet.of(record)
        for ref in files.refs:
            if ref.withdrawn:
                self._remove(ref)
        refs = tuple(ref.bare() for ref in files.refs)
        return Transition(rules.advanced(record, "deleted", self._now, files._replace(refs=refs)))

    # Restoring.

    def _restore(self, record: Record) -> Transition:
        spool, files = self._spool, FileSet.of(record)
        wanted = [ref for ref in files.refs if ref.role != "reason"]
        spool.make(files.unique)
        if Unique.parse(files.unique).label[:1] != ONE_FILE:  # for whoever finds the folder without a record
            moves = [Move("", Entry(r.name, "file", r.size, 0, r.fingerprint), r.role) for r in wanted]
            spool.write_manifest(files.unique, Manifest(moves, lacks=files.lacks))
        drafts: list[str] = []
        with transfer.discarded_on_error(spool.filesystem, drafts):
            refs = tuple(
                r if r.role == "reason" else self._bring(files.unique, r, drafts) for r in files.refs
            )
        if drafts:  # copies are committed before their sources are removed
            return Transition(record._replace(files=files._replace(refs=refs).encode()))

        restored = []
        for ref in files.refs:
            if ref.role == "reason":
                if ref.withdrawn:
                    self._remove(ref)
                continue
            entry = spool.stat(files.unique, ref.name)
            if entry is not None and entry.fingerprint != ref.fingerprint and ref.role == "input":
                files = files._replace(unsettled_since=self._now)  # a copy, or its writer was not finished
            restored.append(ref.bare() if entry is None else ref_of(entry, ref.role)._replace(keep=ref.keep))
        files = files._replace(refs=tuple(restored), archive=None, dated="")
        spool.sync_items([files])
        return Transition(rules.restored(record, files, self._now))

    def _bring(self, unique: str, ref: FileRef, drafts: list[str]) -> FileRef:
        """Move a withdrawn file to the spool. If that needs a new copy, its folder is added to `drafts`."""
        archive, spool = self._archive, self._spool
        if not ref.withdrawn:
            return ref
        (path, entry), target = self._source(ref), spool.path_of(unique, ref.name)
        archive.needs_sweep = True
        make_folders(spool.filesystem, spool.path_of(unique), parent(ref.name))
        if entry is not None and not (ref.draft or archive.copies):
            try:
                archive.filesystem.move(path, target, entry)
            except (FileNotFoundError, FileChangedError):
                if self._source(ref)[1] is not None:
                    raise
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                archive.copies = True
                return self._bring(unique, ref, drafts)
        elif entry is not None:
            is_copied = ref.draft and spool.stat(unique, f"{ref.draft}/{ref.name}")
            if not is_copied or entry.fingerprint != ref.fingerprint:
                folder = DRAFT + random_hex(8)
                spool.filesystem.make_folder(private := spool.path_of(unique, folder))
                drafts.append(private)
                transfer.stage(archive.filesystem, path, entry, spool.filesystem, private, ref.name)
                return ref._replace(draft=folder, fingerprint=entry.fingerprint)
            self._remove(ref)
        else:
            archive.require_private(ref.withdrawn)
            # An earlier try may have been cut off between its removal and its sync.
            archive.sync_above([path])
        if ref.draft and (draft := spool.stat(unique, f"{ref.draft}/{ref.name}")):
            spool.move_in(
                unique, Move(f"{spool.relative}/{unique}/{draft.name}", draft._replace(name=ref.name))
            )
        return ref
