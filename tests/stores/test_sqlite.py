import os
import shutil
import socket
import sqlite3
import time
from contextlib import ExitStack, closing

import anyio
import pytest
from support.stores import WORKER, output_of, process, watching, without_suspending

from jobflow.stores import Claim, Note, NoteChange, SQLiteStore, Transition, Where
from jobflow.stores.migrations import load_migrations, migrate
from jobflow.stores.sqlite.session import SQLiteSession
from jobflow.testing.store_contract.support import NOW, add, ids, record
from jobflow.values.errors import ConfigError, StoreUnavailableError

one_backend = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "jobflow.db"


@pytest.fixture
async def store(path):
    store = SQLiteStore(path)
    await store.open()
    yield store
    await store.close()


@pytest.fixture
def host(path):
    """The application's own connection to the file."""
    with closing(sqlite3.connect(path)) as connection:
        yield connection


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if not file.name.endswith("-shm")}


async def expect_refusal(path, message):
    before = contents(path.parent)
    with pytest.raises(ConfigError, match=message):
        await SQLiteStore(path).open()
    with pytest.raises(ConfigError, match=message):
        await add(SQLiteStore(path), record("1"))
    assert contents(path.parent) == before


@pytest.mark.parametrize("content", [b"\n", b"name,total\n", b"name,total\n" * 1000])
async def test_a_file_that_is_no_database_is_refused_untouched(path, content):
    path.write_bytes(content)
    await expect_refusal(path, "not a jobflow store, or any SQLite database")


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
async def test_another_applications_database_is_refused_untouched(path, host, journal):
    host.executescript(f"PRAGMA journal_mode = {journal}; CREATE TABLE customers (name)")
    host.close()
    await expect_refusal(path, "holds other tables, such as 'customers'")


async def test_the_log_that_another_application_left_is_not_folded_into_its_file(path, host, tmp_path):
    host.executescript("PRAGMA journal_mode = WAL; CREATE TABLE customers (name)")
    (crashed := tmp_path / "crashed").mkdir()
    for name in (path.name, f"{path.name}-wal"):
        shutil.copy(tmp_path / name, crashed)
    await expect_refusal(crashed / path.name, "holds other tables")


async def test_a_newer_schema_is_refused_untouched(store, path, host):
    host.executescript("UPDATE jobflow_meta SET version = 99")
    host.close()
    await store.close()
    await expect_refusal(path, "version 99, which is newer")


async def test_a_missing_folder_or_a_folder_as_the_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"The folder .*missing does not exist"):
        await SQLiteStore(tmp_path / "missing/jobflow.db").open()
    with pytest.raises(ConfigError, match="is not a file"):
        await SQLiteStore(tmp_path).open()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrong", ["", " ", None, b"jobflow.db", "a\0b", "postgresql://me:secret@db/app"])
def test_what_is_no_path_is_refused_without_showing_a_password(wrong):
    with pytest.raises(ConfigError, match=r"jobflow\.db") as refusal:
        SQLiteStore(wrong)
    assert "secret" not in str(refusal.value)


def test_a_file_store_needs_threads(path):
    with pytest.raises(ConfigError, match="would block the event loop"):
        SQLiteStore(path, threads=False)


POSIX_NAMES = [] if os.name == "nt" else ["what?mode=ro.db", os.fsdecode(b"caf\xe9.db")]


@pytest.mark.parametrize("name", ["no#1 %41.db", "請求書.db", *POSIX_NAMES])
async def test_a_file_name_is_literal(tmp_path, name):
    store = SQLiteStore(tmp_path / name)
    place = (await store.open()).place
    await store.write_notes([NoteChange(Note("s", "place", place))], NOW)
    with closing(sqlite3.connect(tmp_path / name)) as host, host:
        await store.add([record("1")], NOW, connection=host)
    await store.close()

    assert sorted(os.listdir(tmp_path)) == [name, f"{name}-lock", f"{name}-queue"]


async def test_the_place_is_the_host_and_the_resolved_path(store, path, tmp_path, monkeypatch):
    (tmp_path / "link.db").symlink_to(path)
    monkeypatch.chdir(tmp_path)
    linked = SQLiteStore("link.db")
    monkeypatch.chdir("/")

    assert await linked.open() == await store.open()
    assert (await store.open()).place == f"{socket.gethostname()}:{path.resolve()}"
    assert (await SQLiteStore(":memory:").open()).place is None
    await linked.close()


