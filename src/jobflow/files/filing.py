"""Filing an ended item's files in `done` or `failed`, in two commits.

`plan` chooses their names and touches none of them. `publish` moves them. With the names committed first,
whoever finishes a filing knows where the files went, and an engine that is late can only do the same again.
"""

import errno
import io
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from jobflow.files import beside, transfer
from jobflow.files.archive import Archive
from jobflow.files.claims import Claims
from jobflow.files.names import OURS, digest, fitted, folders_of, leaf, parent, spellings
from jobflow.files.reasons import reason_names, reason_text
from jobflow.files.spool import Spool, Unique, ref_of
from jobflow.files.staging import is_written
from jobflow.files.steps import StepResult, spread
from jobflow.files.systems.streams import content_hash
from jobflow.files.targets import targets
from jobflow.files.transfer import Published
from jobflow.files.verify import Verifier
from jobflow.model import rules
from jobflow.model.fileset import OUTPUT, FileRef, FileSet, FileState
from jobflow.model.filestore import FileContext, LifetimesOf
from jobflow.model.history import was_cut_short
from jobflow.protocols.filesystem import Entry
from jobflow.protocols.store import Note, Record, Transition
from jobflow.runtime.ids import random_hex

logger = logging.getLogger(__name__)

#: Markers follow their files, as their writer sent them.
_ORDER = {"input": 0, "output": 1, "marker": 2, "reason": 3, "scrap": 4}


