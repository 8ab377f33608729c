"""Define a recycle-bin cleanup while the engine runs, as an administrator's screen would.

The application registers a kind. Each stored job of that kind has its own document type and maximum age.
A virtual clock lets the nights pass at once.
"""

import sqlite3
from datetime import timedelta

import anyio
import attrs

from jobflow import Client, Engine, Item, Kind
from jobflow.schedules import Daily
from jobflow.stores import SQLiteStore
from jobflow.testing import VirtualClock

archive = sqlite3.connect(":memory:", check_same_thread=False)  # stands for the application's database


@attrs.frozen
class RecycleBin:
    document_type: str
    max_age: timedelta


def empty_recycle_bin(item: Item) -> dict[str, int]:
    rule: RecycleBin = item.config
    with archive:
        deleted = archive.execute(
            "DELETE FROM recycle_bin WHERE type = ? AND binned_at < ?",
            (rule.document_type, (item.now - rule.max_age).timestamp()),
        )
    return {"deleted": deleted.rowcount}


async def main() -> None:
    clock, store = VirtualClock(), SQLiteStore(":memory:")
    archive.execute("CREATE TABLE recycle_bin (type, binned_at)")
    for document_type in ("invoice", "contract"):
        for days in (1, 5, 6, 30):
            binned_at = clock.now() - timedelta(days=days)
            archive.execute("INSERT INTO recycle_bin VALUES (?, ?)", (document_type, binned_at.timestamp()))

    kinds = {"recycle_bin": Kind(empty_recycle_bin, config=RecycleBin)}
    async with (
        Engine(store=store, kinds=kinds, clock=clock),
        Client(store, kinds=kinds, clock=clock) as admin,
    ):
        await admin.define(
            "old invoices",
            "recycle_bin",
            config={"document_type": "invoice", "max_age": "P7D"},
            schedule=Daily("2am", tz="Europe/Berlin"),
        )
        await admin.set_state("old invoices", "active")
        await clock.advance("3d")

        for item in await admin.items("old invoices"):
            print(f"{item.slot:%a %H:%M} UTC: deleted {item.data['deleted']}")
        print(await admin.explain("old invoices"))
    print("Left:", dict(archive.execute("SELECT type, count(*) FROM recycle_bin GROUP BY type")))


if __name__ == "__main__":
    anyio.run(main)
