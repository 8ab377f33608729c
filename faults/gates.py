"""Where faults strike: every file call and store call of a process passes its gate."""

import asyncio
import errno
from functools import cache

from faults.disk import os_error
from jobflow import StoreUnavailableError
from jobflow.stores import Identity, Record, SQLiteStore

_WRITES = {"add", "update", "exchange", "commit", "delete", "write_notes", "delete_notes", "rename"}


class Gate:
    """One process's way to the world. `strike` picks a fault for a call, if there is to be one."""

    def __init__(self, process, world):
        self._process, self._world = process, world
        self._random = world.random

    def file_call(self, name, paths, call, *, changes):
        process, world = self._process, self._world
        fault = world.strike(process, name, paths, weight=1 if changes else 0.3)
        if fault == "hang":
            process.block(world.long_pause())
        elif process.suspended or self._random.random() < 0.2:
            process.block()
        if fault == "error":
            raise os_error(errno.EIO, paths[0])
        try:
            result = call()
        except OSError as error:
            world.say(process.name, name, *paths, f"-> {type(error).__name__}", error.strerror or "")
            raise
        if changes:
            world.say(process.name, name, *paths)
        if fault == "lost answer":
            raise ConnectionError(errno.ECONNRESET, "The answer was lost")
        return result

    def writes_short(self, path):
        """Whether a copy is to lose its end without a word, as on a share that has run out of quota."""
        return self._world.cuts_copy(self._process, path)

    async def store_call(self, name, call, args, options):
        process, world = self._process, self._world
        writes = name in _WRITES and bool(args[0])
        fault = world.strike(process, name, (), weight=2 if writes else 0.1)
        if fault == "hang":
            await asyncio.sleep(world.long_pause())
        elif process.suspended:
            await asyncio.sleep(0)
        if fault == "error":
            raise StoreUnavailableError("The store cannot be reached.")
        records = list(_records_in(args[0])) if writes else []
        world.recorded.update(record.id for record in records)
        result = await call(*args, **options)
        if records:
            world.say(process.name, name, *records, _refusals(name, result))
        if fault == "lost answer":
            raise StoreUnavailableError("The store's answer was lost.")
        return result


_store = cache(lambda: SQLiteStore(":memory:", threads=False))


def empty_store():
    """The same one each time, emptied. Its schema and compiled SQL would cost an eighth of each run."""

    def empty(session):
        # The records first, since their triggers write to other tables.
        for table in ("jobflow_records", *session.tables() - {"jobflow_meta", "jobflow_lines"}):
            session.execute(f"DELETE FROM {table}")
        session.execute("UPDATE jobflow_meta SET revision = 0")

    _store().write_blocking(empty)
    _store()._listeners.all = ()  # those of killed engines
    return _store()


def gated_store(store, store_id, gate):
    """The shared store behind a gate. Its methods are on a class, where `isinstance` looks for them."""

    def gated(name):
        call = getattr(store, name)
        return staticmethod(lambda *args, **options: gate.store_call(name, call, args, options))

    async def identity():
        return Identity(store_id, "the simulator")

    names = [name for name in dir(store) if not name.startswith("_") and callable(getattr(store, name))]
    own = {"watch": staticmethod(store.watch), "open": staticmethod(identity)}
    return type("GatedStore", (), {name: gated(name) for name in names} | own)()


def _records_in(value):
    if isinstance(value, Record):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _records_in(member)


def _refusals(name, result):
    stale = result.stale if name == "exchange" else result if name == "update" else ()
    return "-> some refused" if stale or (name == "commit" and None in result) else ""
