"""A SQLite file that is deleted, moved or replaced under a store."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from support.stores import output_of, process

from jobflow import StoreUnavailableError
from jobflow.stores import SQLiteStore, Where
from jobflow.testing.store_contract.support import NOW, add, record

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows does not let an open file go")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data/jobflow.db"


@pytest.fixture(params=["new folder", "old folder"])
async def store(path, request):
    store = SQLiteStore(path)
    await add(store, record("before"))
    if request.param == "old folder":  # whose times the store trusts
        await store.find(Where())
        os.utime(path.parent, (0, 0))
    await store.find(Where())
    yield store
    await store.close()


@pytest.fixture
async def backup(tmp_path):
    store = SQLiteStore(tmp_path / "backup.db")
    await add(store, record("backed up"))
    await store.close()
    return tmp_path / "backup.db"


def refused():
    return pytest.raises(StoreUnavailableError, match=r"deleted, moved or replaced.*again")


def held_in(path):
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return [name for (name,) in connection.execute("SELECT id FROM jobflow_records ORDER BY seq")]


def delete_all(path):
    for file in path.parent.iterdir():
        file.unlink()


LOSSES = {
    "the file is deleted": os.unlink,
    "the log is deleted": lambda path: os.unlink(f"{path}-wal"),
    "every file is deleted": delete_all,
    "the folder is deleted": lambda path: shutil.rmtree(path.parent),
    "the file is moved": lambda path: path.rename(path.with_name("moved.db")),
    "the folder is moved": lambda path: path.parent.rename(path.parent.with_name("moved")),
}


@pytest.mark.parametrize("first", range(3), ids=["write", "read", "connection"])
@pytest.mark.parametrize("loss", LOSSES)
async def test_every_call_is_refused_and_no_new_database_appears(store, path, loss, first):
    with closing(sqlite3.connect(path)) as host:
        calls = [
            lambda: add(store, record("after")),
            lambda: store.find(Where()),
            lambda: store.add([record("after")], NOW, connection=host),
        ]
        LOSSES[loss](path)
        for call in [*calls[first:], *calls]:
            with refused():
                await call()
        assert not host.in_transaction
    await store.close()
    with refused():
        await store.open()

    assert path.exists() == (loss == "the log is deleted")


async def test_a_write_during_which_the_file_goes_does_not_return_success(store, path):
    class DeletesWhenCompared(float):
        """A due time, which the store looks at inside its transaction."""

        def __gt__(self, other):
            path.unlink()
            return False

    with refused():
        await add(store, record("during", due=DeletesWhenCompared()))


@pytest.mark.parametrize(
    ("loss", "name"), [("the log is deleted", "jobflow.db"), ("the file is moved", "moved.db")]
)
async def test_the_file_that_is_left_holds_every_earlier_commit(store, path, loss, name):
    LOSSES[loss](path)
    with refused():
        await add(store, record("after"))

    assert held_in(path.with_name(name)) == ["before"]


@pytest.mark.parametrize("noticed", [True, False])
async def test_a_file_that_takes_its_place_is_not_mixed_with_the_old_log(store, path, backup, noticed):
    backup.replace(path)
    if noticed:
        with refused():
            await add(store, record("after"))
    await store.close()

    assert held_in(path) == ["backed up"]


@pytest.mark.parametrize("shares_the_log", [True, False])
async def test_a_new_store_that_is_in_use_at_the_path_is_left_alone(store, path, backup, shares_the_log):
    await store.close()
    await store.open()  # with an empty log
    if not shares_the_log:
        delete_all(path)
    backup.replace(path)
    with process(path, 'await add(store, record("new")); print(); input(); os._exit(0)') as newcomer:
        newcomer.stdout.readline()
        with refused():
            await add(store, record("after"))
        await store.close()
        print(file=newcomer.stdin, flush=True)
        output_of(newcomer)

    assert held_in(path) == ["backed up", "new"]


async def test_a_hosts_connection_to_an_earlier_file_is_refused(store, path):
    await store.close()
    with closing(sqlite3.connect(path)) as host:
        host.execute("SELECT * FROM jobflow_meta").fetchall()
        delete_all(path)
        await store.open()

        with refused():
            await store.add([record("after")], NOW, connection=host)
