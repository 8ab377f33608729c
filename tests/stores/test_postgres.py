import logging
import os
import signal
import subprocess
import sys
import traceback
from contextlib import ExitStack
from urllib.parse import quote

import anyio
import pytest
from support.postgres import LocalServer
from support.stores import WORKER, output_of, process, watching, without_suspending

from jobflow import stores
from jobflow.stores import Claim, Where
from jobflow.testing.store_contract.support import NOW, add, claim, ids, record
from jobflow.values.errors import ConfigError, StoreUnavailableError

one_backend = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture
def psycopg(postgres_server):
    import psycopg

    return psycopg


@pytest.fixture
def schema(postgres_url):
    return postgres_url.rpartition("schema=")[2]


@pytest.fixture
async def store(postgres_url, schema):
    store = stores.PostgresStore(f"{postgres_url}&application_name={schema}")
    await store.open()
    yield store
    await store.close()


@pytest.fixture
async def other(postgres_url):
    store = stores.PostgresStore(postgres_url)
    yield store
    await store.close()


@pytest.fixture
def admin(psycopg, postgres_server, postgres_url):
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def host(psycopg, postgres_server, postgres_url):
    """The application's own connection."""
    with psycopg.connect(postgres_server.url, row_factory=psycopg.rows.dict_row) as connection:
        yield connection


@pytest.fixture
def own_server(postgres_server):
    if not isinstance(postgres_server, LocalServer):
        pytest.skip("this test needs a server of its own, not the one in JOBFLOW_TEST_DSN")
    return postgres_server


def backends(admin, name):
    return [
        pid
        for (pid,) in admin.execute("SELECT pid FROM pg_stat_activity WHERE application_name = %s", [name])
    ]


async def until(holds):
    with anyio.fail_after(20):
        while not holds():
            await anyio.sleep(0.02)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:my@secret@127.0.0.1/app",
        "postgresql://me:my/secret@127.0.0.1/app",
        "postgresql://me:12/secret@127.0.0.1/app",
        "postgresql://me:my/a?secret@127.0.0.1/app",
        "postgresql://me:100%secret@127.0.0.1/app",
        "postgresql://me:%ffsecret@127.0.0.1/app",
        "postgresql://me:secret/app",
        "postgresql://me:secret@[::1/app",
        "postgresql://127.0.0.1?password=secret@home",
        "postgresql://127.0.0.1/app?password=my&secret",
        "postgresql://127.0.0.1/app&password=secret",
        "postgresql://127.0.0.1/app;Pwd=secret",
        "postgresql://127.0.0.1&password=secret",
        "postgresql://127.0.0.1/app?schema=intake;password=secret",
        "postgresql://127.0.0.1/app?user=me%26password%3Dsecret",
        "postgresql://me:secret@127.0.0.1/app?nonsense=1",
        "postgresql://me:secret\0@127.0.0.1/app",
        "postgresql:/me:secret@127.0.0.1/app",
        "mysql://me:secret@127.0.0.1/app",
        "host=127.0.0.1 password=secret",
        b"postgresql://me:secret@127.0.0.1/app",
    ],
)
def test_a_malformed_url_is_refused_without_showing_its_password(psycopg, url):
    with pytest.raises(ConfigError, match="cannot be read") as refusal:
        stores.PostgresStore(url)

    assert "secret" not in str(refusal.value)
    assert refusal.value.__context__ is None


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:a%40b@127.0.0.1:5433/app?schema=intake",
        " postgres://127.0.0.1:5433/app?schema=intake&password=secret&user=me@corp\n",
        "postgresql+psycopg://me:what?@127.0.0.1:5433/app?sslmode=require&schema=int%61ke",
    ],
)
def test_a_url_is_read_as_people_write_it(psycopg, url):
    assert repr(stores.PostgresStore(url)) == "PostgresStore('postgresql://127.0.0.1:5433/app?schema=intake')"


@pytest.mark.parametrize("name", ["", "x" * 64, "pg_jobs", "$user", "a\0b", None])
def test_a_schema_name_that_would_not_mean_itself_is_refused(psycopg, name):
    with pytest.raises(ConfigError, match=r"schema=.* is not allowed"):
        stores.PostgresStore("postgresql://127.0.0.1/app", schema=name)


def test_two_different_schemas_are_refused(psycopg):
    with pytest.raises(ConfigError, match="several schemas"):
        stores.PostgresStore("postgresql://127.0.0.1/app?schema=a", schema="b")


def test_without_psycopg_the_error_names_the_extra():
    program = "import sys; sys.modules['psycopg'] = None; from jobflow.stores import PostgresStore"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert "Install jobflow-engine[postgres]" in result.stderr


async def test_no_password_shows_whether_or_not_connecting_works(own_server, postgres_url, caplog):
    caplog.set_level(logging.DEBUG)
    url = postgres_url.replace("postgres@", "postgres:hunter2@")
    working, failing = stores.PostgresStore(url), stores.PostgresStore(url.replace("/postgres?", "/missing?"))
    place = (await working.open()).place
    await working.close()
    with pytest.raises(StoreUnavailableError, match='"missing" does not exist') as outage:
        await failing.open()
    with anyio.move_on_after(0.2):
        await failing.watch("s", lambda *_: None)

    assert "Not listening" in caplog.text
    assert "hunter2" not in f"{working!r}{place}{caplog.text}{traceback.format_exception(outage.value)}"


