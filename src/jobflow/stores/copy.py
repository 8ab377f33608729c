"""Moving everything from one store to another."""

import time
from threading import Event

from jobflow.protocols.store import Store
from jobflow.stores.base import SqlStore
from jobflow.stores.reading import COLUMNS
from jobflow.stores.session import SqlSession
from jobflow.values.errors import ConfigError, StateError

_PAGE = 500


async def copy_store(source: Store, target: Store) -> None:
    """Copy all records and notes into an empty store, which takes over the source's id.

    Stop every engine first, and use only the target afterwards. The copy is one transaction: if it is
    interrupted the target stays empty, and it can be run again. The source is not changed.
    """
    if not isinstance(source, SqlStore) or not isinstance(target, SqlStore):
        raise ConfigError(
            f"copy_store() was given a {type(source).__name__} and a {type(target).__name__}. "
            "Use a SQLiteStore or a PostgresStore for each."
        )
    if (await source.open()).id == (await target.open()).id:
        raise StateError(f"{target!r} is {source!r} itself, or already a complete copy of it.")

    cancelled = Event()

    def copy(old: SqlSession, new: SqlSession) -> None:
        # The source is locked too: an item submitted to it during the copy would be left behind.
        with old.exclusively(), new.exclusively():
            for store, session in ((source, old), (target, new)):
                if live := [lease.station for lease in session.leases(time.time()) if lease.remaining > 0]:
                    raise StateError(
                        f"{store!r} is in use by {', '.join(live)}. Stop every engine, "
                        "or wait for the lease of a killed one to lapse."
                    )
            if any(new.rows(f"SELECT 1 FROM jobflow_{table} LIMIT 1") for table in ("records", "notes")):
                raise StateError(f"{target!r} is not empty. Copy into a new file or schema.")
            _copy_tables(old, new, cancelled)

    try:
        await source.write(lambda old: target.write_blocking(lambda new: copy(old, new)))
    finally:
        cancelled.set()
    await target.open()


def _copy_tables(old: SqlSession, new: SqlSession, cancelled: Event) -> None:
    def copy_table(table: str, columns: str, order: str) -> None:
        """Page through a table by its unique, leading columns."""
        key_length = order.count(",") + 1
        after, key = "", ()
        while rows := old.rows(f"SELECT {columns} FROM {table} {after} ORDER BY {order} LIMIT {_PAGE}", *key):
            if cancelled.is_set():
                raise StateError("The copy was cancelled.")
            new.load(table, columns, rows)
            after, key = f"WHERE ({order}) > ({', '.join('?' * key_length)})", rows[-1][:key_length]

    new.order(old.orders())  # first, so that each record finds its line
    copy_table("jobflow_records", f"seq, phase, place, {COLUMNS.replace(' seq,', '')}", "seq")
    copy_table("jobflow_notes", "scope, name, revision, body", "scope, name")
    # Lapsed leases tell the next engine whose running records to take back.
    new.execute("DELETE FROM jobflow_leases")
    copy_table("jobflow_leases", "station, renewed, expires", "station")
    new.finish_loading()
    new.execute(
        "UPDATE jobflow_meta SET id = ?, revision = ?", *old.rows("SELECT id, revision FROM jobflow_meta")[0]
    )
