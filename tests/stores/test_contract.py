import subprocess
import sys

import pytest

from jobflow import stores
from jobflow.stores import SQLiteStore
from jobflow.testing.store_contract import StoreContract


class TestMemory(StoreContract):
    @pytest.fixture
    def store(self):
        return SQLiteStore(":memory:")


class TestMemoryWithoutThreads(StoreContract):
    @pytest.fixture
    def store(self):
        return SQLiteStore(":memory:", threads=False)


class TestFile(StoreContract):
    @pytest.fixture
    async def store(self, tmp_path):
        store = SQLiteStore(tmp_path / "jobflow.db")
        yield store
        await store.close()


class TestPostgres(StoreContract):
    @pytest.fixture
    async def store(self, postgres_url):
        store = stores.PostgresStore(postgres_url)
        yield store
        await store.close()


async def test_the_contract_catches_a_store_that_ignores_concurrency():
    class Careless(SQLiteStore):
        async def exchange(self, updates, claims, station, now):
            claims = [claim._replace(concurrency=None) for claim in claims]
            return await super().exchange(updates, claims, station, now)

    with pytest.raises(AssertionError, match=r"expected \[\]\n but got \['3', '4'\]"):
        await StoreContract().test_concurrency_counts_every_station_and_earlier_claims(Careless(":memory:"))


def test_the_stores_and_the_contract_import_no_driver_or_test_library():
    program = "import sys, jobflow.stores, jobflow.testing.store_contract; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert not {"psycopg", "pytest", "hypothesis"} & set(modules)