async def test_a_schema_name_is_literal(postgres_server, psycopg, admin, host, schema):
    name = f'Odd "%s" ?$1, {schema}'
    store = stores.PostgresStore(postgres_server.url, schema=name)
    await store.add([record("1", tags='{"a":1}')], NOW, connection=host)
    host.commit()
    await store.close()

    assert await store.count_ready("a", {"a": [1]}, 9) == 1
    assert (await store.open()).place.endswith(f"?schema={quote(name)}")
    await store.close()
    admin.execute(psycopg.sql.SQL("DROP SCHEMA {} CASCADE").format(psycopg.sql.Identifier(name)))


async def test_a_foreign_schema_is_refused_untouched(other, admin, schema):
    admin.execute(f"CREATE SCHEMA {schema} CREATE TABLE customers (name text)")

    with pytest.raises(ConfigError, match="holds other tables, such as 'customers'"):
        await other.open()
    tables = admin.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema])
    assert tables.fetchall() == [("customers",)]


async def test_a_newer_schema_is_refused(store, other, admin, schema):
    admin.execute(f"UPDATE {schema}.jobflow_meta SET version = 99")

    with pytest.raises(ConfigError, match="version 99, which is newer"):
        await other.open()


async def test_a_user_needs_only_a_schema_of_their_own(own_server, postgres_url, admin, schema):
    admin.execute(f"CREATE ROLE {schema} LOGIN")
    store = stores.PostgresStore(postgres_url.replace("postgres@", f"{schema}@"))
    with pytest.raises(ConfigError, match=r"permission denied.*make them its owner"):
        await store.open()

    admin.execute(f"CREATE SCHEMA AUTHORIZATION {schema}")
    assert ids(await add(store, record("1"))) == ["1"]
    await store.close()


