"""Carrying a renamed job over. Each step can be repeated, and the last one marks the old name as gone.

Its records get the new name. Its queue folder and its notes keep the first one, as `stored_as`, so no file
moves.
"""

from collections.abc import Collection
from typing import Literal, TypeAlias, get_args

from jobflow.client.paging import pages
from jobflow.client.session import Session
from jobflow.model.fileset import SPOOLED, FileSet
from jobflow.model.item import UNFINISHED
from jobflow.model.job import Job
from jobflow.model.journal import Journal
from jobflow.model.notes import AlertKind, JobEntry
from jobflow.protocols.store import Record, Where
from jobflow.state.scopes import ALERTS, GATES, POSITIONS, PROFILES
from jobflow.values.data import to_json
from jobflow.values.errors import ConfigError

DefinedIn: TypeAlias = Literal["code", "stored"]

#: The seconds within which every engine has heard of a hold.
_HEARD = 1


async def carry_over(session: Session, jobs: Collection[Job], source: DefinedIn) -> None:
    """Move all that is stored under the jobs' `formerly` names. Call it before registering them."""
    catalog = session.catalog
    formerly = {name: entry.formerly for name, entry in catalog.entries.items()}
    formerly |= {job.name: job.formerly for job in jobs}
    for job in jobs:
        new = catalog.current(job.name)
        if job.name in formerly.get(new, ()) and new not in job.formerly:
            raise ConfigError(f"{job.name!r} was renamed to {new!r}. To go back, give it formerly=[{new!r}].")
        for old in job.formerly:
            if old in catalog.entries or await session.store.find(Where(old, states=UNFINISHED), 1):
                await _rename(session, old, job.name, source)


async def _rename(session: Session, old: str, new: str, source: DefinedIn) -> None:
    catalog, store = session.catalog, session.store
    if old in catalog.entries:
        await _inherit(session, old, new, source)
        await _let_attempts_end(session, old)
    for where in (
        Where(files_contain=f'"home":{to_json(old)}'),
        Where(old, states=[*UNFINISHED, "failed", "cancelled"]),
    ):
        async for page in pages(store, where):
            left = list(page)
            while changed := [after for before in left if (after := _renamed(before, old, new)) != before]:
                left = list((await store.get(await store.update(changed, session.clock.time()))).values())
    await store.rename(old, new)
    if entry := catalog.entries.get(old):
        gone = entry._replace(source="removed", renamed_to=new, definition=None, folders=())
        await catalog.edit([old], lambda *_: gone)
        await store.rename(old, new)  # whatever an engine of the old code added until it heard of that


async def _let_attempts_end(session: Session, old: str) -> None:
    """An engine of the old code may still be at work, and could not record what it does from now on."""
    store, clock = session.store, session.clock
    held = session.catalog.entries[old]._replace(state="hold")
    await session.catalog.edit([old], lambda *_: held)
    while live := {lease.station for lease in await store.leases(clock.time()) if lease.remaining > 0}:
        if not any(old in note.value.run for note in await PROFILES.read(store, live)):
            return
        await clock.wait(_HEARD, pace="eager")
        if live.isdisjoint(record.station for record in await store.find(Where(old, states=["running"]))):
            return


async def _inherit(session: Session, old: str, new: str, source: DefinedIn) -> None:
    catalog, store, now = session.catalog, session.store, session.clock.time()
    earlier, stored_as = catalog.entries[old], catalog.stored_as(old)
    if new not in catalog.entries:
        for position in await POSITIONS.read(store, [old]):
            await POSITIONS.put(store, new, position.value, now)
        for gate in await GATES.read(store, [old]):
            await GATES.put(store, new, gate.value, now)
        for alert in await ALERTS.read(store, [f"{kind} {old}" for kind in get_args(AlertKind)]):
            await ALERTS.put(store, alert.name.removesuffix(old) + new, alert.value, now)
    elif catalog.stored_as(new) != stored_as and await store.find(Where(origin=new, file_states=SPOOLED), 1):
        if await store.find(Where(origin=old, file_states=SPOOLED), 1):
            raise ConfigError(
                f"Both {old!r} and {new!r} have files in their queue folders, and one job has only one. "
                f"Let the items of {new!r} end before you add formerly."
            )
        return

    def inherited(_: str, entry: JobEntry | None) -> JobEntry:
        return (entry or earlier._replace(source=source))._replace(stored_as=stored_as)

    await catalog.edit([new], inherited)


def _renamed(record: Record, old: str, new: str) -> Record:
    """The record with the new name in its files and journal, which `Store.rename` leaves alone."""
    if record.files is not None and (files := FileSet.of(record)).home == old:
        record = record._replace(files=files._replace(home=new).encode())
    if record.journal is not None:
        parts, split_in, checkpoints = Journal.of(record)
        checkpoints = {new if job == old else job: calls for job, calls in checkpoints.items()}
        record = record._replace(
            journal=Journal(parts, new if split_in == old else split_in, checkpoints).encode()
        )
    return record
