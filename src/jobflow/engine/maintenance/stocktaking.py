"""Finding the items whose files have moved on without them, as after a restore of the store."""

from collections import defaultdict
from contextlib import suppress

import anyio

from jobflow.client.paging import pages
from jobflow.engine.shared.loader import FilesContext, JobLoader
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.files.store import FileStore
from jobflow.model.fileset import SPOOLED, FileSet, FileState, home_of
from jobflow.model.item import UNFINISHED
from jobflow.protocols.store import Record, Where
from jobflow.state.scopes import FOLDERS
from jobflow.values.errors import ConfigError

_INTERVAL = 10
_IN_SPOOL = (FileState.QUEUED, FileState.SETTLING, FileState.FILING)


class Stocktaking(Service):
    """Looks at all items once, since a restore needs a restart, and then follows those in doubt."""

    name = "stocktaking"

    def __init__(self, runtime: Runtime, loader: JobLoader) -> None:
        self._runtime = runtime
        self._loader = loader
        self._looking = anyio.Lock(fast_acquire=True)
        self._has_begun = False
        self._in_doubt: dict[str, dict[str, str]] = defaultdict(dict)  # by home and id: the item's folder

    async def step(self) -> None:
        await self.flush()
        await self._runtime.clock.wait(_INTERVAL if self._in_doubt else None, pace="routine")

    async def flush(self) -> None:
        async with self._looking:
            if not self._has_begun:
                await self._doubt_all()
                self._has_begun = True
            for home in list(self._in_doubt):
                context = self._loader.files_context(home)
                if context and isinstance(context.files, FileStore):
                    with suppress(OSError, ConfigError):  # `Mounts` reports a folder that is out of reach
                        await self._follow(context, context.files)
                else:
                    del self._in_doubt[home]

    async def _doubt_all(self) -> None:
        store = self._runtime.store
        if not any(note.value.id for note in await FOLDERS.read(store)):
            return
        await self._runtime.session.homes.find()
        async for page in pages(
            store, Where(states=[*UNFINISHED, "failed"], file_states=[*SPOOLED, FileState.FILED])
        ):
            for record in page:
                if record.file_state in _IN_SPOOL or _was_filed_empty(record):
                    # Filing makes an item's folder anew, for its reason.
                    self._in_doubt[home_of(record)][record.id] = (
                        "" if record.ended else FileSet.of(record).unique
                    )

    async def _follow(self, context: FilesContext, files: FileStore) -> None:
        store, health, home = self._runtime.store, self._runtime.health, context.job.name
        await files.connect(create=False)
        present = set(await context.run_sync(files.spool.uniques))

        def has_no_files(record: Record) -> bool:
            own = FileSet.of(record)
            if record.state in ("done", "cancelled") or record.file_state not in _IN_SPOOL:
                return record.state == "failed" and _was_filed_empty(record)
            return bool(own.inputs) and not any(files.spool.stat(own.unique, ref.name) for ref in own.inputs)

        absent = [item for item, unique in self._in_doubt[home].items() if unique not in present]
        records = (await store.get(absent)).values()
        found = await context.run_sync(lambda: list(filter(has_no_files, records)))
        again = await store.get([record.id for record in found])  # one may have been filed meanwhile
        self._in_doubt[home] = {record.id: "" for record in found}
        if not found:
            del self._in_doubt[home]
            health.resolve(home, self.name)
        elif ids := [record.id for record in found if again.get(record.id) == record]:
            message = (
                f"The files of {len(ids):,} item(s) have moved on from the queue folder of {home!r}, as "
                f"after a restore of the store: {', '.join(ids[:5])}. "
                "Check that the files are in done or failed. Then erase those items, which leaves them there."
            )
            health.report_problem(home, self.name, message)


def _was_filed_empty(record: Record) -> bool:
    files = FileSet.of(record)
    return bool(files.inputs and files.filed_at) and not any(ref.filed_as for ref in files.inputs)
