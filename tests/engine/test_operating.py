import threading
from contextlib import asynccontextmanager, contextmanager

import attrs
import psycopg
import pytest
from support.flows import drop, eventually, files_in, forever, nothing, problems, states

from jobflow import Client, ConfigError, Engine, Job, Kind, NotFoundError, StateError
from jobflow.conditions import ItemAvailable
from jobflow.pollers import Folder
from jobflow.schedules import Every, Once


@attrs.frozen
class Greeting:
    text: str


KINDS = {"greet": Kind(lambda item: item.config.text, config=Greeting), "wait": forever, "nothing": nothing}


async def test_only_an_active_job_works_and_slots_in_a_hold_are_not_made_up(store, clock):
    jobs = [Job("tick", nothing, schedule=Every("1h"), catch_up=100), Job("work", nothing)]
    async with Engine(jobs, store=store, clock=clock) as engine, Client(store, clock=clock) as client:
        for job in jobs:
            await client.set_state(job, "hold")
        await clock.advance("1s")
        await client.submit("work")
        await clock.advance("3h30m")
        assert await states(engine) == ["waiting"]

    async with Engine(jobs, store=store, clock=clock) as engine:
        assert (await engine.drain()).reasons[0].reason == "job_state"
        for job in jobs:
            await engine.set_state(job, "active")
        await clock.advance("29m")
        assert await states(engine) == ["done"]
        await clock.advance("1m")
        assert await states(engine) == ["done", "done"]


async def test_run_now_adds_a_slot_to_an_active_job(clock):
    async with Engine(
        [Job("tick", lambda: "ran", schedule=Every("1d"))], store=":memory:", clock=clock
    ) as engine:
        item = await engine.run_now("tick")
        await engine.drain()
        assert (await engine.item(item.id)).data == "ran"
        await engine.set_state("tick", "failed")
        with pytest.raises(StateError, match="only an active job"):
            await engine.run_now("tick")


async def test_a_job_is_defined_reconfigured_and_removed_while_an_engine_runs(store, clock):
    async with (
        Engine([], store=store, clock=clock, kinds=KINDS) as engine,
        Client(store, clock=clock) as client,
    ):
        await client.define("hello", "greet", config={"text": "hi"}, schedule=[Every("1h")])
        await clock.advance("90m")
        assert ((await client.status()).jobs["hello"].state, await states(client)) == ("new", [])

        await client.set_state("hello", "active")
        await clock.advance("61m")
        await client.define("hello", "greet", config={"text": "ho"}, schedule=[Every("1h")])
        await clock.advance("1h")
        await client.remove("hello")
        await clock.advance("2h")
        assert [item.data for item in await client.items()] == ["hi", "ho"]
        assert (await engine.status()).jobs["hello"].state is None


