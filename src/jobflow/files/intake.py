"""Taking files into a spool and recording their items, with no harm from an engine that wakes up late.

One engine at a time polls a job, but one that was paused does not know that it has been replaced. So each
poller holds a token, a note that it rewrites before it sweeps the spool, and every take has four steps:

1. Make the folder.
2. Check the token. A successor comes after this, so its sweep will find the folder.
3. Move the files, and sync them.
4. Record the items in one transition with the token. If that is refused, the successor adopts the files.
"""

import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from jobflow.files import recovery
from jobflow.files.duplicates import Duplicates
from jobflow.files.recovery import Adoption, Orphan
from jobflow.files.settings import FileSettings
from jobflow.files.spool import COPIED, WRITTEN, Manifest, Move, Spool, Unique, ref_of
from jobflow.files.staging import is_written
from jobflow.files.steps import commit, for_each, spread
from jobflow.model import rules
from jobflow.model.fileset import FileRef, FileSet
from jobflow.model.filestore import FileContext
from jobflow.model.found import Found
from jobflow.protocols.filesystem import FileChangedError
from jobflow.protocols.store import Note, Record, Transition, Where
from jobflow.state.scopes import INTAKE, LOCKS, Holder, MailReceipt
from jobflow.values.errors import JobflowError

logger = logging.getLogger(__name__)

_LEFT_OVER = "its files were found without a record, and no job can tell what is to be done with them"


class OvertakenError(JobflowError):
    """What a poller knew of its folder is out of date, as after another engine's turn. It must look again."""


class Take(NamedTuple):
    """The files for one item."""

    manifest: Manifest
    failure: str | None = None  # why the item is to fail at once


class _Arrival(NamedTuple):
    """Files that are in the spool, and are about to get a record."""

    files: FileSet
    data: Any = None
    failure: str | None = None


