"""Looking after one job's files, from the moment they are taken."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta

import attrs

from jobflow.core import rules
from jobflow.core.context import Context
from jobflow.core.data import Tag
from jobflow.core.filesystem import Entry, FileSystem
from jobflow.core.keeper import Finding
from jobflow.core.parcel import Parcel, Piece
from jobflow.core.poller import Found
from jobflow.core.store import Record
from jobflow.core.times import Forever, format_duration
from jobflow.files.duplicates import Duplicates
from jobflow.files.filing import Filer
from jobflow.files.handles import Candidate, StoredFile
from jobflow.files.listing import unchanged_file
from jobflow.files.marker import FolderMarker
from jobflow.files.names import join
from jobflow.files.queue import QueueFolder, owner_of, piece_of, users_files
from jobflow.files.readiness import Readiness, ask
from jobflow.files.recall import Recall
from jobflow.files.recovery import sweep
from jobflow.files.shelves import Shelves
from jobflow.files.systems import Place

#: A file that keeps changing under its handler is being changed by that handler.
MAX_RESTARTS = 10
#: Whatever the rule, a file that was caught changing is left alone for this many seconds.
LEAST_SETTLING = 1
#: How often, in seconds, the queue is swept when nothing suggests that it needs it.
SWEEP_INTERVAL = 600


@attrs.frozen(kw_only=True)
class Custody:
    """Where a poller's files go, and on what terms."""

    root: Place
    done: Place
    failed: Place
    ready: Readiness
    give_up_after: timedelta
    keep: timedelta | Forever
    priority: int
    tags: Mapping[str, Tag] | None
    deduplicate: bool = False


