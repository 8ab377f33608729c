import pytest
from support.stores import output_of, process

from jobflow import stores
from jobflow.stores import Claim, Note, NoteChange, SQLiteStore, Where, copy_store
from jobflow.testing.store_contract.support import AWKWARD, NOW, add, claim, ids, record
from jobflow.values.errors import ConfigError, StateError


@pytest.fixture(params=["to PostgreSQL", "to SQLite"])
def places(request, tmp_path, postgres_url):
    return [str(tmp_path / "jobflow.db"), postgres_url][:: 1 if request.param == "to PostgreSQL" else -1]


@pytest.fixture
async def pair(places):
    pair = [stores.PostgresStore(place) if "://" in place else SQLiteStore(place) for place in places]
    yield pair
    for store in pair:
        await store.close()


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def everything(store):
    return [
        (await store.open()).id,
        await store.find(Where()),
        await store.find(Where(ready=True)),
        await store.count_ready("a", {"n": [1]}, 9999),
        [await store.notes(scope) for scope in "st"],
        [(lease.station, lease.remaining <= 0) for lease in await store.leases(2 * NOW)],
    ]


async def test_a_copy_holds_everything_and_carries_on_where_the_source_stopped(pair):
    source, target = pair
    many = [record(str(n), tags=f'{{"n":{n % 2}}}', due=NOW + n % 3 / 7, data=AWKWARD) for n in range(1200)]
    stored = await add(source, *many, record("done", key="k", state="done"))
    await source.delete(stored[5:50])
    await claim(source, Claim("a", 3), station="killed")
    await source.renew_lease("killed", 0, NOW)
    notes = await source.write_notes(
        [NoteChange(Note("st"[n % 2], str(-n), AWKWARD)) for n in range(600)], NOW
    )
    await source.delete_notes(notes[-1:])
    before = await everything(source)

    await copy_store(source, target)

    assert await everything(target) == await everything(source) == before
    holder, new = await add(target, record("duplicate", key="k"), record("new"))
    [note] = await target.write_notes([NoteChange(notes[0])], NOW)
    assert holder.id == "done"
    assert new.seq > stored[-1].seq
    assert note.revision > notes[-1].revision
    with pytest.raises(StateError, match="already a complete copy"):
        await copy_store(source, target)


async def test_a_store_in_use_or_a_target_with_data_is_refused(pair):
    source, target = pair
    await add(source, record("1"))
    for store in pair:
        await store.renew_lease("engine-1", 600, 2 * NOW)
        with pytest.raises(StateError, match="in use by engine-1"):
            await copy_store(source, target)
        await store.end_lease("engine-1")
    await add(target, record("theirs"))

    with pytest.raises(StateError, match="is not empty"):
        await copy_store(source, target)
    assert ids(await target.find(Where())) == ["theirs"]


async def test_a_copy_that_was_killed_leaves_the_target_empty_and_can_be_run_again(pair, places):
    source, target = pair
    await add(source, *(record(str(n)) for n in range(600)))
    program = f"""
        from jobflow.stores.postgres.session import PostgresSession
        from jobflow.stores.sqlite.session import SQLiteSession
        die = lambda self: (print("dying"), os._exit(0))
        PostgresSession.finish_loading = SQLiteSession.finish_loading = die
        place = {places[1]!r}
        await copy_store(store, stores.PostgresStore(place) if "://" in place else SQLiteStore(place))
    """
    with process(places[0], program) as child:
        assert output_of(child) == ["dying"]
    assert await target.find(Where()) == []

    await copy_store(source, target)

    assert await everything(target) == await everything(source)


async def test_only_built_in_stores_can_be_copied():
    with pytest.raises(ConfigError, match="given a str and a SQLiteStore"):
        await copy_store("jobflow.db", SQLiteStore(":memory:"))
