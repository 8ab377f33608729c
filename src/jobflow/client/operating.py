"""Managing jobs while they run."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from jobflow.client.catalog import entry_for
from jobflow.client.check import check
from jobflow.client.overview import read_overview
from jobflow.client.paging import PAGE
from jobflow.client.renaming import carry_over
from jobflow.client.session import Session
from jobflow.config import build_job, make_definition
from jobflow.model import repairs, rules
from jobflow.model.fileset import TAKEN
from jobflow.model.history import with_entry
from jobflow.model.item import UNFINISHED, Item
from jobflow.model.notes import FINAL_STATES, SYSTEM_PREFIX, JobEntry, JobState, Position, Signal
from jobflow.model.repairs import Order
from jobflow.protocols.store import Record, Where
from jobflow.runtime.ids import new_ids
from jobflow.state.addition import Addition
from jobflow.state.scopes import LOCKS, PROFILES, Action, Holder
from jobflow.values import checks
from jobflow.values.errors import ConfigError, StateError, did_you_mean


def _changeable(name: str) -> str:
    if name.startswith(SYSTEM_PREFIX):
        raise StateError(f"{name!r} is a system job, and cannot be changed.")
    return name


def _active(session: Session, name: str) -> JobEntry:
    entry = session.catalog.require(_changeable(name))
    if entry.state != "active":
        raise StateError(f"{name!r} is in the state {entry.state!r}, and only an active job works.")
    return entry


async def run_now(session: Session, name: str) -> Item | None:
    now = session.clock.time()
    record = rules.created(new_ids()(), name, now, slot=now)
    addition = Addition(session.store)

    async def add() -> Item | None:
        entry = _active(session, name)
        if entry.manual:
            raise StateError(f"{name!r} is a manual step, so it has nothing to run. Use release.")
        return None if entry.poller else session.item((await addition.add([record], now))[0])

    if (item := await session.do(add, name)) is None:
        await request_look(session, name)
    return item


async def request_look(session: Session, name: str, *, adopt: bool = False) -> None:
    send = session.signal_sender(Signal(session.clock.time(), job=name, adopt=adopt))

    async def request() -> None:
        if not _active(session, name).poller:
            raise StateError(f"{name!r} has no poller.")
        await send()

    await session.do(request, name)


def _in_state(entry: JobEntry, name: str, state: str, now: float) -> JobEntry:
    entry = entry._replace(damage=None)
    if state == entry.state:
        return entry
    if entry.state in FINAL_STATES:
        raise StateError(f"{name!r} is {entry.state}, which is final. It cannot become {state!r}.")
    if state == "new":
        raise StateError(f"{name!r} cannot become 'new' again. To pause it, use 'hold'.")
    if entry.state == "new":  # its schedule starts now
        return entry._replace(state=state, since=now, active_since=now)
    return entry._replace(state=state, active_since=now if state == "active" else entry.active_since)


def _state(state: str) -> str:
    return str(checks.choice(state, "state", [each.value for each in JobState]))


async def set_state(session: Session, name: str, state: str) -> None:
    wanted = _state(state)

    def edit(*_: object) -> JobEntry:
        return _in_state(session.catalog.require(name), name, wanted, session.clock.time())

    await session.do(partial(session.catalog.edit, [_changeable(name)], edit))


def _require_stored(name: str, entry: JobEntry | None) -> None:
    if entry is not None and entry.source == "code":
        raise StateError(
            f"{name!r} is defined in code. Change it there, or put it on hold. "
            "Once no code has it any more, remove(..., retired=True) forgets it."
        )


async def define(
    session: Session, name: str, kind: str, state: str | None, settings: Mapping[str, Any]
) -> None:
    _changeable(checks.label(name, "name"))
    wanted = None if state is None else _state(state)
    definition = make_definition(checks.label(kind, "kind"), settings, session.registry)
    job = build_job(name, definition, session.registry, stand_in=True)

    def edit(position: Position | None, _: str, earlier: JobEntry | None) -> JobEntry:
        _require_stored(name, earlier)
        if earlier is not None and earlier.state in FINAL_STATES:
            raise StateError(f"{name!r} is {earlier.state}, which is final. Remove it, and define it anew.")
        for setting, target in (("then", job.then), ("on_error", job.on_error)):
            if target not in (None, name) and (refusal := session.routes.refusal(str(target))):
                raise ConfigError(f"{setting}={target!r}: {refusal}")
        for fault in check([job], elsewhere=session.catalog.entries.keys()):
            if fault.certain:
                raise ConfigError(fault.message)
        now = session.clock.time()
        entry = entry_for(
            job, earlier, now, position=position, source="stored", state="new", definition=definition
        )
        return _in_state(entry, name, wanted or entry.state, now)

    async def store() -> None:
        if not session.registry.has_handler(kind):
            await _require_kind_elsewhere(session, kind)
        await carry_over(session, [job], "stored")
        old = await session.catalog.old_positions([name])
        await session.catalog.edit([name], partial(edit, old.get(name)))

    await session.do(store)


async def _require_kind_elsewhere(session: Session, kind: str) -> None:
    profiles = [note.value for note in await PROFILES.read(session.store)]
    known = {*session.registry.names("handlers"), *(name for profile in profiles for name in profile.kinds)}
    if kind not in known:
        raise ConfigError(
            f"kind={kind!r} is not registered here or in a running engine. Register it with kinds={{...}} "
            f"or a jobflow.handlers entry point.{did_you_mean(kind, known)}"
        )


async def remove(session: Session, name: str, items: str, *, retired: bool) -> None:
    store, why = session.store, f"{name!r} was removed"

    def edit(*_: object) -> JobEntry:
        entry = session.catalog.require(name)
        if not retired:
            _require_stored(name, entry)
        # Its definition stays, because engines need its folder to file what it took.
        return entry._replace(source="removed")

    async def unfinished() -> list[Record]:
        # Those that have moved on to other jobs still need this one's folder.
        wheres = (
            Where(job=name, states=UNFINISHED),
            Where(origin=name, states=UNFINISHED, file_states=TAKEN),
        )
        return list(
            {record.id: record for where in wheres for record in await store.find(where, PAGE)}.values()
        )

    async def delete() -> None:
        edit()
        if retired and session.catalog.entries[name].source == "code":
            overview = await read_overview(session)
            if stations := overview.runners.get(name) or overview.lookers.get(name):
                raise StateError(f"{name!r} is still in the code of the engine {stations[0]}.")
        if feeders := [
            job for job, entry in session.catalog.entries.items() if entry.then == name and job != name
        ]:
            raise StateError(f"{feeders[0]!r} sends its items to {name!r}. Change its then= first.")
        while records := await unfinished():
            if items == "refuse":
                raise StateError(f"{name!r} has unfinished items. Let them finish, or pass items='cancel'.")
            now = session.clock.time()
            await store.update([repairs.cancelled(record, Order(reason=why), now) for record in records], now)
            await session.operated(
                Action("cancelled", tuple(record.id for record in records), now, None, why)
            )
        await session.catalog.edit([name], edit)

    _changeable(name)
    await session.do(delete, name)


async def unlock(session: Session, name: str, item: str | Item | None, order: Order) -> int:
    store = session.store

    async def free() -> int:
        session.catalog.require(_changeable(name))
        now, freed = session.clock.time(), 0
        running = await store.find(Where(job=name, states=["running"]))
        if item is not None:
            wanted = (await session.record(item)).id
            running = [record for record in running if record.id == wanted]
        else:
            lock = await LOCKS.get(store, name)
            freed = int(bool(lock.value.station and await lock.write(store, Holder(), now)))
        returned = [
            rules.returned(r)._replace(
                history=with_entry(r, "unlocked", now, station=r.station, by=order.by, reason=order.reason)
            )
            for r in running
        ]
        stale = await store.update(returned, now)
        ids = tuple(record.id for record in running if record.id not in stale)
        await session.operated(Action("unlocked", ids, now, order.by, order.reason))
        return freed + len(running) - len(stale)

    return await session.do(free, name)