class Intake:
    """The poller's side of a `FileStore`."""

    def __init__(
        self, spool: Spool, file_settings: FileSettings, duplicates: Duplicates, context: FileContext
    ) -> None:
        self._spool = spool
        self._file_settings = file_settings
        self._duplicates = duplicates
        self._context = context
        self._token = INTAKE.absent(context.stored_as)
        self.stranded = 0  # the files of other stores
        #: The sources of takes that are begun and not finished. Taking them anew would split a batch.
        self.claimed: set[str] = set()
        self.obstacle: Exception | None = None  # what kept the last sweep from finishing one

    async def take(self, takes: Sequence[Take]) -> list[Exception | None]:
        """Make an item of each, and give the errors. One whose files have all gone makes none."""
        context, spool = self._context, self._spool
        with self._recovering_on_error():
            uniques = await spread(
                context, spool.filesystem, takes, lambda take: spool.prepare(take.manifest)
            )
            prepared = {
                u: take.manifest for u, take in zip(uniques, takes, strict=True) if isinstance(u, str)
            }
            batch = await context.run_sync(spool.write_batch, prepared)
            await self._check_token([*prepared, batch] if batch else list(prepared))
            results = await spread(
                context, spool.filesystem, list(zip(takes, uniques, strict=True)), self._move
            )
            await context.run_sync(self._finish, takes, uniques, results)
            await self._record([result for result in results if isinstance(result, _Arrival)])
            if batch and not spool.needs_recovery:
                await context.run_sync(spool.remove_batch, batch)
        return [result if isinstance(result, Exception) else None for result in results]

    def _move(self, prepared: tuple[Take, str | Exception]) -> _Arrival | None:
        (manifest, failure), unique = prepared
        if isinstance(unique, Exception):
            raise unique
        if not (refs := self._spool.take(unique, manifest)):
            return None
        # A file that was given up on is unsettled, so that a retry cannot complete it as it is.
        since = None if failure is None else self._context.clock.time()
        files = FileSet(unique, tuple(refs), unsettled_since=since, lacks=tuple(manifest.lacks))
        return _Arrival(files, None, failure)

    def _finish(self, takes: Sequence[Take], uniques: Sequence[object], results: Sequence[object]) -> None:
        spool = self._spool
        for take, unique, result in zip(takes, uniques, results, strict=True):
            if not isinstance(result, _Arrival) and not (isinstance(unique, str) and self._clear(unique)):
                spool.needs_recovery = True
                self.claimed.update(move.source for move in take.manifest.moves)
        self._sync([result for result in results if isinstance(result, _Arrival)])

    def _clear(self, unique: str) -> bool:
        with suppress(OSError):
            return self._spool.clear_if_empty(unique)
        return False

    async def receive(self, data: Any, contents: Mapping[str, bytes]) -> None:
        """Make an item of files that come as content. Once this returns, their source may let go of them."""
        spool = self._spool

        def write() -> _Arrival:
            spool.sentinel.require()
            unique, moves = spool.make_new(WRITTEN), []
            for name, content in contents.items():
                spool.write(unique, name, io.BytesIO(content))
                if (entry := spool.stat(unique, name)) is None:
                    raise FileChangedError(f"Another engine has cleared {spool.path_of(unique)!r}.")
                moves.append(Move("", entry))
            spool.write_manifest(unique, Manifest(moves, data=data))
            arrival = _Arrival(FileSet(unique, tuple(ref_of(move.entry) for move in moves)), data)
            self._sync([arrival])
            return arrival

        with self._recovering_on_error():
            arrival = await self._context.run_sync(write) if contents else _Arrival(FileSet("", ()), data)
            await self._record([arrival])

    async def recover(self, *, take_all: bool) -> None:
        """Adopt what lies in the spool without a record. With `take_all`, other stores' files too."""
        context, spool = self._context, self._spool
        spool.needs_recovery = False
        with self._recovering_on_error():
            await self._seize_token()
            orphans, self.stranded = await recovery.find_orphans(spool, context, take_all=take_all)
            self.claimed, self.obstacle = set(), None
            if not orphans:
                return
            adoptions = await context.run_sync(self._plan, orphans)
            await self._check_token([each.unique for each in adoptions if each.unique and each.folders])
            await self._record(await context.run_sync(self._adopt, adoptions))

    def _plan(self, orphans: Sequence[Orphan]) -> list[Adoption]:
        adoptions = []
        for tries in recovery.takes_of(self._spool, orphans):
            try:
                adoptions.append(recovery.plan(self._spool, tries))
            except OSError as error:
                self._postpone(tries[-1][1] or Manifest(()), error)
        # A take that was prepared from a listing of another's half-taken batch has fewer files.
        return sorted(adoptions, key=lambda adoption: -len(adoption.manifest.moves))

    def _adopt(self, adoptions: Sequence[Adoption]) -> list[_Arrival]:
        arrivals, now = [], self._context.clock.time()
        for adoption in adoptions:
            manifest, refs = adoption.manifest, list[FileRef]()
            try:
                if self.claimed.isdisjoint(move.source for move in manifest.moves if move.source):
                    refs = recovery.gather(self._spool, adoption)
            except OSError as error:
                self._postpone(manifest, error)
            if refs and adoption.unique:
                logger.info("Adopted %r", [ref.name for ref in refs])
                is_whole = manifest.data is not None  # it was written here, and its manifest came last
                since, lacks = None if is_whole else now, tuple(manifest.lacks)
                files = FileSet(adoption.unique, tuple(refs), unsettled_since=since, lacks=lacks)
                arrivals.append(_Arrival(files, manifest.data if files.inputs else None))
        self._sync(arrivals)
        return arrivals

    def _postpone(self, manifest: Manifest, error: OSError) -> None:
        logger.info("Cannot adopt %r yet: %r", [move.entry.name for move in manifest.moves], error)
        self.obstacle, self._spool.needs_recovery = error, True
        self.claimed.update(move.source for move in manifest.moves)

    def _sync(self, arrivals: Sequence[_Arrival]) -> None:
        if arrivals:
            self._spool.sync_items(arrival.files for arrival in arrivals)

    @contextmanager
    def _recovering_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._spool.needs_recovery = True
            raise

    # The token.

    async def _seize_token(self) -> None:
        context, ours = self._context, Holder(self._context.station)
        await self._require_lock(ours)
        self._token = await INTAKE.put(context.store, context.stored_as, ours, context.clock.time())
        # Again after the write: whoever gets the poll lock later will sweep, and so seize the token in turn.
        await self._require_lock(ours)

    async def _require_lock(self, ours: Holder) -> None:
        context = self._context
        if context.job.poller and (await LOCKS.get(context.store, context.job.name)).value != ours:
            raise OvertakenError

    async def _check_token(self, prepared: Sequence[str]) -> None:
        if await INTAKE.get(self._context.store, self._token.name) != self._token:
            logger.info("Job %r takes nothing for now: another engine has taken over", self._token.name)
            await self._context.run_sync(for_each, prepared, self._spool.clear_if_empty)
            raise OvertakenError

    # Recording.

    async def _record(self, arrivals: Sequence[_Arrival]) -> None:
        if not arrivals:
            return
        context = self._context
        records, notes = await self._without_repeats(arrivals)
        if self._file_settings.deduplicate:
            records, claims = await self._duplicates.mark(records)
            notes += claims
        token = self._token.replaced_by(self._token.value)
        [written] = await commit(context, [Transition(added=records, notes=[token, *notes])])
        if written is not None:
            self._token = INTAKE.decode(written[0])
        # The first try may have been accepted, and its answer lost.
        elif not records or not await context.store.get([records[0].id]):
            logger.info("Job %r leaves what it took to the engine that has taken over", context.job.name)
            raise OvertakenError
        else:
            self._spool.needs_recovery = True
        context.announce(records)

    async def _without_repeats(self, arrivals: Sequence[_Arrival]) -> tuple[list[Record], list[Note]]:
        """The records to add, and their receipts. Files that an item has already are dropped."""
        context, receipt_for = self._context, self._file_settings.receipt_for
        keys = [key for each in arrivals if (key := _key_of(each.files))]
        holders = await context.store.find(Where(origin=context.job.name, keys=keys)) if keys else ()
        seen: set[object] = {holder.key for holder in holders}
        records, receipts = [], []
        for files, data, failure in arrivals:
            key = mark = _key_of(files)
            receipt = None if data is None or receipt_for is None else receipt_for(data)
            if receipt is not None:
                mark, failure = receipt.name, receipt.failure
                seen.update(note.name for note in await receipt.scope.read(context.store, [mark]))
            if mark is not None and mark in seen:
                await self._check_token(())  # or that item may be a successor's, made of this very folder
                logger.info("Dropping %r, which an item has already", [ref.name for ref in files.refs])
                if files.refs:
                    copies = [ref.name for ref in files.refs if key or ref.role != "output"]
                    await context.run_sync(self._spool.discard, files.unique, copies)
                continue
            seen.add(mark)
            records.append(record := self._record_of(_Arrival(files, data, failure), key))
            if receipt:
                receipts.append(receipt.scope.absent(receipt.name).replaced_by(MailReceipt(record.id)))
        return records, receipts

    def _record_of(self, arrival: _Arrival, key: str | None) -> Record:
        context, (files, data, failure) = self._context, arrival
        found = Found(data, key=key, priority=self._file_settings.priority, tags=self._file_settings.tags)
        if not files.refs:
            return context.record_of(found, failure=failure)
        record = context.record_of(found, Unique.parse(files.unique).item, files, failure)
        has_lost_data = data is None and is_written(files.unique)  # a restore forgot their retry
        if files.inputs and context.job.poller and not has_lost_data:  # the shared home has no job
            return record
        logger.info("Filing %r in failed: no item has them", [ref.name for ref in files.refs])
        return rules.ended(record, "cancelled", context.clock.time(), reason=_LEFT_OVER)


def _key_of(files: FileSet) -> str | None:
    """Two engines can each copy one version of a file. The key lets only one of them record it."""
    label = Unique.parse(files.unique).label
    return label[1:] if label[:1] == COPIED else None
