"""Opening a store of format 1."""

import json
import sqlite3
import time
from contextlib import closing
from importlib.resources import files

import anyio
import pytest

from jobflow import StoreUnavailableError, stores
from jobflow.stores import SQLiteStore, Where
from jobflow.testing.store_contract.support import NOW, add, ids, record

FUTURE = 2.0**33
POSTGRES_SCHEMA = """
    SELECT replace(line, current_schema(), '') FROM (
        SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type, is_nullable)
        FROM information_schema.columns WHERE table_schema = current_schema()
        UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = current_schema()
        UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc
        WHERE pronamespace = current_schema()::regnamespace
        UNION ALL SELECT concat_ws(' ', relname, reloptions, ARRAY(
            SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = pg_class.oid ORDER BY 1
        )) FROM pg_class WHERE relnamespace = current_schema()::regnamespace
    ) AS lines (line) ORDER BY 1
"""


class Old:
    """A database of format 1, a plain connection to it, and a store that has not opened it yet."""

    def __init__(self, kind, connection, store):
        self.kind, self.connection, self.store = kind, connection, store
        script = files(f"jobflow.stores.{kind}").joinpath("migrations/001_initial.sql").read_text()
        (connection.executescript if kind == "sqlite" else connection.execute)(script)
        self.sql("UPDATE jobflow_meta SET version = 1")

    def sql(self, text, *values):
        cursor = self.connection.execute(text if self.kind == "sqlite" else text.replace("?", "%s"), values)
        return cursor.fetchall() if cursor.description else None

    def add(self, name, parcel, ended=None, chore_at=None, origin="a", created=NOW):
        state, phase = ("waiting", 0) if ended is None else ("done", 7)
        self.sql(
            "INSERT INTO jobflow_records (id, origin, parcel, ended, chore_at, state, phase, created, job, "
            "due, priority, attempt, failures, crashes, tags, data, history) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, 'a', 0, 0, 0, 0, 0, '{}', 'null', '')",
            *(name, origin, parcel and json.dumps(parcel), ended, chore_at, state, phase, created),
        )

    def lease(self, station, renewed, seconds):
        at = time.time() + renewed
        self.sql("INSERT INTO jobflow_leases VALUES (?, ?, ?)", station, at, at + seconds)

    def schema(self):
        return self.sql(
            "SELECT name, sql FROM sqlite_master ORDER BY 1" if self.kind == "sqlite" else POSTGRES_SCHEMA
        )

    def everything(self):
        return (
            self.schema(),
            self.sql("SELECT * FROM jobflow_meta"),
            self.sql("SELECT * FROM jobflow_records"),
        )


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["sqlite", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
def place(kind, request, tmp_path):
    return tmp_path / "jobflow.db" if kind == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
async def old(kind, place):
    if kind == "sqlite":
        connection, store = sqlite3.connect(place, isolation_level=None), SQLiteStore(place)
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF")
    else:
        import psycopg

        url, _, schema = place.rpartition("schema=")
        connection, store = psycopg.connect(url[:-1], autocommit=True), stores.PostgresStore(place)
        connection.execute(
            f"CREATE SCHEMA {schema}; SET search_path = {schema}; SET synchronous_commit = off"
        )
    with closing(connection):
        yield Old(kind, connection, store)
    await store.close()


def parcel(filed_as=None, fingerprint="f", **fields):
    return {"unique": "u", "pieces": [["a.pdf", 3, fingerprint, "inode", "input", filed_as]], **fields}


async def test_a_migrated_schema_equals_a_fresh_one(old, place):
    old.add("1", parcel("a.pdf", shelf="done"), ended=NOW)
    await old.store.open()
    migrated = old.schema()
    await old.store.close()

    if old.kind == "sqlite":
        old.connection.close()
        place.unlink()
        old.connection = sqlite3.connect(place)
    else:
        old.sql(f"DROP SCHEMA {place.rpartition('=')[2]} CASCADE")
    await old.store.open()

    with closing(old.connection):
        assert old.schema() == migrated
    assert "file_state" in str(migrated)


async def test_files_are_rewritten_in_the_new_spelling(old):
    pieces = [["é\udce9.pdf", 3, "f", "inode", "input", "x.pdf"], ["b", 4, "g", "inode", "extra", None]]
    rest = {"shelf": "failed", "unsettled_since": 0.0, "adopted": True, "restarts": 2, "recall_from": "t"}
    old.add("full", {"unique": "u", "pieces": pieces, **rest})
    old.add("plain", parcel())

    assert [each.files for each in await old.store.find(Where())] == [
        '{"unique":"u","refs":[["\\u00e9\\udce9.pdf",3,"f","input","x.pdf"],["b",4,"g","output",null]],'
        '"archive":"failed","unsettled_since":0.0,"restarts":2,"previous":"t"}',
        '{"unique":"u","refs":[["a.pdf",3,"f","input",null]]}',
    ]


async def test_each_record_gets_the_state_that_its_files_are_in(old):
    cases = {
        "no files": ((None, NOW, None), (None, None)),
        "in place": ((parcel(unique=""), NOW, NOW), ("in_place", None)),
        "queued": ((parcel(), None, None), ("queued", None)),
        "settling": ((parcel(unsettled_since=0.0), None, None), ("settling", None)),
        "being recalled": ((parcel(recall_from="t"), None, None), ("upgrading", 0)),
        "being filed": ((parcel(), NOW, NOW), ("upgrading", 0)),
        "failed": ((parcel(shelf="failed"), NOW, FUTURE), ("upgrading", 0)),
        "being deleted": ((parcel(shelf="done"), NOW, NOW), ("upgrading", 0)),
        "kept for a while": ((parcel(shelf="done"), NOW, FUTURE), ("upgrading", 0)),
        "kept for ever": ((parcel(shelf="done"), NOW, None), ("filed", None)),
    }
    for name, (before, _) in cases.items():
        old.add(name, *before)

    found = {each.id: (each.file_state, each.finalize_at) for each in await old.store.find(Where())}

    assert found == {name: after for name, (_, after) in cases.items()}


async def test_a_file_that_was_filed_again_belongs_to_the_record_that_ended_last(old):
    filed = parcel("a.pdf", shelf="failed")
    old.add("last", filed, ended=NOW + 9)
    for n in range(1100):  # so that the others are on another page
        old.add(str(n), parcel(str(n), shelf="failed"), ended=NOW)
    old.add("earlier", filed, ended=NOW + 1)
    old.add("being retried", filed | {"recall_from": "t"})
    old.add("other job", filed, ended=NOW, origin="b")
    old.add("other shelf", filed | {"shelf": "done"}, ended=NOW)
    old.add("other version", parcel("a.pdf", "g", shelf="failed"), ended=NOW)

    found = await old.store.find(Where())

    assert ids(r for r in found if json.loads(r.files)["refs"][0][4] is None) == ["earlier", "being retried"]


async def test_notes_get_keys_and_one_that_makes_no_sense_is_left(old):
    cases = {
        "lock": ("host:1:a", {"station": "host:1:a"}),
        "folder": ('["id",["/in"]]', {"id": "id", "addresses": ["/in"]}),
        "content:a": ("7", {"item": "7"}),
        "seen:a": ('["f","m",null]', {"files": "f", "markers": "m", "missing_since": None}),
        "mail_bookmark": (
            '["s",9,[[4,["big","why"]]]]',
            {"source": "s", "through": 9, "left": {"4": ["big", "why"]}},
        ),
        "position": ("[1]", [1]),
    }
    for scope, (value, _) in cases.items():
        old.sql(
            f"INSERT INTO jobflow_notes (scope, name, value, revision) VALUES ('{scope}', 'a', '{value}', 1)"
        )

    found = {scope: json.loads((await old.store.notes(scope))[0].value) for scope in cases}

    assert found == {scope: after for scope, (_, after) in cases.items()}


async def test_nothing_changes_while_an_older_engine_holds_a_lease(old):
    old.add("1", parcel())
    old.lease("alive", -1, 600)
    old.lease("slightly fast", 30, 600)
    old.lease("lapsed", -700, 600)
    old.lease("virtual", 3600, 600)
    before = old.everything()

    with pytest.raises(StoreUnavailableError, match=r"using it: alive, slightly fast\. .* Stop those"):
        await old.store.open()

    assert old.everything() == before
    old.sql("DELETE FROM jobflow_leases WHERE station IN ('alive', 'slightly fast')")
    assert ids(await old.store.find(Where(file_states=["queued"]))) == ["1"]


async def test_a_lease_that_is_being_taken_as_the_migration_begins_counts(old):
    async def commit_soon():
        await anyio.sleep(0.3)
        old.sql("COMMIT")

    old.sql("BEGIN")
    old.lease("just in time", 0, 600)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(commit_soon)
        with pytest.raises(StoreUnavailableError, match="just in time"):
            await old.store.open()


async def test_a_migration_that_fails_halfway_changes_nothing(old):
    old.add("1", parcel())
    old.add("damaged", {"pieces": []})
    before = old.everything()

    with pytest.raises(KeyError):
        await old.store.open()

    assert old.everything() == before


async def test_an_older_process_that_is_still_connected_can_no_longer_touch_records_or_notes(old):
    old.add("1", parcel())
    await add(old.store, record("2"))

    for call in (lambda: old.add("3", None), lambda: old.sql("SELECT parcel FROM jobflow_records")):
        with pytest.raises(Exception, match="parcel"):
            call()
    with pytest.raises(Exception, match="value"):
        old.sql("INSERT INTO jobflow_notes (scope, name, value, revision) VALUES ('event', 'a', '[]', 1)")
