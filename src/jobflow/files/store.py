"""The `FileStore`, which owns an item's files from their arrival to their deletion, whatever brought them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial

from jobflow.files import beside, upgrade
from jobflow.files.archive import Archive
from jobflow.files.claims import Claims
from jobflow.files.duplicates import Duplicates
from jobflow.files.filing import Filing
from jobflow.files.finder import find
from jobflow.files.handles import HashedFile, MovedFile, StoredFile
from jobflow.files.intake import Intake
from jobflow.files.listing import remove_tree
from jobflow.files.sentinel import RootSentinel
from jobflow.files.settings import FileSettings
from jobflow.files.spool import Spool, owner_of
from jobflow.files.staging import Pending, Staging
from jobflow.files.steps import StepResult, commit_steps, for_each
from jobflow.files.verify import Verifier
from jobflow.files.withdrawal import Withdrawal
from jobflow.files.withdrawn import Withdrawn
from jobflow.model import rules
from jobflow.model.files import Handles
from jobflow.model.fileset import RUNNABLE, ArchiveName, FileRef, FileSet, FileState
from jobflow.model.filestore import FileCheck, FileContext, LifetimesOf
from jobflow.protocols.store import Record, Transition
from jobflow.values.errors import ConfigError, FolderUnavailableError, StoreUnavailableError

#: How often, in seconds, the spool and the archives are swept when nothing suggests that they need it.
SWEEP_INTERVAL = 600


class FileStore:
    """The `ItemFiles` of a job that takes its files into a spool. Pollers hand them over to `intake`."""

    def __init__(self, file_settings: FileSettings, context: FileContext) -> None:
        self._file_settings = file_settings
        self._context = context
        self.filesystem = file_settings.root.filesystem
        self.sentinel = RootSentinel(file_settings.root, context, makes_root=file_settings.is_made)
        spool = self.spool = Spool(self.sentinel, context.stored_as)
        self._archives: dict[ArchiveName, Archive] = {
            "done": Archive("done", file_settings.done, spool, context, file_settings.dated.get("done", "")),
            "failed": Archive(
                "failed", file_settings.failed, spool, context, file_settings.dated.get("failed", "")
            ),
        }
        self._verifier = Verifier(spool, file_settings)
        self._duplicates = Duplicates(
            context, spool.filesystem, lambda f, ref: spool.path_of(f.unique, ref.name)
        )
        self.intake = Intake(spool, file_settings, self._duplicates, context)
        self._next_sweep = 0.0
        self._just_planned: set[Record] = set()  # by the last call of `finalize`

    @property
    def keep(self) -> float | None:
        return (
            self._file_settings.keep.total_seconds()
            if isinstance(self._file_settings.keep, timedelta)
            else None
        )

    async def connect(self, *, create: bool) -> None:
        if not self.spool.owner:
            self.spool.owner = owner_of(await self._context.store.open())
        await self.sentinel.connect(create=create)

    # For the poller.

    def needs_sweep(self) -> bool:
        return self.spool.needs_recovery or self._full_sweep_is_due()

    def _full_sweep_is_due(self) -> bool:
        slot = self._context.slot
        return (
            slot.requested and "swept" not in slot.memory
        ) or self._context.clock.monotonic() >= self._next_sweep

    async def sweep(self) -> None:
        """Deal with whatever a crash left without a record. A poller calls this before it takes more."""
        context = self._context
        await self.connect(create=True)
        await self.intake.recover(take_all=context.slot.adopt)
        if not self._full_sweep_is_due():
            return
        await context.run_sync(self.sentinel.remove_drafts)
        if self._file_settings.receipt_for is not None:
            await context.run_sync(upgrade.remove_mail_drafts, self.spool)
        for archive in self._archives.values():
            # Connecting also marks an archive before its mount can drop. Filing reports what goes wrong.
            with suppress(OSError, ConfigError):
                await archive.connect()
                await archive.sweep(take_all=context.slot.adopt)
                await context.run_sync(archive.remove_marker_drafts)
        context.slot.memory["swept"], self._next_sweep = True, context.clock.monotonic() + SWEEP_INTERVAL

    # For attempts.

    def handles(self, record: Record, copies: ExitStack | None, *, is_held: bool = False) -> Handles:
        spool, files = self.spool, FileSet.of(record)

        def handle(name: str, ref: FileRef) -> StoredFile:
            # A step records only its inputs' digests, and a bucket's versions need none.
            kind = HashedFile if ref.role == "input" and spool.filesystem.renames else StoredFile
            stored = kind(spool.filesystem, spool.path_of(files.unique, ref.name), name, ref.size, copies)
            return stored if is_held else MovedFile(stored, partial(find, spool, self._archives, record, ref))

        outputs = {name: handle(name, ref) for name, ref in files.outputs.items()}
        return Handles([handle(ref.name, ref) for ref in files.inputs], outputs)

    def before_step(self, record: Record, now: float) -> FileCheck:
        check = self._verifier.before_step(record, now)
        if check.result == "intact" and record.history:
            return beside.before_step(self.spool, record, check)
        return check

    def before_commit(self, record: Record, now: float) -> FileCheck:
        return self._verifier.before_commit(record, now)

    async def staging(self, pending: Pending) -> Staging:
        """For files that are written here, and not taken. The shared home is made when it is first needed."""
        await self.connect(create=self._file_settings.is_made)
        return Staging(self.spool, self._context.job.name, pending)

    # For the finalizer.

    async def finalize(
        self, records: Sequence[Record], lifetimes: LifetimesOf
    ) -> Sequence[Record | Exception | None]:
        untried, self._just_planned = self._just_planned, set()
        await self.connect(create=False)
        batches, results = defaultdict(list), dict[str, Record | Exception | None]()
        for record in records:
            batches[record.file_state, self._archive_for(record)].append(record)
        for (state, name), batch in batches.items():
            archive = self._archives[name]
            try:
                steps = await self._step(state, archive, batch, lifetimes, untried.issuperset(batch))
            except (OSError, ConfigError) as error:
                steps = [error] * len(batch)
            stored = await commit_steps(self._context, steps)
            if state == FileState.FILING:
                self._just_planned.update(each for each in stored if isinstance(each, Record))
            results.update(zip((record.id for record in batch), stored, strict=True))
        for archive in self._archives.values():
            if archive.needs_sweep:
                with suppress(OSError, StoreUnavailableError):  # it stays due
                    await archive.sweep()
        return [results[record.id] for record in records]

    @staticmethod
    def _archive_for(record: Record) -> ArchiveName:
        files = FileSet.of(record)
        return files.archive or ("done" if record.state == "done" and not files.previous else "failed")

    async def _step(
        self,
        state: str | None,
        archive: Archive,
        records: Sequence[Record],
        lifetimes: LifetimesOf,
        is_first_try: bool,
    ) -> Sequence[StepResult]:
        if state in RUNNABLE:
            return await self._duplicates.review(records)
        if state == FileState.DISCARDING:
            return await self._context.run_sync(for_each, records, self._discard)
        await archive.connect()
        filing = Filing(self.spool, archive, self._verifier, self._context, lifetimes, is_first_try)
        withdrawal = Withdrawal(self.spool, archive, self._context, lifetimes)
        match state:
            case FileState.FILING:
                return await filing.plan(records)
            case FileState.PUBLISHING:
                return await filing.publish(records)
            case FileState.FILED:
                return await withdrawal.expire(records)
            case FileState.RECALLING | FileState.EXPIRING:
                return await withdrawal.withdraw(records)
            case FileState.RESTORING:
                return await Withdrawn(self.spool, archive, self._context).restore(records)
            case FileState.DELETING:
                return await Withdrawn(self.spool, archive, self._context).delete(records)
            case _:
                located = await self._context.run_sync(upgrade.locate, records, self.spool, archive)
                pairs = zip(records, located, strict=True)
                return [await self._upgrade(*pair, archive, filing, lifetimes) for pair in pairs]

    def _discard(self, record: Record) -> Transition:
        spool, files = self.spool, FileSet.of(record)
        remove_tree(spool.filesystem, spool.path_of(files.unique))
        spool.sync_items([files])
        if spool.contents(files.unique):  # on a dropped mount, it found nothing to do
            raise FolderUnavailableError(f"The folder {spool.root.address!r} was away for a moment.")
        return Transition(rules.advanced(record, "deleted", self._context.clock.time()))

    async def _upgrade(
        self,
        record: Record,
        files: FileSet | Exception,
        archive: Archive,
        filing: Filing,
        lifetimes: LifetimesOf,
    ) -> StepResult:
        if isinstance(files, Exception):
            return files
        if files.archive is not None:
            # Format 1 made no claims.
            filed = rules.filed(record, files, lifetimes(record), self._context.clock.time())
            names = {ref.filed_as for ref in files.refs if ref.filed_as and ref.role != "reason"}
            claims = await Claims.read(self._context, archive, names, [record])
            unclaimed = [name for name in sorted(names) if not claims.holder(name)]
            is_needed = rules.may_be_withdrawn(filed, lifetimes(record))
            return Transition(filed, notes=[claims.taken(name, record) for name in unclaimed if is_needed])
        return (await filing.plan([record._replace(files=files.encode())]))[0]
