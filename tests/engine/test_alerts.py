"""`overdue` and `expect`."""

import pytest
from support.flows import nothing, problems

from jobflow import Client, ConfigError, Engine, Job, events
from jobflow.schedules import Daily


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Listener:
    def __init__(self, store, clock):
        self.items, self.events, self._clock = [], [], clock
        self._settings = {"store": store, "clock": clock, "lease": "30d", "on_alert": "alert"}

    def engine(self, *jobs, **settings):
        alert = Job("alert", lambda item: self.items.append((item.data["kind"], item.data["job"])))
        return Engine([*jobs, alert], subscribers=[self._hear], **self._settings, **settings)

    async def _hear(self, event):
        if isinstance(event, events.AlertRaised | events.AlertResolved):
            self.events.append((type(event).__name__, f"{event.at:%a %H:%M}"))


@pytest.fixture
def listener(store, clock):
    return Listener(store, clock)


async def test_overdue_items_make_one_alert_for_each_episode(listener, clock, store):
    jobs = [Job.manual("first", then="check"), Job.manual("check", overdue="4h")]
    async with listener.engine(*jobs) as engine, listener.engine(*jobs):
        items = await engine.submit_many("first", range(3))
        await clock.advance("1h")
        for item in items:
            await engine.release(item.id)
        await clock.advance("239m")
        assert await problems(engine) == ""
        await clock.advance("2m")
        async with Client(store, clock=clock) as client:
            assert f"'check' has overdue items, such as {items[0].id}" in await problems(client)
        for item in items:
            assert "overdue" in await problems(engine)
            await engine.release(item.id)
            await engine.drain()
        assert await problems(engine) == ""
        await engine.submit("check")
        await clock.advance("5h")
    async with listener.engine(*jobs) as engine:
        await engine.drain()
    assert listener.items == [("overdue", "check")] * 2
    assert listener.events == [
        ("AlertRaised", "Mon 05:00"),
        ("AlertResolved", "Mon 05:01"),
        ("AlertRaised", "Mon 09:01"),
    ]


@pytest.mark.parametrize("run", [None, ["alert"]], ids=["the job runs", "it does not"])
async def test_a_daily_file_that_does_not_come_is_missed_once(listener, clock, run):
    job = Job("statement", nothing, expect=Daily("09:00", tz="UTC"))
    async with listener.engine(job, run=run) as engine, listener.engine(job, run=run):
        for _ in range(2):
            await clock.advance("8h")
            await engine.submit(job)
            await clock.advance("16h")
        assert listener.items == []
        await clock.advance("3d")
        assert "none has arrived since 2030-01-08 09:00" in await problems(engine)
        await engine.submit(job)
        await clock.advance("10s")
        assert "expects" not in await problems(engine)
    assert listener.items == [("missing", "statement")]
    assert listener.events == [("AlertRaised", "Wed 09:00"), ("AlertResolved", "Sat 00:00")]


async def test_an_alert_ends_with_its_setting(listener, clock):
    async with listener.engine(Job.manual("check", overdue="1h")) as engine:
        await engine.submit("check")
        await clock.advance("2h")
    async with listener.engine(Job.manual("check")) as engine:
        assert ((await engine.drain()).problems, len(listener.items)) == ([], 1)


async def test_on_alert_must_name_a_job():
    with pytest.raises(ConfigError, match="on_alert names the unknown job 'page'"):
        await Engine([], store=":memory:", on_alert="page").drain()