async def test_a_bad_definition_is_refused():
    async with Engine([], store=":memory:", kinds=KINDS) as engine:
        for kind, settings, cause in [
            ("os:system", {}, "not registered"),
            ("gret", {}, "Did you mean 'greet'"),
            ("greet", {"config": {"text": 7}}, "text"),
            ("nothing", {"stop": ItemAvailable("typo")}, "unknown job 'typo'"),
            ("nothing", {"then": "nowhere"}, "no job named 'nowhere'"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                await engine.define("hello", kind, **settings)
        assert "hello" not in (await engine.status()).jobs


async def test_remove_refuses_unfinished_items_unless_told_to_cancel_them(store, inbox, clock):
    drop(inbox, "a.txt")
    async with Engine([], store=store, clock=clock, kinds=KINDS) as engine:
        await engine.define("read", "wait", poller=Folder(inbox), state="active")
        await clock.advance("6s")
        with pytest.raises(StateError, match="items='cancel'"):
            await engine.remove("read")
    async with Client(store, clock=clock) as client:
        await client.remove("read", items="cancel")
        await Engine([], store=store, clock=clock, kinds=KINDS).drain()
        assert await states(client) == ["cancelled"]
    assert "a.txt" in files_in(inbox / "failed")


async def test_jobs_from_code_and_system_jobs_cannot_be_redefined():
    async with Engine([Job("mine", nothing)], store=":memory:", kinds=KINDS) as engine:
        system = [name for name, job in (await engine.status()).jobs.items() if job.source == "system"]
        for name, cause in [("mine", "defined in code"), (system[0], "system job")]:
            with pytest.raises(StateError, match=cause):
                await engine.define(name, "nothing")
            with pytest.raises(StateError, match=cause):
                await engine.remove(name)
        with pytest.raises(StateError, match="system job"):
            await engine.set_state(system[0], "hold")
        with pytest.raises(NotFoundError, match="Did you mean 'mine'"):
            await engine.set_state("mien", "hold")


async def test_a_stored_job_may_not_take_the_files_of_another(inbox, clock):
    async with Engine(
        [Job("mine", nothing, poller=Folder(inbox))], store=":memory:", clock=clock, kinds=KINDS
    ) as engine:
        await engine.define("rival", "nothing", poller=Folder(inbox, "*.xml"), state="active")
        assert "overlap" in await problems(engine)


async def test_each_attempt_runs_in_its_role():
    local, log = threading.local(), []

    @contextmanager
    def clerk():
        local.user = "clerk"
        yield
        del local.user

    @asynccontextmanager
    async def auditor():
        log.append("in")
        yield
        log.append("out")

    jobs = [Job("a", lambda: local.user, role="clerk"), Job("b", lambda: log.append("work"), role="auditor")]
    engine = Engine(jobs, store=":memory:", roles={"clerk": clerk, "auditor": auditor})
    for job in jobs:
        await engine.submit(job)
    await engine.drain()
    assert ((await engine.items("a"))[0].data, log) == ("clerk", ["in", "work", "out"])


async def test_a_role_that_the_engine_lacks_is_an_error(clock):
    with pytest.raises(ConfigError, match="role 'clerk'"):
        await Engine([Job("a", nothing, role="clerk")], store=":memory:").drain()
    async with Engine([], store=":memory:", clock=clock, kinds=KINDS) as engine:
        await engine.define("a", "nothing", role="clerk", state="active")
        await engine.submit("a")
        await engine.drain()
        assert await states(engine) == ["waiting"]
        assert "role 'clerk'" in await problems(engine)


async def test_status_lists_locks_and_unlock_voids_the_token(store, inbox, clock):
    release, calls = threading.Event(), []

    def stuck_once():
        calls.append(1)
        return "stale" if len(calls) == 1 and release.wait(30) else "fresh"

    job = Job("read", stuck_once, poller=Folder(inbox))
    async with Engine([job], store=store, clock=clock) as first, Client(store, clock=clock) as client:
        item = await first.submit(job)
        await clock.advance("1s")
        status = await client.status()
        holder = status.stations[0].name
        assert [(lock.what, lock.item_id, lock.holder) for lock in status.jobs["read"].locks] == [
            ("poller", None, holder),
            ("item", item.id, holder),
        ]
        assert all(lock.until > status.at for lock in status.jobs["read"].locks)

        async with Engine([job], store=store, clock=clock):
            assert await client.unlock(job) == 2
            await clock.advance("2s")
            release.set()
            await first.drain()
        assert [(item.data, item.attempt) for item in await client.items()] == [("fresh", 1)]


async def test_an_engine_takes_items_for_a_job_that_was_just_defined(store, clock):
    async with Engine(store=store, kinds=KINDS, clock=clock) as engine, Client(store, clock=clock) as client:
        await client.define("late", "nothing", schedule=Once(clock.now()))
        await client.define("work", "nothing", state="active")
        await engine.submit("work")
        await clock.advance("1m")
        await client.set_state("late", "active")
        await engine.drain()
        assert await states(engine) == ["done", "done"]


async def test_a_job_that_was_deleted_from_the_code_can_be_forgotten(store):
    async with Engine([Job("old", nothing)], store=store) as engine:
        with pytest.raises(StateError, match="still in the code"):
            await engine.remove("old", retired=True)
    async with Engine(store=store) as engine:
        await engine.remove("old", retired=True)
        assert "old" not in (await engine.status()).jobs


async def test_an_engine_that_cannot_build_a_job_any_more_lets_another_poll_it(store, inbox, clock):
    async with Engine(store=store, clock=clock, kinds={"old": nothing}) as first:
        await first.define("read", "old", poller=Folder(inbox), state="active")
        await first.drain()
        async with Engine(store=store, clock=clock, kinds={"old": nothing, "new": nothing}) as second:
            await second.define("read", "new", poller=Folder(inbox))
            drop(inbox, "a")
            await clock.advance("8s")
            assert await states(second) == ["done"]


async def test_a_client_that_knew_a_job_as_active_learns_at_once_that_it_takes_no_more(store):
    async with Engine([Job("work", nothing)], store=store) as engine, Client(store) as client:
        await client.submit("work")
        await engine.set_state("work", "finished")
        with pytest.raises(ConfigError, match="takes no more items"):
            await client.submit("work")
        assert len(await client.items()) == 1


async def test_an_idle_engine_starts_no_item_that_was_submitted_just_after_a_hold(postgres_url):
    async def control_is_done():
        return set(await states(client, "control")) == {"done"}

    jobs = [Job("work", nothing), Job("control", nothing)]
    async with Engine(jobs, store=postgres_url), Client(postgres_url) as client:
        for _ in range(10):
            await client.set_state("work", "hold")
            item = await client.submit("work")
            await client.submit("control")
            await eventually(control_is_done)
            assert (await client.item(item)).state == "waiting"
            await client.cancel(item)
            await client.set_state("work", "active")
            await client.submit("control")
            await eventually(control_is_done)


async def test_an_idle_engine_starts_the_most_urgent_item_of_a_transaction_first(postgres_url):
    async def all_are_done():
        return set(await states(client)) == {"done"}

    started = []
    jobs = [Job(name, lambda item: started.append(item.job)) for name in ("bulk", "urgent")]
    async with Engine(jobs, store=postgres_url, slots=1) as engine, Client(postgres_url) as client:
        for _ in range(10):
            await engine.drain()  # or a claim from the last round may still be on its way
            with psycopg.connect(postgres_url.partition("?")[0]) as connection:
                await client.submit("bulk", connection=connection)
                await client.submit("urgent", priority=1, connection=connection)
            await eventually(all_are_done)
    assert started == ["urgent", "bulk"] * 10