async def test_migrations_run_in_order_once_and_keep_the_data(store, host):
    await add(store, record("1"))
    scripts = [
        *load_migrations("jobflow.stores.sqlite"),
        "CREATE TABLE jobflow_extra (n);\nINSERT INTO jobflow_extra VALUES ('a;b');",
        "UPDATE jobflow_extra SET n = n || (SELECT id FROM jobflow_records)",
    ]
    for known in (scripts[:-1], scripts, scripts):
        with host:
            migrate(SQLiteSession(host), known, "here")

    assert host.execute("SELECT version, n FROM jobflow_meta, jobflow_extra").fetchall() == [
        (len(scripts), "a;b1")
    ]


async def test_a_migration_that_fails_leaves_no_trace(path, monkeypatch):
    scripts = [*load_migrations("jobflow.stores.sqlite"), "CREATE TABLE jobflow_extra (n);\nNONSENSE;"]
    with monkeypatch.context() as patch:
        patch.setattr("jobflow.stores.sqlite.database.load_migrations", lambda package: scripts)
        with pytest.raises(sqlite3.OperationalError, match="NONSENSE"):
            await SQLiteStore(path).open()

    with closing(sqlite3.connect(path)) as host:
        assert host.execute("SELECT name FROM sqlite_master").fetchall() == []


@one_backend
async def test_a_held_write_lock_stops_writes_but_no_reads(store, path, host):
    await add(store, record("1"), record("later", due=NOW + 9))
    await store.close()
    host.execute("BEGIN IMMEDIATE")
    refused = []

    async def write(n):
        with pytest.raises(StoreUnavailableError, match="locked"):
            await add(store, record(str(n)))
        refused.append(n)

    with anyio.fail_after(20):  # they would need 40 s if each waited in turn
        async with anyio.create_task_group() as tasks:
            await store.open()
            for n in range(2, 22):
                tasks.start_soon(write, n)
            await anyio.wait_all_tasks_blocked()
            assert (await store.survey(NOW)).ready == {"a": 0}
            assert await store.prune(["a"], ["done"], NOW, 9) == 0
            assert not refused

    host.rollback()
    await add(store, record("2"))
    assert ids(await store.find(Where())) == ["1", "later", "2"]


def test_a_full_disk_is_an_outage_that_loses_nothing(path):
    program = """
        import resource
        from jobflow.values.errors import StoreUnavailableError
        await store.open()
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, unlimited[1]))
        try:
            for n in range(100):
                await add(store, record(f"{n}a", data="1" * 10_000), record(f"{n}b"))
        except StoreUnavailableError:
            print(n, len(await store.find(Where())))
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        await add(store, record("after"))
        print(len(await store.find(Where())))
    """
    with process(path, program) as child:
        calls, kept, afterwards = map(int, output_of(child))

    assert calls > 0
    assert (kept, afterwards) == (2 * calls, 2 * calls + 1)


@one_backend
async def test_processes_that_start_together_create_one_store(path):
    with ExitStack() as stack:
        program = "print(); input(); print((await store.open()).id)"
        children = [stack.enter_context(process(path, program)) for _ in range(4)]
        for child in children:
            child.stdout.readline()
        for child in children:
            print(file=child.stdin, flush=True)

        assert len({output_of(child)[0] for child in children}) == 1


@one_backend
async def test_processes_share_the_work_and_the_concurrency(store, path, host):
    names = [str(n) for n in range(400)]
    await add(store, *map(record, names))

    with ExitStack() as stack:
        workers = [stack.enter_context(process(path, WORKER)) for _ in range(3)]
        claimed = [name for worker in workers for name in output_of(worker)]

    assert sorted(claimed) == sorted(names)
    assert ids(await store.find(Where(states=["done"]))) == names
    assert host.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@one_backend
async def test_a_process_that_never_stops_writing_starves_no_other_and_may_be_killed(store, path):
    program = """
        async def write(prefix):
            for n in range(10**9):
                await add(store, *(record(f"{prefix} {n} {part}") for part in range(300)))
                if n == 1:
                    print()
        async with anyio.create_task_group() as tasks:
            for prefix in "ab":
                tasks.start_soon(write, prefix)
    """
    with process(path, program) as hog:
        hog.stdout.readline()
        for n in range(20):
            await add(store, record(str(n), job="b"))
    await add(store, record("after the kill", job="b"))

    totals = {tally.job: tally.total for tally in await store.tally(NOW)}
    assert (totals["a"] % 300, totals["b"]) == (0, 21)


