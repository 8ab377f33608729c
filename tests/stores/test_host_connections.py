"""`connection=`, from each library that a host may use."""

import inspect
import sqlite3
from contextlib import asynccontextmanager, closing

import asyncpg
import psycopg
import pytest
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as aio

from jobflow import Client, ConfigError, Job, blocking
from jobflow.stores import PostgresStore

DRIVERS = ["sqlite", "sqlite+aiosqlite", "postgresql+psycopg", "postgresql+psycopg2", "postgresql+asyncpg"]
DRIVERS += ["postgresql+psycopg_async"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def done(result):
    return await result if inspect.isawaitable(result) else result


@asynccontextmanager
async def connected(url, kind):
    is_async = "async" in url.partition(":")[0] or "aiosqlite" in url
    engine = (aio.create_async_engine if is_async else sqlalchemy.create_engine)(url)
    sessions = aio.async_sessionmaker(engine) if is_async else orm.scoped_session(orm.sessionmaker(engine))
    connection = (
        await done(engine.connect()) if kind == "connection" else sessions() if is_async else sessions
    )
    yield connection
    await done(connection.close())
    await done(engine.dispose())


@pytest.fixture(params=DRIVERS)
def place(request, tmp_path):
    """The store, and SQLAlchemy's URL for its database."""
    if "sqlite" in request.param:
        return tmp_path / "db", f"{request.param}:///{tmp_path}/db"
    url = request.getfixturevalue("postgres_server").url
    return request.getfixturevalue("postgres_url"), url.replace("postgresql", request.param, 1)


@pytest.mark.parametrize("kind", ["connection", "session"])
async def test_with_sqlalchemy_an_item_exists_only_if_the_host_commits(place, kind):
    async with Client(place[0]) as client, connected(place[1], kind) as host:
        for word, end in {"dropped": host.rollback, "100% ?:a": host.commit}.items():
            first = await client.submit("work", word, key=word, connection=host)
            many = await client.submit_many("work", [1, 2, word, 3], key=str, connection=host)
            assert (many[2].id, await client.count()) == (first.id, 0)
            await done(end())
        assert [item.data for item in await client.items()] == ["100% ?:a", 1, 2, 3]
        assert (await client.item(many[3])).record == many[3].record


async def test_with_asyncpg_and_a_schema_of_any_name(postgres_server):
    store = PostgresStore(postgres_server.url, schema='a"?%s:b $1\\é')
    pool = await asyncpg.create_pool(postgres_server.url, min_size=1)
    async with Client(store) as client, pool, pool.acquire() as host:
        await (transaction := host.transaction()).start()
        await client.submit("work", "dropped", connection=host)
        await transaction.rollback()
        await client.submit_many("work", range(2001), connection=host)  # more than one statement
        assert await client.count() == 2001
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            async with host.transaction(readonly=True):
                await client.submit("work", connection=host)
        with pytest.raises(ConfigError, match="connection= is async"):
            blocking.Client(":memory:").submit("work", connection=host)
    await store.close()


async def test_the_hosts_errors_are_its_own(place):
    read_only = "PRAGMA query_only = ON" if "sqlite" in place[1] else "SET TRANSACTION READ ONLY"
    async with Client(place[0]) as client, connected(place[1], "session") as host:
        await done(host.execute(sqlalchemy.text(read_only)))
        with pytest.raises(sqlalchemy.exc.DBAPIError, match=r"read-?only"):
            await client.submit("work", connection=host)


async def test_a_serialization_failure_reaches_the_host_that_must_repeat_it(postgres_url, postgres_server):
    async with Client(postgres_url) as client:
        with psycopg.connect(postgres_server.url) as host:
            host.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
            host.execute("SELECT 1")
            await client.submit("work", key=1)
            with pytest.raises(psycopg.errors.SerializationFailure):
                await client.submit("work", key=1, connection=host)


def test_the_first_files_can_be_submitted_while_the_host_has_the_write_lock(tmp_path):
    with blocking.Client(tmp_path / "db") as client, closing(sqlite3.connect(tmp_path / "db")) as host, host:
        host.execute("BEGIN IMMEDIATE")
        client.submit("read", files={"a": b"1"}, connection=host)
    blocking.Engine([Job("read", lambda item: item.file.size)], store=tmp_path / "db").drain(
        raise_errors=True
    )
    assert (tmp_path / "db-files/done/a").read_bytes() == b"1"


@pytest.mark.skipif(sqlite3.sqlite_version_info >= (3, 44, 6), reason="it may not have the WAL-reset bug")
def test_on_an_older_sqlite_only_jobflow_checkpoints_and_only_with_the_write_lock(tmp_path, monkeypatch):
    file, connect, locked = tmp_path / "db", sqlite3.connect, []

    def at_statement(sql):
        if "wal_checkpoint" in sql:
            with (
                closing(connect(file, timeout=0)) as other,
                pytest.raises(sqlite3.OperationalError, match="locked"),
            ):
                other.execute("BEGIN IMMEDIATE")
            locked.append(True)

    def traced(*args, **kwargs):
        (connection := connect(*args, **kwargs)).set_trace_callback(at_statement)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    with blocking.Client(file) as client, closing(connect(file)) as host:
        size = file.stat().st_size
        with host:
            client.submit_many("work", ["x" * 10**6] * 8, connection=host)
        client.submit_many("work", ["x" * 10**6] * 8)
        assert file.stat().st_size == size
        for _ in range(200):
            client.submit("work")
        assert locked
        assert file.stat().st_size > 16 * 10**6
