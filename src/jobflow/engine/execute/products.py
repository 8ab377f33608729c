"""Keeping what a step made: its outputs and its parts. They count once its outcome is committed."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from inspect import isasyncgen, isgenerator
from typing import Any, TypeVar, TypeVarTuple

import anyio

from jobflow.engine.execute.attempt import Attempt
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.runtime import Runtime
from jobflow.files import beside
from jobflow.files.handles import StoredFile
from jobflow.files.staging import Pending, Staging
from jobflow.files.store import FileStore
from jobflow.model import rules
from jobflow.model.fileset import SHARED_HOME, FileSet, home_of
from jobflow.model.item import Item
from jobflow.model.outcomes import Fail, Part, Split
from jobflow.model.parts import MAX_DEPTH, MAX_PARTS, MAX_PARTS_BYTES, part_of
from jobflow.model.sources import Source
from jobflow.protocols.store import Record
from jobflow.runtime.ids import new_ids
from jobflow.runtime.threads import Threads
from jobflow.values.errors import ConfigError, StateError

T = TypeVar("T")
Args = TypeVarTuple("Args")


def may_have_made(attempt: Attempt, item: Item, result: Any) -> bool:
    if attempt.has_workspace or isinstance(result, Split):
        return True
    # A path that an earlier step was given may have come along in the item's data.
    return attempt.beside is not None and bool(item.record.history or any(map(_is_lent, item.files)))


def _is_lent(file: object) -> bool:
    return isinstance(file, StoredFile) and file.is_lent


class Products:
    """What one attempt made."""

    def __init__(
        self, runtime: Runtime, loader: JobLoader, threads: Threads, attempt: Attempt, item: Item
    ) -> None:
        self._runtime = runtime
        self._loader = loader
        self._threads = threads
        self._attempt = attempt
        self._item = item
        self._record = item.record
        self._next_id = new_ids()
        self._staging: Staging | None = None
        self._no_staging: Exception = StateError("A part was given files too late.")
        self._parts: list[Record] = []
        self._size = 0

    async def keep(self, result: Any) -> tuple[Record, list[Record]]:
        """Write the files, and give the item's record with its outputs, and the records of its parts."""
        if isinstance(result, Split):  # first, since a generator may write outputs too
            await self._split(result)
        if outputs := await self._in_thread(self._outputs):
            self._record = await self._in_thread(
                self._with_outputs, await self._runtime.patiently(self._open), outputs
            )
        if self._staging is not None:
            await self._in_thread(self._staging.sync)
        return self._record, self._parts

    async def _in_thread(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """The attempt keeps its slot, and is not cancelled, while a thread writes."""
        self._attempt.in_thread = True
        try:
            return await self._threads.run(function, *args)
        finally:
            self._attempt.in_thread = False
            if self._attempt.should_stop:
                self._attempt.cancel()

    async def discard(self) -> None:
        if self._staging is not None:
            with anyio.move_on_after(1, shield=True):
                await self._threads.run(self._staging.discard)

    async def _ancestors(self) -> list[Record]:
        """The item itself, then its parent and so on."""
        line = [self._record]
        while line[-1].parent and (parent := await self._runtime.store.get([line[-1].parent])):
            line += parent.values()
        return line

    async def _open(self) -> Staging:
        """In the home of the item's own files, or else of its parent's, or else in the shared one."""
        if self._staging is None:
            spooled = (each for each in await self._ancestors() if each.files and FileSet.of(each).unique)
            if (home := next(map(home_of, spooled), SHARED_HOME)) == SHARED_HOME:
                await self._runtime.session.homes.require_shared()
            if not isinstance(files := self._loader.files_in(home), FileStore):
                raise ConfigError(f"{home!r} has done=None now, so its folder takes no more files.")
            self._staging = await files.staging(Pending(self._record.id, self._attempt.record.version))
        return self._staging

    # Outputs.

    def _outputs(self) -> dict[str, tuple[Source, bool]]:
        """The source and the `keep` of each, by name. It blocks."""
        attempt, record, found = self._attempt, self._record, dict[str, Source]()
        if attempt.beside is not None:
            files = FileSet.of(record)
            if files.unique and isinstance(store := self._loader.files_in(home_of(record)), FileStore):
                found, removed = beside.changes(store.spool, files, attempt.beside)
                kept = tuple(ref for ref in files.refs if ref not in removed)
                self._record = record._replace(files=files._replace(refs=kept).encode())
            found |= beside.written_beside_copies(files, self._item.files)
        outputs = {name: (source, True) for name, source in found.items()}
        if attempt.has_workspace:
            if attempt.workspace.keeps and not attempt.workspace.path.exists():
                raise ConfigError("its outputs are on another host. Set TMPDIR to a folder that both share.")
            outputs |= {name: (path, keep) for name, path, keep in attempt.workspace.outputs()}
        return outputs

    def _with_outputs(self, staging: Staging, outputs: Mapping[str, tuple[Source, bool]]) -> Record:
        record, now = self._record, self._runtime.clock.time()
        files = FileSet.of(record) if record.files else FileSet("", ())
        if files.unique:
            return record._replace(files=staging.with_outputs(files, outputs).encode())
        files = staging.new_item(record.id, {})._replace(left=files.refs)
        return rules.with_files(record, staging.with_outputs(files, outputs), now)

    # Parts.

    async def _split(self, split: Split) -> None:
        if self._record.failed_in is not None:
            raise ConfigError("an on_error job cannot split the item that it is told of.")
        if refusal := self._runtime.routes.refusal(split.to):
            raise Fail(f"Its parts cannot go to {split.to!r}. {refusal}")
        if split.to == self._record.job and self._attempt.job.ordered_by in self._item.tags:
            raise Fail(f"Its parts cannot go to {split.to!r}, where ordered_by would put them behind it.")
        if len(await self._runtime.patiently(self._ancestors)) > MAX_DEPTH:
            raise Fail(
                f"It cannot be split: it is a part {MAX_DEPTH} levels deep already, which is the limit."
            )
        self._record = self._record._replace(tags=self._item.encoded_tags())
        try:
            # Beforehand, so that a generator stays in one thread, as one that holds a cursor must.
            if not isinstance(split.parts, list | tuple) or any(
                getattr(p, "files", None) for p in split.parts
            ):
                await self._runtime.patiently(self._open)
        except (ConfigError, OSError) as error:
            self._no_staging = error
        if isinstance(parts := split.parts, AsyncIterable):
            async with AsyncExitStack() as stack:
                if isasyncgen(parts):
                    stack.push_async_callback(parts.aclose)
                async for part in parts:
                    await self._in_thread(self._add, part, split.to)
        else:
            await self._in_thread(self._add_all, parts, split.to)

    def _add_all(self, parts: Iterable[Part], to: str) -> None:
        try:
            for part in parts:
                self._add(part, to)
        finally:
            if isgenerator(parts):
                parts.close()

    def _add(self, part: object, to: str) -> None:
        if self._attempt.should_stop:
            raise StateError("The attempt was stopped.")
        if not isinstance(part, Part):
            raise ConfigError(f"Split was given a {type(part).__name__}. Wrap each in Part(data, files=...).")
        now = self._runtime.clock.time()
        record = part_of(self._record, part, self._next_id(), to, self._runtime.routes, now)
        self._size += len(record.data) + len(record.tags)
        if len(self._parts) >= MAX_PARTS or self._size > MAX_PARTS_BYTES:
            limit = f"{MAX_PARTS:,} parts, and {MAX_PARTS_BYTES >> 20} MiB of their data"
            raise Fail(f"Its split is over the limit of {limit}. Split it in stages.")
        if part.files:
            if self._staging is None:
                raise self._no_staging
            record = rules.with_files(record, self._staging.new_item(record.id, part.files), now)
        self._parts.append(record)
