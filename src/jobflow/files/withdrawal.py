"""Taking filed files out of an archive again, for a retry or because their time is up.

`withdraw` renames them into a private folder and checks them there. That is tentative: if its commit is
refused, the archive's sweep puts them back. What follows the commit is in `withdrawn`.

Where a move is a copy, it is conditional on the version, so the file keeps its shared name until then.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from jobflow.files import transfer
from jobflow.files.archive import Archive, Hidden
from jobflow.files.claims import Claims
from jobflow.files.listing import make_folders
from jobflow.files.names import parent
from jobflow.files.spool import Spool, Unique
from jobflow.files.steps import StepResult, for_each
from jobflow.model import rules
from jobflow.model.fileset import TAKEN, FileRef, FileSet, FileState, home_of, search_name
from jobflow.model.filestore import FileContext, LifetimesOf
from jobflow.protocols.filesystem import Entry
from jobflow.protocols.store import Record, Transition, Where
from jobflow.state.scopes import PUT_BACK

logger = logging.getLogger(__name__)

#: The seconds before another look for a file that some other try has hidden.
_RECHECK = 1


class Withdrawal:
    """The withdrawal of one batch from one archive."""

    def __init__(self, spool: Spool, archive: Archive, context: FileContext, lifetimes: LifetimesOf) -> None:
        self._spool = spool
        self._archive = archive
        self._context = context
        self._lifetimes = lifetimes
        self._now = context.clock.time()
        # What a step learns first.
        self._hidden: dict[str, list[Hidden]] = {}  # by name
        self._claims = Claims({}, {})
        self._lost: dict[str, set[str]] = {}  # by record id, the names that a later filing has had
        self._own_spares: set[tuple[str, str | None]] = set()  # a record's id, and a name that has a spare
        self._errors: dict[str, Exception] = {}  # by record id, from the look for spares
        self._incomplete: set[str] = set()  # the ids of the records of which a file was not found

    async def expire(self, records: Sequence[Record]) -> list[StepResult]:
        """For filed records whose time may be up. Settings may have changed since they were filed."""
        self._claims = await self._read_claims(records)
        return [self._left_filed(rules.at_rest(r, self._lifetimes(r), self._now)) for r in records]

    def _left_filed(self, record: Record) -> Transition:
        """It gives up its names, unless its files may yet be withdrawn."""
        is_kept = rules.may_be_withdrawn(record, self._lifetimes(record))
        return Transition(
            record, deleted_notes=[] if is_kept else self._claims.held_by(record, _names(record))
        )

    async def withdraw(self, records: Sequence[Record]) -> list[StepResult]:
        """Any look may miss a file on its way back, so none counts as gone if a sweep has put one back."""
        store = self._context.store
        before = await PUT_BACK.read(store)
        await self._learn(records)
        results: list[StepResult] = list(await self._context.run_sync(for_each, records, self._step))
        if self._incomplete and await PUT_BACK.read(store) != before:
            logger.info("Looking again for missing files, since a sweep has put some back")
            return [None if r.id in self._incomplete else x for r, x in zip(records, results, strict=True)]
        return results

    async def _learn(self, records: Sequence[Record]) -> None:
        for each in await self._archive.sweep():
            self._hidden.setdefault(each.entry.name, []).append(each)
        self._claims = await self._read_claims(records)
        self._lost = {r.id: await self._lost_names(r) for r in records if _lacks_claims(r)}
        spares = await self._context.run_sync(for_each, records, self._with_spares)
        for record, refs in zip(records, spares, strict=True):
            if isinstance(refs, Exception):
                self._errors[record.id] = refs
                continue
            for ref in refs:
                if not await self._is_wanted_by_another(record, ref):
                    self._own_spares.add((record.id, ref.filed_as))

    def _step(self, record: Record) -> Transition | None:
        """An item that gave up its claims takes them again, and forgets the names that it has lost."""
        if record.id in self._errors:
            raise self._errors[record.id]
        if not _lacks_claims(record):
            return self._withdraw(record)
        lost, files = self._lost[record.id], FileSet.of(record)
        if names := [name for name in _names(record) if not self._claims.holder(name) and name not in lost]:
            # First, so that no later filing can take one from now on.
            return Transition(record, notes=[self._claims.taken(name, record) for name in names])
        gone = {name for name in lost if (record.id, name) not in self._own_spares}
        refs = tuple(r._replace(filed_as=None) if r.filed_as in gone else r for r in files.refs)
        return self._withdraw(record._replace(files=files._replace(refs=refs).encode()))

    def _with_spares(self, record: Record) -> list[FileRef]:
        return [ref for ref in FileSet.of(record).refs if self._has_spare(ref)]

    def _has_spare(self, ref: FileRef) -> bool:
        """Whether a sweep has put a file back under a spare name."""
        archive = self._archive
        if not (ref.filed_as and archive.filesystem.renames):
            return False
        name = transfer.spare_name(ref.filed_as, ref.fingerprint)
        return name in self._hidden or archive.stat(archive.path_of(name)) is not None

    async def _is_wanted_by_another(self, record: Record, ref: FileRef) -> bool:
        """Whether another item has filed a look-alike, which has the same spare name, and may want it."""
        deleting = (FileState.EXPIRING, FileState.DELETING)
        return any(
            (theirs.filed_as, theirs.fingerprint) == (ref.filed_as, ref.fingerprint)
            for other in await self._namesakes(record)
            if other.id != record.id and not (record.file_state in deleting and other.file_state in deleting)
            for theirs in FileSet.of(other).refs
        )

    async def _namesakes(self, record: Record) -> list[Record]:
        """The records that have an input with the name of one of its own."""
        searches = (Where(name=search_name(ref.name), file_states=TAKEN) for ref in FileSet.of(record).inputs)
        return [other for where in searches for other in await self._context.store.find(where)]

    async def _lost_names(self, record: Record) -> set[str]:
        """Its names in the archive that a later filing has had, as when someone sent its file in again."""
        own, lost = FileSet.of(record), set[str]()
        for other in await self._namesakes(record):
            files = FileSet.of(other)
            if files.archive == own.archive and (files.filed_at, other.seq) > (own.filed_at, record.seq):
                # Another job's archive may be this one too, but then only a look-alike could mislead.
                is_here, marks = home_of(other) == home_of(record), {r.fingerprint for r in own.refs}
                lost.update(r.filed_as or "" for r in files.refs if is_here or r.fingerprint in marks)
        return lost

    async def _read_claims(self, records: Sequence[Record]) -> Claims:
        names = (name for record in records for name in _names(record))
        return await Claims.read(self._context, self._archive, names, records)

    def _withdraw(self, record: Record) -> Transition | None:
        archive, files = self._archive, FileSet.of(record)
        recalls = record.file_state == FileState.RECALLING
        again = Transition(record._replace(finalize_at=self._now + _RECHECK))
        # If the mount drops while a file is read, the file seems to have gone.
        found = [archive.confirm(partial(self._find, record, ref)) for ref in files.refs]
        for ref in (ref for ref, there in zip(files.refs, found, strict=True) if there is None):
            if self._is_in_hand(record, ref):
                # The new version also ends this record's own tries, so no two can wait for each other.
                logger.info("Waiting for %r, which another try has in hand", ref.filed_as)
                return None if self._is_with_own_try(record, ref) else again
            if ref.filed_as:
                self._incomplete.add(record.id)
            if recalls and ref.role == "input":
                logger.info("%r is no longer in its archive", ref.name)
                error = f"The file {ref.name!r} is no longer in {archive.name}, or was changed there."
                return self._left_filed(rules.not_recalled(record, error, self._lifetimes, self._now))

        folder, refs = None, []
        for ref, there in zip(files.refs, found, strict=True):
            if there is None:
                refs.append(ref._replace(filed_as=None))
                continue
            where, entry = there
            if where is None:
                where = folder = folder or archive.begin(record, "withdrawn")
                hidden_entry = self._hide(ref, entry, folder) if archive.filesystem.renames else entry
                if hidden_entry is None:
                    logger.info("%r changed hands just as it was withdrawn", ref.filed_as)
                    return None if self._is_with_own_try(record, ref) else again
                entry = hidden_entry
            refs.append(
                ref._replace(
                    withdrawn=where,
                    filed_as=entry.name,
                    fingerprint=entry.fingerprint,
                    modified=entry.modified,
                )
            )
        private = [archive.private_path(r.withdrawn, r.filed_as) for r in refs if r.withdrawn and r.filed_as]
        archive.sync_above(private)
        successor = str(Unique.parse(files.unique).successor) if recalls else files.unique
        files = files._replace(unique=successor, refs=tuple(refs), restarts=0)
        withdrawn = rules.advanced(record, "withdrawn", self._now, files)
        return Transition(withdrawn, deleted_notes=self._claims.held_by(record, _names(record)))

    def _is_in_hand(self, record: Record, ref: FileRef) -> bool:
        """Whether a file that was not found may only be on its way."""
        if ref.filed_as is None:
            return False
        names = {ref.filed_as, transfer.spare_name(ref.filed_as, ref.fingerprint)}
        if not names.isdisjoint(self._hidden) or self._claims.may_return_to(ref.filed_as, record):
            return True
        return self._archive.is_withdrawn(names)  # another try may have taken it since the sweep

    def _is_with_own_try(self, record: Record, ref: FileRef) -> bool:
        """If so, the next look goes on from it. A new version would undo that try, time after time."""
        archive = self._archive
        named = [ref._replace(filed_as=name) for name in self._own_names(record, ref)]
        found = archive.confirm(lambda: [p for each in named for p in archive.withdrawn_paths(record, each)])
        paths = map(archive.path_of, found)
        return any((entry := archive.stat(path)) and archive.holds(path, entry, ref) for path in paths)

    def _own_names(self, record: Record, ref: FileRef) -> list[str]:
        """The names under which a record may take one of its files."""
        if ref.filed_as is None:
            return []
        # Only a deletion must prove that the name is still ours. A reason does so by holding its item's id.
        recalls = record.file_state == FileState.RECALLING
        needs_claim, holder = not recalls and ref.role != "reason", self._claims.holder(ref.filed_as)
        names = [ref.filed_as] if holder == record.id or not (holder or needs_claim) else []
        if recalls or (record.id, ref.filed_as) in self._own_spares:
            names.append(transfer.spare_name(ref.filed_as, ref.fingerprint))
        return names

    def _find(self, record: Record, ref: FileRef) -> tuple[str | None, Entry] | None:
        """The private folder that a filed file is in already, if any, and its entry. None if it has gone."""
        archive, recalls = self._archive, record.file_state == FileState.RECALLING
        if ref.filed_as is None:
            return None
        if archive.filesystem.renames:  # in `done`, a later item may have filed the same content unclaimed
            strictly = archive.name == "done" or not (recalls or record.waits_for == "erasure")
        else:  # a file that is moved by a copy keeps its name after its item has given up the claim
            strictly = not recalls or self._claims.holder(ref.filed_as) != record.id
        for name in self._own_names(record, ref):
            for folder, item, entry in self._hidden.get(name, ()):
                path = archive.private_path(folder, name)
                if item == record.id and archive.holds(path, entry, ref):
                    logger.info("Going on from an earlier try at withdrawing %r", name)
                    return folder, entry
            path = archive.path_of(name)
            if (shared := archive.stat(path)) and self._is_ours(path, shared, ref, strictly=strictly):
                return None, shared._replace(name=name)
        return None

    def _is_ours(self, path: str, entry: Entry, ref: FileRef, *, strictly: bool) -> bool:
        """It must have the same content and, `strictly`, also be untouched."""
        is_untouched = entry.fingerprint == ref.fingerprint and ref.modified in (None, entry.modified)
        if is_untouched and not self._archive.filesystem.renames:
            return True
        return (is_untouched or not strictly) and self._archive.holds(path, entry, ref)

    def _hide(self, ref: FileRef, seen: Entry, folder: str) -> Entry | None:
        """A rename takes whatever has the name by then, so what it took is checked."""
        archive, path = self._archive, self._archive.private_path(folder, seen.name)
        with suppress(FileNotFoundError):
            make_folders(archive.filesystem, archive.private_path(folder), parent(seen.name))
            archive.filesystem.move(archive.path_of(seen.name), path, seen)
        entry = archive.stat(path)
        if entry is None:
            return None
        is_same = (entry.fingerprint, entry.identity) == (seen.fingerprint, seen.identity)
        return entry._replace(name=seen.name) if is_same or archive.holds(path, entry, ref) else None


def _names(record: Record) -> list[str]:
    return [ref.filed_as for ref in FileSet.of(record).refs if ref.filed_as]


def _lacks_claims(record: Record) -> bool:
    """Names are given up once nothing is planned for their files: in `done`, at once unless `keep` is set."""
    is_recalled_from_done = record.file_state == FileState.RECALLING and FileSet.of(record).archive == "done"
    return is_recalled_from_done or record.waits_for == "erasure"