def test_a_forked_child_may_not_use_its_parents_connections(path):
    program = """
        import threading
        from jobflow.values.errors import StateError

        def use():
            try:
                print(len(anyio.run(add, store, record("1"))))
            except StateError:
                print("refused")

        for prepare in (store.open, store.close):
            await prepare()
            if os.fork() == 0:
                (thread := threading.Thread(target=use)).start()
                thread.join()
                os._exit(0)
            os.wait()
    """
    with process(path, program) as child:
        assert output_of(child) == ["refused", "1"]


async def test_a_watcher_hears_of_another_connections_commit(store, path):
    other = SQLiteStore(path)
    async with watching(store) as calls:
        await add(other, record("1"))
        await calls.acquire()
    await other.close()

    assert ids(await store.find(Where())) == ["1"]


async def test_a_watcher_is_not_called_for_its_own_exchange_a_lease_or_a_write_of_nothing(store):
    [first] = await add(store, record("1"))
    async with watching(store) as calls:
        await store.renew_lease("watcher", 60, NOW)
        assert (await store.exchange([], [Claim("a", 1)], "watcher", NOW)).claimed
        await store.exchange([], [Claim("a", 1)], "other", NOW)
        await add(store, record("1"))
        await store.update([first], NOW)
        await store.delete([first])
        await store.write_notes([NoteChange(Note("s", "n", "", 5))], NOW)
        await store.delete_notes([Note("s", "n", "", 5)])
        await store.commit([Transition(), Transition(first, [record("2")])], NOW)
        await store.survey(NOW)
        time.sleep(0.12)  # two polls of the file
        await anyio.wait_all_tasks_blocked()

        assert calls.value == 0


async def test_a_write_whose_caller_was_cancelled_still_reaches_the_watcher(store, host):
    async with watching(store) as calls:
        host.execute("BEGIN IMMEDIATE")
        with anyio.move_on_after(0.1):
            await add(store, record("1"))
        host.rollback()
        await calls.acquire()

    assert ids(await store.find(Where())) == ["1"]


async def test_a_flood_of_due_records_is_ready_after_one_survey():
    store = SQLiteStore(":memory:")
    await add(store, *(record(str(n), due=NOW + 1) for n in range(10_001)))

    assert (await store.survey(NOW + 1)).next_due is None
    assert await store.count_ready("a", {}, 20_000) == 10_001


async def test_an_add_in_the_hosts_transaction_shares_its_fate(store, host):
    host.execute("CREATE TABLE orders (id)")
    host.row_factory = lambda cursor, row: {"row": row}
    host.text_factory = bytes
    for name, finish in (("undone", host.rollback), ("kept", host.commit)):
        stored = without_suspending(store.add([record(name), record(name)], NOW, connection=host))
        host.execute("INSERT INTO orders VALUES (?)", [name])
        assert await store.find(Where()) == []
        finish()
    await store.close()  # the host's table does not make the file foreign

    assert await store.find(Where()) * 2 == stored
    assert host.execute("SELECT id FROM orders").fetchall() == [{"row": (b"kept",)}]


async def test_an_add_on_a_host_in_autocommit_is_all_or_nothing(store, host):
    host.isolation_level = None
    with pytest.raises(sqlite3.IntegrityError):
        await store.add([record("1"), record("2", data=None)], NOW, connection=host)
    await store.add([record("3")], NOW, connection=host)

    assert not host.in_transaction
    assert ids(await store.find(Where())) == ["3"]


async def test_a_connection_to_anything_else_is_refused(store, path, tmp_path):
    await store.close()
    for other in (shutil.copy(path, tmp_path / "copy.db"), ":memory:"):
        with closing(sqlite3.connect(other)) as connection:
            for asked in (store, SQLiteStore(":memory:")):
                with pytest.raises(ConfigError, match="connection= leads to"):
                    await asked.add([record("1")], NOW, connection=connection)
            assert not connection.in_transaction
    with pytest.raises(ConfigError, match=r"is a str. Pass .* from sqlite3"):
        await store.add([record("1")], NOW, connection="jobflow.db")