class Filing:
    """The filing of one batch in one archive."""

    def __init__(
        self,
        spool: Spool,
        archive: Archive,
        verifier: Verifier,
        context: FileContext,
        lifetimes: LifetimesOf,
        is_first_try: bool,
    ) -> None:
        """`is_first_try` says that this engine has just planned the batch, so no move was cut off halfway."""
        self._spool = spool
        self._archive = archive
        self._verifier = verifier
        self._context = context
        self._lifetimes = lifetimes
        self._now = context.clock.time()
        # The names that this batch has planned. If two threads pick one at once, only one claim is committed.
        self._chosen: set[str] = set()
        self._touched: dict[str, None] = {}  # the archive's folders that must be synced
        self._is_first_try = is_first_try

    # Planning.

    async def plan(self, records: Sequence[Record]) -> list[StepResult]:
        run_sync = self._context.run_sync
        listed = await spread(self._context, self._spool.filesystem, records, self._list)
        names = (name for each in listed if isinstance(each, FileSet) for name in targets(each).values())
        # The holders are read afresh, since another engine may have filed one of this batch meanwhile.
        claims = await Claims.read(self._context, self._archive, names, ())

        def plan(pair: tuple[Record, FileSet | Record | Exception]) -> StepResult:
            record, files = pair
            if isinstance(files, FileSet):
                return self._plan(record, files, claims)
            return Transition(files) if isinstance(files, Record) else files

        await run_sync(self._archive.make)
        pairs = list(zip(records, listed, strict=True))
        return list(await spread(self._context, self._archive.filesystem, pairs, plan))

    def _list(self, record: Record) -> FileSet | Record:
        """All that is in the item's folder. Or the item's next record, if it must start over instead."""
        files = FileSet.of(record)
        present = self._present(record, files)
        if change := self._verifier.change(files, present, self._now):
            # It changed between the last look and the commit, which a stalled store can keep far apart.
            logger.info("A file of item %s changed after its last step", record.id)
            is_untouched = record.file_state == FileState.FILING and all(
                r.name in present for r in files.inputs
            )
            if record.state == "done" and is_untouched and not is_written(files.unique):
                return rules.started_over(record, change, self._now)
            files = change.files  # unsettled, so that a retry cannot complete it as it is
        refs = [r._replace(role="scrap") if record.state == "done" and not r.keep else r for r in files.refs]
        for name, entry in beside.unlisted(files, present).items():
            is_superseded = OUTPUT.match(name) or (
                entry.kind == "file" and files.name_of(name) in files.outputs
            )
            refs.append(
                ref_of(entry, "scrap" if is_superseded or beside.is_debris(record, present) else "output")
            )
        refs.sort(key=lambda ref: _ORDER[ref.role])
        # Those with a time are there to be filed. A handler may have moved the others away.
        seen = tuple(ref if ref.role == "scrap" else _as_seen(ref, present.get(ref.name)) for ref in refs)
        return files._replace(refs=seen, dated=self._archive.folder_for(record))

    def _present(self, record: Record, files: FileSet) -> dict[str, Entry]:
        """On a server, a lone file that was done at the first try has nothing beside it to list."""
        spool, is_lone = self._spool, len(files.refs) == 1 == len(files.inputs)
        if spool.filesystem.remote and is_lone and record.state == "done" and not was_cut_short(record):
            if not spool.filesystem.renames:  # no sender can write to our copy, so the last look stands
                return {r.name: Entry(r.name, "file", r.size, fingerprint=r.fingerprint) for r in files.refs}
            if inputs := self._verifier.look_at(files):
                return inputs
        return spool.contents(files.unique, (ref.name for ref in files.refs))

    def _plan(self, record: Record, files: FileSet, claims: Claims) -> Transition:
        archive, tag = self._archive, Unique.parse(files.unique).tag
        names = [ref.name for ref in files.refs if ref.modified is not None and ref.filed_as is None]
        plain = targets(files)
        chosen = {name: plain[name] for name in names}
        if not all(self._may_have(name, record, claims) for name in chosen.values()):
            spare = targets(files, tag)
            chosen, notes = {name: spare[name] for name in names}, []
        else:
            notes = [claims.taken(name, record) for name in chosen.values()]
        self._chosen.update(chosen.values())
        refs = [ref._replace(filed_as=chosen.get(ref.name, ref.filed_as)) for ref in files.refs]
        if archive.name == "failed" and record.ended is not None:
            refs += [
                self._write_reason(record, files, ref, ref.filed_as or plain[ref.name])
                for ref in refs
                if ref.role == "input"
            ]
        files = files._replace(refs=tuple(refs), archive=archive.name, previous=None, filed_at=self._now)
        files = self._made_ready(record, files)
        return Transition(rules.advanced(record, "planned", self._now, files), notes=notes)

    def _may_have(self, name: str, record: Record, claims: Claims) -> bool:
        archive = self._archive
        if not archive.publishes or claims.is_moving(name, record):
            return False
        return all(form not in self._chosen and archive.is_free(form) for form in spellings(name))

    def _must_be_recognised(self, record: Record) -> bool:
        """Whether a retry or retention may come for its filed files."""
        return self._archive.name == "failed" or self._lifetimes(record).files is not None

    def _write_reason(self, record: Record, files: FileSet, ref: FileRef, filed_as: str) -> FileRef:
        """It is written in the spool, and travels as the other files do."""
        spool, name = self._spool, f"{OURS}-reason-{random_hex(8)}"
        spool.make(files.unique)
        spool.write(files.unique, name, io.BytesIO(reason_text(record, ref.name).encode()))
        return _as_seen(
            FileRef(name, 0, "", "reason", reason_names(filed_as, "")[0]), spool.stat(files.unique, name)
        )

    def _made_ready(self, record: Record, files: FileSet) -> FileSet:
        """With a draft of each file that cannot be renamed, and the digest that tells each from a look-alike.

        What this changes must be committed before any file moves.
        """
        archive, spool = self._archive, self._spool
        lacks_digest = any(ref.filed_as and not ref.digest for ref in files.refs)
        # Where a move is a copy, it is conditional on the version, which needs no digest.
        hashes = archive.filesystem.renames and (lacks_digest or self._must_be_recognised(record))
        if not (archive.copies or hashes or any(ref.draft for ref in files.refs)):
            return files
        folders, refs = list[str](), list(files.refs)
        with transfer.discarded_on_error(archive.filesystem, folders):
            for index, ref in enumerate(refs):
                if ref.filed_as is None or (entry := spool.stat(files.unique, ref.name)) is None:
                    continue
                if entry.fingerprint != ref.fingerprint:
                    logger.info("%r changed while it was being filed", ref.name)
                    files = files._replace(unsettled_since=self._now)
                    ref = _as_seen(ref, entry)._replace(digest=None)
                path = spool.path_of(files.unique, ref.name)
                if archive.copies or ref.draft:
                    ref = self._staged(record, ref, path, entry, folders)
                elif ref.digest is None and entry.kind == "file":
                    with suppress(PermissionError):  # it is filed all the same, and known by its fingerprint
                        ref = ref._replace(digest=content_hash(spool.filesystem, path).hex())
                refs[index] = ref
        return files._replace(refs=tuple(refs))

    def _staged(self, record: Record, ref: FileRef, path: str, entry: Entry, folders: list[str]) -> FileRef:
        """`folders` holds this try's private folder, once it has needed one."""
        archive, name = self._archive, ref.filed_as or ref.name
        if ref.draft and ref.digest and archive.stat(archive.private_path(ref.draft, name)):
            return ref
        if not folders:
            folders.append(archive.private_path(archive.begin(record, "draft")))
        content = transfer.stage(self._spool.filesystem, path, entry, archive.filesystem, folders[0], name)
        return ref._replace(digest=content, draft=leaf(folders[0]))

    # Publishing.

    async def publish(self, records: Sequence[Record]) -> list[StepResult]:
        moved = await self._publish_all(records)
        planned = (ref.filed_as for record in records for ref in FileSet.of(record).refs)
        actual = (ref.filed_as for each in moved if isinstance(each, FileSet) for ref in each.refs)
        claims = await Claims.read(self._context, self._archive, filter(None, {*planned, *actual}), records)
        steps: list[StepResult] = []
        for record, files in zip(records, moved, strict=True):
            steps.append(self._published(record, files, claims) if isinstance(files, FileSet) else files)
        return steps

    async def _publish_all(self, records: Sequence[Record]) -> list[FileSet | Transition | Exception]:
        context, archive, spool = self._context, self._archive, self._spool
        if not self._is_first_try:  # or `plan` has just made it
            await context.run_sync(archive.make)
        results = await spread(context, archive.filesystem, records, self._publish)
        await context.run_sync(archive.sync, [*self._touched, parent(archive.place.path), archive.place.path])
        filed = [files for files in results if isinstance(files, FileSet)]
        cleared = await spread(context, spool.filesystem, [f.unique for f in filed], spool.clear_if_empty)
        for files, is_cleared in zip(filed, cleared, strict=True):
            if isinstance(is_cleared, Exception):
                raise is_cleared
            if not is_cleared:
                logger.info("Files were added to %s while it was being filed", files.unique)
                spool.needs_recovery = True
        # Where a move is a link and an unlink, a power cut could bring a source back. A cleared folder may
        # still stand, so syncing its parent is not enough.
        await context.run_sync(spool.sync_items, filed)
        return results

    def _publish(self, record: Record) -> FileSet | Transition:
        """The files as they were filed. Or a change that must be committed first."""
        planned = FileSet.of(record)
        if (files := self._made_ready(record, planned)) != planned:
            return Transition(record._replace(files=files.encode()))
        try:
            return self._move_all(record, files)
        except OSError as error:
            if error.errno != errno.EXDEV or any(ref.draft for ref in files.refs):
                raise
        logger.info("%r is on another device, so files are copied there", self._archive.place.address)
        self._archive.copies = True
        return Transition(record._replace(files=self._made_ready(record, planned).encode()))

    def _move_all(self, record: Record, files: FileSet) -> FileSet:
        spool, tag = self._spool, Unique.parse(files.unique).tag
        if spent := [ref.name for ref in files.refs if ref.draft or ref.role == "scrap"]:
            for name in spent:
                spool.remove(files.unique, name)
            spool.sync({files.unique: spent})

        others = targets(files, tag)
        refs, is_tagged, would_split = list[FileRef](), False, self._would_split(files, others)
        inputs = (ref for ref in refs if ref.role == "input")
        for ref in files.refs:
            if ref.role == "reason":
                explained = next(inputs)
                names = reason_names(explained.filed_as or targets(files)[explained.name], tag)
            elif ref.filed_as is not None:
                names = [ref.filed_as, others[ref.name]]
            else:
                refs.append(ref)
                continue
            if parent(ref.filed_as or ""):  # a file may have the name that the subfolder needs
                names.append(fitted(leaf(names[-1]), f"-{digest(names[0])}"))
            # Once one file's name turns out to be taken, those after it keep its stem.
            prefers_tag = (is_tagged or would_split) and ref.role != "reason"
            name, published = self._move(files, ref, names, prefers_tag=prefers_tag)
            is_tagged, would_split = is_tagged or name != names[0], False  # it may have moved earlier
            refs.append(self._as_filed(record, ref, name, published))
        return files._replace(refs=tuple(refs))

    def _would_split(self, files: FileSet, others: Mapping[str, str]) -> bool:
        """Whether the first file could have its planned name, though a later one's has been taken since."""
        if not self._is_first_try:  # a power cut may have undone only some moves, so the name may be ours
            return False
        refs = (ref for ref in files.refs if ref.role != "reason")
        names = [ref.filed_as for ref in refs if ref.filed_as and ref.filed_as != others[ref.name]]
        return not all(map(self._archive.is_free, names[1:])) and self._archive.is_free(names[0])

    def _move(
        self, files: FileSet, ref: FileRef, names: Sequence[str], *, prefers_tag: bool
    ) -> tuple[str, Published | None]:
        """Give a file the first of the names that is free, or find the one that an earlier try gave it."""
        archive, (planned, *spares) = self._archive, dict.fromkeys(names)
        assert ref.filed_as is not None
        if ref.draft:
            source = archive.private_path(ref.draft, ref.filed_as)
            is_there = partial(archive.stat, source)
            archive.needs_sweep, self._touched[parent(source)] = True, None
        else:
            source = self._spool.path_of(files.unique, ref.name)
            is_there = partial(self._spool.stat, files.unique, ref.name)

        def given() -> list[str]:
            return [name for name in spares if archive.filesystem.stat(archive.path_of(name))]

        begun = [] if self._is_first_try else given()
        for name in begun or (spares if prefers_tag and spares else [planned, *spares]):
            own = Unique.parse(files.unique).tag in leaf(name)
            if archive.copies and not ref.draft:
                if is_there():
                    raise OSError(errno.EXDEV, "It must be copied", source)
                break
            with suppress(io.UnsupportedOperation):
                if done := transfer.publish(
                    archive.filesystem, source, archive.place.path, name, is_own_name=own
                ):
                    return name, done
            if not is_there():
                break
            archive.sentinel.require()
            logger.info("%r cannot be filed under that name, and gets another", name)
        else:
            raise FileExistsError(errno.EEXIST, "None of its names is free", archive.path_of(planned))
        if ref.draft:
            archive.require_private(ref.draft)
        logger.info("%r was filed by an earlier try", planned)
        return next(iter(archive.confirm(given)), planned), None

    def _as_filed(self, record: Record, ref: FileRef, name: str, published: Published | None) -> FileRef:
        archive = self._archive
        self._touched |= dict.fromkeys(folders_of(archive.place.path, name))
        # A copy has a fingerprint of its own, and on some mounts a renamed file has too.
        if copy := published and published.entry:
            # Retention needs the exact time, which not every server's answer to a copy has.
            entry = archive.stat(archive.path_of(name)) if self._must_be_recognised(record) else None
            ref = _as_seen(ref, entry if entry and entry.fingerprint == copy.fingerprint else copy)
        else:
            entry = archive.stat(path := archive.path_of(name))
            if entry and entry.size == ref.size and (published or archive.holds(path, entry, ref)):
                ref = _as_seen(ref, entry)
        return ref._replace(filed_as=name, draft=None)

    def _published(self, record: Record, files: FileSet, claims: Claims) -> Transition:
        kept = files._replace(refs=tuple(ref for ref in files.refs if ref.role != "scrap"))
        filed = rules.filed(record, kept, lifetimes := self._lifetimes(record), self._now)
        keeps_claims = rules.may_be_withdrawn(filed, lifetimes)
        notes, deleted = list[Note](), list[Note]()
        for planned, ref in zip(FileSet.of(record).refs, files.refs, strict=True):
            if ref.role == "reason" or ref.filed_as is None or planned.filed_as is None:
                continue
            if planned.filed_as != ref.filed_as and claims.holder(planned.filed_as) == record.id:
                if claims.previous(planned.filed_as):
                    notes.append(claims.handed_back(planned.filed_as))
                else:
                    deleted += claims.held_by(record, [planned.filed_as])
            if not keeps_claims:
                deleted += claims.held_by(record, [ref.filed_as])
            elif claims.holder(ref.filed_as) != record.id:
                notes.append(claims.taken(ref.filed_as, record))
        return Transition(filed, notes=notes, deleted_notes=deleted)


def _as_seen(ref: FileRef, entry: Entry | None) -> FileRef:
    if entry is None:
        return ref
    return ref._replace(size=entry.size, fingerprint=entry.fingerprint, modified=entry.modified)