class QueueKeeper:
    def __init__(self, custody: Custody, context: Context) -> None:
        self._custody = custody
        self._context = context
        self.queue = QueueFolder(custody.root, context.job.name)
        self.marker = FolderMarker(custody.root, context)
        self._filer = Filer(self.queue, {"done": Shelves(custody.done), "failed": Shelves(custody.failed)})
        self._settling = max(custody.ready.quiet_seconds, LEAST_SETTLING)
        self._duplicates = (
            Duplicates(context, self.queue.filesystem, self._path_of) if custody.deduplicate else None
        )
        self._next_sweep = 0.0
        self.stranded = 0

    async def connect(self, *, create: bool) -> None:
        if not self.queue.owner:
            self.queue.owner = owner_of(await self._context.store.open())
        await self.marker.connect(create=create)

    def needs_sweep(self) -> bool:
        context = self._context
        asked = context.slot.requested and "swept" not in context.slot.memory
        return self.queue.untidy or asked or context.clock.monotonic() >= self._next_sweep

    async def recover(self) -> None:
        """Record the files that a crash left in the queue. A poller calls this before it takes more."""
        context = self._context
        found, self.stranded = await sweep(self.queue, context, take_all=context.slot.adopt)
        await self.record(found)
        context.slot.memory["swept"], self._next_sweep = True, context.clock.monotonic() + SWEEP_INTERVAL

    async def record(self, found: Sequence[Found]) -> None:
        """The second half of "take, then record"."""
        custody = self._custody
        if custody.priority or custody.tags:
            found = [attrs.evolve(each, priority=custody.priority, tags=custody.tags) for each in found]
        try:
            if self._duplicates is not None:
                found = await self._duplicates.mark(found)
            ids = await self._context.record(found)
            for ours, recorded in zip(found, ids, strict=True):
                if ours.parcel and recorded != ours.id:
                    await self._context.run_sync(self.queue.drop_copy, ours.parcel)
        except BaseException:
            self.queue.untidy = True
            raise

    def files(self, parcel: Parcel, cleanup: ExitStack | None = None) -> Sequence[StoredFile]:
        return tuple(self._handle(parcel, piece, cleanup) for piece in parcel.inputs)

    def _handle(self, parcel: Parcel, piece: Piece, cleanup: ExitStack | None) -> StoredFile:
        if parcel.shelf is not None and piece.filed_as is not None:
            shelves = self._filer.shelves[parcel.shelf]
            filesystem, path = shelves.filesystem, shelves.path_of(piece.filed_as)
        else:
            filesystem, path = self.queue.filesystem, self.queue.path_of(parcel.unique, piece.name)
        return StoredFile(filesystem, path, piece.name, piece.size, cleanup)

    def _path_of(self, parcel: Parcel, piece: Piece) -> str:
        return self.queue.path_of(parcel.unique, piece.name)

    def is_intact(self, parcel: Parcel) -> bool:
        folder = self.queue.path_of(parcel.unique)
        return bool(parcel.unique) and are_in_place(self.queue.filesystem, folder, parcel)

    def before_step(self, record: Record, now: float) -> Finding:
        parcel = parcel_of(record)
        if not parcel.unique:
            return Finding("superseded", parcel, "it was found with done=None, and its file is taken anew")
        recalled = parcel.recall_from is not None
        if recalled:
            self.marker.require()
            parcel = Recall(self.queue, self._filer.shelves["failed"], parcel).run(now)
        entries = self._look_at(parcel)
        for piece in parcel.inputs:
            if piece.name in entries:
                continue
            if parcel.adopted and not entries:
                return Finding("phantom", parcel)
            if record.failed_in is None:  # an `on_error` job is told of a missing file too
                where = "failed, or was changed there" if recalled else "the queue folder"
                return Finding("unusable", parcel, f"The file {piece.name!r} is no longer in {where}.")
        parcel = parcel._replace(adopted=False)
        if record.failed_in is not None:
            return Finding("intact", parcel)
        if finding := self._change(parcel, entries, now):
            return finding
        return Finding("intact", parcel) if parcel.unsettled_since is None else self._settle(parcel, now)

    def before_commit(self, record: Record, now: float) -> Finding:
        parcel = parcel_of(record)
        # A file that is gone was moved on by its handler, which is the handler's right.
        finding = self._change(parcel, self._look_at(parcel), now)
        if finding is None or record.failed_in is not None:
            return Finding("intact", parcel)
        if parcel.restarts < MAX_RESTARTS:
            return finding._replace(parcel=finding.parcel._replace(restarts=parcel.restarts + 1))
        reason = (
            f"The file changed during {MAX_RESTARTS + 1} attempts. A handler must not write to its input."
        )
        return Finding("unusable", parcel, reason)

    def _look_at(self, parcel: Parcel) -> dict[str, Entry]:
        entries = {}
        for piece in parcel.inputs:
            entry = self.queue.filesystem.stat(self.queue.path_of(parcel.unique, piece.name))
            if entry is not None and entry.kind == "file":
                entries[piece.name] = entry._replace(name=piece.name)
            else:
                self.marker.require()
        return entries

    def _change(self, parcel: Parcel, entries: dict[str, Entry], now: float) -> Finding | None:
        changed = [
            piece
            for piece in parcel.inputs
            if piece.name in entries and entries[piece.name].fingerprint != piece.fingerprint
        ]
        if not changed:
            return None
        pieces = tuple(piece_of(entries[p.name]) if p in changed else p for p in parcel.pieces)
        unsettled = parcel._replace(pieces=pieces, unsettled_since=now)
        reason = f"{changed[0].name!r} changed after it was taken, and must become ready again"
        return Finding(
            "changed" if parcel.unsettled_since is None else "unready", unsettled, reason, self._settling
        )

    def _settle(self, parcel: Parcel, now: float) -> Finding:
        assert parcel.unsettled_since is not None
        unchanged_for, limit = now - parcel.unsettled_since, self._custody.give_up_after.total_seconds()
        if unchanged_for < self._settling - 0.001:  # a due time, less its delay, is not exact in floats
            wait = min(self._settling - unchanged_for, self._settling)
            return Finding("unready", parcel, "its file has not been quiet for long enough", wait)
        for piece in parcel.inputs:
            path = self.queue.path_of(parcel.unique, piece.name)
            file = Candidate(self.queue.filesystem, path, piece.name, piece.size)
            if objection := ask(self._custody.ready, file, unchanged_for):
                if objection.is_error:
                    self.marker.require()  # an outage is not held against the file
                if unchanged_for >= limit:
                    return Finding("unusable", parcel, given_up(piece.name, objection.reason, limit))
                return Finding(
                    "unready", parcel, f"{piece.name!r} is not ready: {objection.reason}", self._settling
                )
        return Finding("intact", parcel._replace(unsettled_since=None))

    def do_chore(self, record: Record, now: float, keep_failed: float | None) -> Record:
        assert record.ended is not None
        parcel = parcel_of(record)
        if not parcel.unique:
            return record._replace(chore_at=None)
        keep = keep_failed
        if record.state == "done":
            keep = None if self._custody.keep == "forever" else self._custody.keep.total_seconds()
        purge_at = None if keep is None else record.ended + keep

        if parcel.recall_from is not None:
            self.marker.require()
            parcel = Recall(self.queue, self._filer.shelves["failed"], parcel).run(now)
        if parcel.shelf is not None:
            self.marker.require()
            self.queue.clear_if_empty(parcel.unique)
            if purge_at is not None and purge_at <= now:
                return record._replace(parcel=self._filer.purge(parcel).encode(), chore_at=None)
            return record._replace(chore_at=purge_at)

        if record.state == "done" and (parcel := self._filer.file_if_alone(parcel)).shelf:
            return record._replace(parcel=parcel.encode(), chore_at=purge_at)
        entries = self.queue.everything_in(parcel.unique)
        present = users_files(entries)
        if any(piece.name not in present for piece in parcel.pieces):
            self.marker.require()
        elif record.state == "done" and (finding := self._change(parcel, present, now)):
            # It changed between the last look and the commit, which a stalled store can keep far apart.
            record = record._replace(parcel=finding.parcel.encode())
            return rules.started_over(record, finding.reason, now, finding.wait)
        if record.state != "done" and self._change(parcel, present, now):
            parcel = parcel._replace(unsettled_since=now)  # so that a retry cannot complete it as it is
        parcel, lingers = self._filer.file(record, parcel, entries)
        return record._replace(parcel=parcel.encode(), chore_at=now if lingers else purge_at)


def are_in_place(filesystem: FileSystem, folder: str, parcel: Parcel) -> bool:
    """Whether a settled parcel's files are unchanged. A server is too slow to be asked in passing."""
    if filesystem.remote or not parcel.is_settled:
        return False
    return all(unchanged_file(filesystem, join(folder, p.name), p.fingerprint) for p in parcel.pieces)


def given_up(name: str, objection: str, seconds: float) -> str:
    return f"{name!r} stayed unchanged for {format_duration(seconds)} and never became ready: {objection}."


def parcel_of(record: Record) -> Parcel:
    assert record.parcel is not None
    return Parcel.decode(record.parcel)