@one_backend
async def test_a_database_that_cannot_hold_all_text_is_refused(own_server, admin, schema):
    admin.execute(f"CREATE DATABASE {schema} ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(ConfigError, match="has the encoding LATIN1"):
        await stores.PostgresStore(own_server.url.removesuffix("postgres") + schema).open()


async def test_stores_that_start_together_migrate_once(postgres_url):
    identities = set()

    async def start():
        store = stores.PostgresStore(postgres_url)
        identities.add(await store.open())
        await store.close()

    async with anyio.create_task_group() as tasks:
        for _ in range(6):
            tasks.start_soon(start)

    assert len(identities) == 1


async def test_leases_go_by_the_databases_clock(store):
    await add(store, record("1"))
    await store.renew_lease("slow clock", 600, 0.0)

    assert (await store.leases(NOW * 2))[0].remaining > 500
    assert ids((await store.exchange([], [Claim("a", 1)], "slow clock", NOW * 2)).claimed) == ["1"]


@one_backend
async def test_processes_share_the_work_and_the_concurrency(store, postgres_url):
    names = [str(n) for n in range(400)]
    await add(store, *map(record, names))

    with ExitStack() as stack:
        workers = [stack.enter_context(process(postgres_url, WORKER)) for _ in range(3)]
        claimed = [name for worker in workers for name in output_of(worker)]

    assert sorted(claimed) == sorted(names)
    assert ids(await store.find(Where(states=["done"]))) == names


@one_backend
async def test_a_locked_row_is_passed_by_claims_and_an_outage_for_updates(store, host, schema):
    locked, _ = await add(store, record("1"), record("2"))
    host.execute(f"SELECT FROM {schema}.jobflow_records WHERE id = '1' FOR UPDATE")

    assert ids(await claim(store, Claim("a", 9))) == ["2"]
    with pytest.raises(StoreUnavailableError, match="lock timeout"):
        await store.update([locked], NOW)
    host.rollback()
    assert await store.update([locked], NOW) == []


@one_backend
async def test_a_deadlock_is_retried(store, admin, host, schema):
    await store.close()
    results = []

    async def add_both():
        results.extend(ids(await add(store, record("x"), record("y"))))

    await store.add([record("y")], NOW, connection=host)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(add_both)
        waiting = "SELECT FROM pg_stat_activity WHERE application_name = %s AND wait_event_type = 'Lock'"
        await until(lambda: admin.execute(waiting, [schema]).rowcount)
        await store.add([record("x")], NOW, connection=host)  # the store has waited longer, so it gives way
        host.commit()

    assert results == ["x", "y"]
    assert ids(await store.find(Where())) == ["y", "x"]


@one_backend
@pytest.mark.timeout(180)
async def test_the_store_and_its_watcher_outlast_a_crash_of_the_server(store, other, postgres_server):
    await add(store, record("1"))
    await other.open()
    async with watching(store, patience=150) as calls:  # after a crash, the server syncs each of its files
        postgres_server.stop("immediate")
        with pytest.raises(StoreUnavailableError, match="is unavailable"):
            await add(store, record("refused"))
        postgres_server.start()
        await calls.acquire()  # listening again

        await add(other, record("2"))  # its idle connection died unnoticed
        await calls.acquire()

    assert ids(await store.find(Where())) == ["1", "2"]


@one_backend
async def test_a_stalled_server_is_an_outage(store, own_server, admin, schema, monkeypatch):
    monkeypatch.setattr("jobflow.stores.postgres.connection.Connection.patience", 0.5)
    [backend] = backends(admin, schema)
    os.kill(backend, signal.SIGSTOP)
    try:
        with pytest.raises(StoreUnavailableError, match="has not answered"):
            await store.get(["1"])
    finally:
        os.kill(backend, signal.SIGCONT)

    assert await store.get(["1"]) == {}


@one_backend
async def test_a_client_stopped_inside_a_transaction_blocks_others_only_for_a_while(store, postgres_url):
    program = """
        class StopsWhenCompared(float):
            def __gt__(self, other):
                print()
                os.kill(os.getpid(), signal.SIGSTOP)

        # So many records take several statements, and the last is looked at between two of them.
        await add(store, *(record(str(n)) for n in range(3000)), record("last", due=StopsWhenCompared()))
    """
    outages = 0
    with process(postgres_url, program) as stopped, anyio.fail_after(20):
        stopped.stdout.readline()
        while not await store.get(["0"]):
            try:
                await add(store, record("0"))
            except StoreUnavailableError:
                outages += 1

    assert outages > 0
    assert ids(await store.find(Where())) == ["0"]


def test_a_forked_child_makes_connections_of_its_own(postgres_url):
    program = """
        import threading
        backend = lambda session: session.connection.info.backend_pid
        before = await store.read(backend)
        if os.fork() == 0:
            for call in ((add, store, record("1")), (store.close,)):
                (thread := threading.Thread(target=anyio.run, args=call)).start()
                thread.join()
            os._exit(0)
        os.wait()
        print(*await store.get(["1"]), await store.read(backend) == before)
    """
    with process(postgres_url, program) as child:
        assert output_of(child) == ["1", "True"]


async def test_a_watcher_hears_of_the_last_of_a_burst_of_exchanges(store, other, admin, schema):
    await add(other, *(record(str(n)) for n in range(20)))

    async def follow(calls):
        while await store.count_ready("a", {}, 1):
            await calls.acquire()

    async with watching(other), watching(store) as calls, anyio.create_task_group() as tasks:
        tasks.start_soon(follow, calls)
        for _ in range(20):
            await claim(other, Claim("a", 1), station="watcher")
    await store.close()

    await until(lambda: not backends(admin, schema))  # the listening connection goes too


@one_backend
async def test_a_busy_store_vacuums_without_waiting_for_autovacuum(store, admin, schema, monkeypatch):
    monkeypatch.setattr("jobflow.stores.postgres.vacuum.DEAD_ROWS", 10)
    await add(store, *(record(str(n)) for n in range(10)))

    await claim(store, Claim("a", 10))

    count = f"SELECT pg_stat_get_vacuum_count('{schema}.jobflow_records'::regclass)"
    await until(lambda: admin.execute(count).fetchone() == (1,))


async def test_an_add_in_the_hosts_transaction_shares_its_fate(store, host):
    async with watching(store) as calls:
        for name, finish in (("undone", host.rollback), ("kept", host.commit)):
            stored = without_suspending(store.add([record(name), record(name)], NOW, connection=host))
            assert await store.find(Where()) == []
            finish()
        await calls.acquire()

    assert await store.find(Where()) * 2 == stored
    assert host.execute("SHOW enable_seqscan").fetchone() == {"enable_seqscan": "on"}


@one_backend
async def test_the_hosts_connection_may_be_async(store, psycopg, postgres_server):
    async with await psycopg.AsyncConnection.connect(postgres_server.url) as host:
        stored = await store.add([record("1")], NOW, connection=host)
        assert await store.find(Where()) == []

    assert await store.find(Where()) == stored


async def test_an_add_of_several_statements_is_all_or_nothing(store, psycopg, admin):
    records = [*(record(str(n)) for n in range(2500)), record("broken", priority=2**40)]
    for connection in (None, admin):
        with pytest.raises(psycopg.DataError):
            await store.add(records, NOW, connection=connection)
    assert await store.find(Where()) == []

    await store.add(records[:-1], NOW, connection=admin)
    assert await store.count_ready("a", {}, 9999) == 2500


async def test_a_connection_to_anything_else_is_refused_and_stays_usable(store, own_server, psycopg):
    with psycopg.connect(own_server.url, dbname="template1") as elsewhere:
        with pytest.raises(ConfigError, match="does not lead to"):
            await store.add([record("1")], NOW, connection=elsewhere)
        assert elsewhere.execute("SELECT 1").fetchone() == (1,)
    with pytest.raises(ConfigError, match="is closed"):
        await store.add([record("1")], NOW, connection=elsewhere)
    with pytest.raises(ConfigError, match=r"is a str. Pass .* from psycopg"):
        await store.add([record("1")], NOW, connection=own_server.url)
