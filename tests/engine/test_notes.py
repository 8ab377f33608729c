"""Notes that another version wrote, or that were damaged."""

import json

import pytest
from support.flows import drop, files_in, nothing

from jobflow import Client, Engine, Job
from jobflow.pollers import Folder
from jobflow.schedules import Every
from jobflow.stores import SQLiteStore

JOBS = [Job("a", nothing, schedule=Every("1h")), Job("b", nothing)]


@pytest.fixture
async def store():
    yield (store := SQLiteStore(":memory:"))
    await store.close()


async def rewrite(store, clock, scope, change):
    [note] = await store.notes(scope, ["a"])
    assert all(await store.write_notes([note.changed_to(change(note.value))], clock.time()))


@pytest.mark.parametrize("scope", ["job", "position"])
async def test_a_key_from_a_later_version_is_passed_over(store, clock, scope):
    async with Engine(JOBS, store=store, clock=clock) as engine:
        await clock.advance("90m")
        before = len(await engine.items("a"))
    await rewrite(store, clock, scope, lambda value: json.dumps(json.loads(value) | {"later": [1]}))
    async with Engine(JOBS, store=store, clock=clock) as engine:
        await clock.advance("1h")
        assert (len(await engine.items("a")), (await engine.status()).healthy) == (before + 1, True)


@pytest.mark.parametrize("damage", ["", "[1, 2]", '{"state": ', '{"since": "soon"}'])
async def test_an_entry_that_cannot_be_read_holds_its_own_job_and_no_other(store, clock, damage):
    jobs = [Job("a", nothing), Job("b", nothing)]
    await Engine(jobs, store=store, clock=clock).drain()
    await rewrite(store, clock, "job", lambda _: damage)
    await Client(store, clock=clock).submit("b")

    async with Engine(jobs, store=store, clock=clock) as engine:
        await engine.submit("a", "waits")
        summary = await engine.drain()
        assert (summary.done, summary.remaining) == (1, {"a": 1})
        assert [problem.job for problem in summary.problems] == ["a"]
        await engine.set_state("a", "active")
        summary = await engine.drain()
        assert (summary.remaining, summary.problems) == ({}, [])


async def test_a_position_that_cannot_be_read_is_replaced(store, clock):
    async with Engine(JOBS, store=store, clock=clock):
        await clock.advance("90m")
    await rewrite(store, clock, "position", lambda _: "nonsense")
    async with Engine(JOBS, store=store, clock=clock) as engine:
        await clock.advance("2h")
        slots = [item.slot for item in await engine.items("a")]
    assert [slot.hour for slot in slots] == [1, 1, 2, 3]  # its latest slot is repeated, rather than lost


async def test_a_retention_that_cannot_be_read_counts_as_for_ever(store, inbox, clock):
    def engine(host, keep):
        job = Job("a", nothing, poller=Folder(inbox, keep=keep))
        return Engine([job], store=store, clock=clock, host=host, keep_records=keep)

    drop(inbox, "x")
    await engine("patient", "3d").drain()
    [note] = await store.notes("retention")
    await store.write_notes([note.changed_to("nonsense")], clock.time())
    async with engine("hasty", "1h") as hasty:
        await clock.advance("4d")
        assert (len(await hasty.items()), list(files_in(inbox / "done"))) == (1, ["x"])


async def test_a_dropped_mount_is_not_taken_for_a_new_folder_because_its_note_cannot_be_read(
    store, inbox, tmp_path, clock
):
    jobs = [Job("a", nothing, poller=Folder(inbox))]
    await Engine(jobs, store=store, clock=clock).drain()
    await rewrite(store, clock, "folder", lambda _: "nonsense")
    mount = inbox.rename(tmp_path / "away")
    inbox.mkdir()
    problem, *_ = (await Engine(jobs, store=store, clock=clock).drain()).problems
    assert ("dropped mount" in problem.message, list(inbox.iterdir())) == (True, [])

    inbox.rmdir()
    mount.rename(inbox)
    drop(inbox, "x")
    assert (await Engine(jobs, store=store, clock=clock).drain()).done == 1
