"""`formerly`."""

import anyio
import pytest
from support import heavy
from support.flows import drop, filed_in, nothing, states

from jobflow import Client, ConfigError, Engine, Job
from jobflow.pollers import Folder, Immediately
from jobflow.schedules import Daily

NOW = {"ready": Immediately()}


async def test_the_job_that_takes_files_keeps_its_items_files_and_parts(store, inbox):
    def line(first, second, **formerly):
        return [
            Job(
                first,
                heavy.split_lines,
                poller=Folder(inbox, deduplicate=True, **NOW),
                then=second,
                **formerly,
            ),
            Job("convert", heavy.convert),
            Job(second, heavy.read_parts),
        ]

    drop(inbox, "a", "x")
    await Engine(line("old", "report"), store=store, run=["old"]).drain()
    drop(inbox, "b", "y")
    await Engine(line("old", "report"), store=store, run=[]).drain()
    drop(inbox, "copy of a", "x")
    for formerly in (["old"], []):
        async with Engine(line("new", "report", formerly=formerly), store=store) as engine:
            assert ((await engine.drain()).problems, (await engine.audit()).faults) == ([], [])
            assert [item.data for item in await engine.items("report")] == [
                [["done", 0, "X"]],
                [["done", 0, "Y"]],
            ]
            assert ("old" in (await engine.status()).jobs, set(await states(engine))) == (False, {"done"})
        async with Client(store) as client:
            assert (await client.items(file="b"))[0].file.read_bytes() == b"y"
    assert len(filed_in(inbox / "done")) == 7


async def test_state_keys_and_position_carry_over_and_the_old_name_still_leads_there(store, clock):
    slots, daily = [], Daily("02:00", tz="UTC")

    def jobs(prefix, *formerly):
        return [
            Job(f"{prefix} work", nothing, formerly=[f"{name} work" for name in formerly]),
            Job(
                f"{prefix} tick",
                lambda i: slots.append(i.slot.day),
                schedule=daily,
                formerly=[f"{n} tick" for n in formerly],
            ),
        ]

    async with Engine(jobs("old"), store=store, clock=clock) as engine:
        await engine.set_state("old work", "hold")
        first = await engine.submit("old work", key=1)
        await clock.advance("3h")
    await clock.advance("1d")
    async with Engine(jobs("new", "old"), store=store, clock=clock) as engine, Client(store) as client:
        await engine.drain()
        assert [(await client.submit(f"{name} work", key=1)).id for name in ("new", "old")] == [first.id] * 2
        assert (slots, await states(engine, "new work")) == ([7, 8], ["waiting"])
    with pytest.raises(ConfigError, match="To go back, give it formerly"):
        await Engine(jobs("old"), store=store, clock=clock).drain()
    async with Engine(jobs("old", "new"), store=store, clock=clock) as engine:
        assert await states(engine, "old work") == ["waiting"]


async def test_formerly_may_come_after_a_rename_has_stranded_items(store, inbox):
    def job(name, **settings):
        return Job(name, lambda item: item.file.size, poller=Folder(inbox, **NOW), **settings)

    drop(inbox, "a")
    await Engine([job("old")], store=store, run=[]).drain()
    drop(inbox, "b")
    assert (await Engine([job("new")], store=store).drain()).problems
    assert (await Engine([job("new", formerly="old")], store=store).drain()).problems == []
    assert set(filed_in(inbox)) == {"done/a", "done/b"}


async def test_a_new_job_under_an_old_name_starts_afresh(tmp_path):
    def job(name, folder, **settings):
        (tmp_path / folder).mkdir(exist_ok=True)
        return Job(name, nothing, poller=Folder(tmp_path / folder, "*.txt", done=None, **NOW), **settings)

    drop(tmp_path, "in/a.txt")
    steps = [[job("old", "in")], [job("new", "in", formerly="old")], [job("new", "in"), job("old", "in")]]
    assert [(await Engine(jobs, store=tmp_path / "db").drain()).done for jobs in steps] == [1, 0, 1]


async def test_two_jobs_cannot_share_a_name():
    with pytest.raises(ConfigError, match="by way of formerly"):
        await Engine([Job("a", nothing), Job("b", nothing, formerly="a")], store=":memory:").drain()


async def test_an_ordered_job_keeps_its_order_and_its_alert(store, clock):
    ran, alerts = [], []

    def engine(name, run=None, **formerly):
        book = Job(name, lambda item: ran.append(item.data), ordered_by="to", overdue="1m", **formerly)
        jobs = [Job.manual("check", then=name), book, Job("alert", alerts.append)]
        return Engine(jobs, store=store, clock=clock, run=run, on_alert="alert", lease="1d")

    async with engine("old", run=["alert"]) as old:
        for item in reversed(await old.submit_many("check", range(4), tags={"to": 1})):
            await old.release(item)
        await clock.advance("2m")
    async with engine("new", run=["alert"], formerly="old"):
        await clock.advance("2m")
    await engine("new", formerly="old").drain()
    assert (ran, len(alerts)) == ([3, 2, 1, 0], 1)


async def test_an_attempt_of_the_old_code_ends_first_and_counts(tmp_path):
    ran, has_begun = [], anyio.Event()

    async def book(item):
        ran.append((item.job, item.data))
        has_begun.set()
        while item.job == "old" and "new" not in (await old.status()).jobs:
            await anyio.sleep(0.05)

    async with Engine([Job("old", book)], store=tmp_path / "db") as old:
        await old.submit("old", 1)
        await has_begun.wait()
        async with Engine([Job("new", book, formerly="old")], store=tmp_path / "db") as new:
            await new.drain()
            assert (ran, await states(new)) == ([("old", 1)], ["done"])
