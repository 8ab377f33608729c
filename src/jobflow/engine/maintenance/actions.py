"""Following what operators do, in whichever process."""

from contextlib import suppress

import anyio

from jobflow.client.erasing import carry_out
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import FLUSH_TIMEOUT, Service
from jobflow.model.events import OperatorActed
from jobflow.protocols.clock import Bell
from jobflow.state.scopes import ACTIONS, ERASING
from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError, StoreUnavailableError
from jobflow.values.times import from_timestamp

#: The seconds for which an action is kept for other engines to see, and between looks for unfinished
#: erasures.
ACTION_LIFE = 60


class Actions(Service):
    """Makes events of operators' actions, and finishes the erasures that were cut off."""

    name = "following of operators"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._bell = Bell()
        self._reading = anyio.Lock(fast_acquire=True)
        self._revision = 0
        self._next_tidying = 0.0
        runtime.topics.notes_changed.subscribe(self._notes_changed)

    def _notes_changed(self, scope: str) -> None:
        if scope == ACTIONS.name:
            self._bell.ring()

    async def join(self) -> None:
        self._revision = max(
            (note.revision for note in await self._runtime.store.notes(ACTIONS.name)), default=0
        )

    async def step(self) -> None:
        clock = self._runtime.clock
        self._bell.clear()
        await self._announce()
        if clock.monotonic() >= self._next_tidying:
            await self._tidy()
        await clock.wait(self._next_tidying - clock.monotonic(), self._bell, pace="routine")

    async def flush(self) -> None:
        await self._announce()
        await self._tidy()

    async def stop(self) -> None:
        with anyio.move_on_after(FLUSH_TIMEOUT / 10), suppress(StoreUnavailableError):
            await self._announce()

    async def _announce(self) -> None:
        runtime = self._runtime
        async with self._reading:
            for note in await ACTIONS.read(runtime.store, after=self._revision):
                what, ids, at, by, reason = note.value
                records = await runtime.store.get(ids) if runtime.hooks.streams else {}
                self._revision = note.revision
                for item_id in ids if runtime.hooks.streams else ():
                    item = runtime.session.item(records[item_id]) if item_id in records else None
                    runtime.hooks.emit(OperatorActed(from_timestamp(at), what, item_id, by, reason, item))

    async def _tidy(self) -> None:
        runtime, now = self._runtime, self._runtime.clock.time()
        self._next_tidying = runtime.clock.monotonic() + ACTION_LIFE
        if old := [
            n.to_delete() for n in await ACTIONS.read(runtime.store) if abs(now - n.value.at) > ACTION_LIFE
        ]:
            await runtime.store.delete_notes(old)
        trouble = None
        for note in await ERASING.read(runtime.store):
            try:
                await carry_out(runtime.session, note.name, note.value)
            except (OSError, ConfigError) as error:
                trouble = f"The files of item {note.name} are still to be erased. {describe_error(error)}"
        if trouble:
            runtime.health.report_problem(None, "erasure", trouble)
        else:
            runtime.health.resolve(None, "erasure")
