from datetime import UTC, date, datetime

import pytest
from support.flows import drop, forever, nothing, problems, states

from jobflow import Condition, Engine, Job, Lane, Retry, RetryPolicy
from jobflow.conditions import During, FileAvailable, ItemAvailable, When
from jobflow.pollers import Folder
from jobflow.testing import VirtualClock


async def holds(engine, job="probe"):
    """Whether a job's start condition holds now."""
    item = await engine.submit(job)
    await engine.drain()
    if (await engine.item(item.id)).state == "done":
        return True
    await engine.cancel(item.id)
    return False


def test_conditions_combine_and_read_well():
    def licensed():
        return True

    office = During("8am", "6pm", days="mon-fri", tz="Europe/Berlin")
    urgent = ItemAvailable("invoices", tags={"status": {"scanned", "approved"}}, at_least=2)
    assert str(When(licensed) & (office | ~urgent)) == (
        "licensed and (it is 08:00 to 18:00 on Monday, Tuesday, Wednesday, Thursday and Friday "
        "(Europe/Berlin) or not (at least 2 items with status 'approved' or 'scanned' wait for 'invoices'))"
    )


async def test_start_is_asked_when_a_turn_begins_and_any_stop_ends_it(clock):
    flags, seen = {"start": False, "stop": False}, []

    def work(item):
        seen.append(item.data)
        flags.update(start=False, stop=item.data == 2)

    job = Job(
        "work",
        work,
        start=When(lambda: flags["start"]),
        stop=[When(lambda: False), When(lambda: flags["stop"])],
    )
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.submit_many(job, range(5))
        await clock.advance("1m")
        assert seen == []
        flags["start"] = True
        await clock.advance("1s")
        assert seen == [0, 1, 2]
        flags["stop"] = False
        await clock.advance("1m")
        assert seen == [0, 1, 2]


async def test_item_available_counts_due_items_of_active_jobs_by_their_tags(store, clock):
    wanted = ItemAvailable("invoices", tags={"status": {"scanned", "adjusted"}, "queue": 7}, at_least=2)
    jobs = [Job("invoices", nothing), Job("probe", nothing, start=wanted)]
    async with Engine(jobs, store=store, clock=clock, run=["probe"]) as engine:
        await engine.submit("invoices", tags={"status": "scanned", "queue": 7})
        await engine.submit("invoices", tags={"status": "approved", "queue": 7})
        await engine.submit("invoices", tags={"status": "scanned", "queue": "7"})
        await engine.submit(
            "invoices", tags={"status": "adjusted", "queue": 7}, at=datetime(2030, 1, 8, tzinfo=UTC)
        )
        assert not await holds(engine)
        await clock.advance("1d")
        assert await holds(engine)
        await engine.set_state("invoices", "hold")
        assert not await holds(engine)


async def test_items_between_retries_do_not_count_and_handlers_can_set_tags(clock):
    def flaky(item):
        item.tags["status"] = "rejected"
        raise Retry("later")

    jobs = [
        Job("flaky", flaky, retry=RetryPolicy(delay="1h")),
        Job("probe", nothing, stop=ItemAvailable("flaky")),
    ]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        item = await engine.submit("flaky", tags={"profile": "a"})
        await engine.drain()
        assert await holds(engine)
        assert (await engine.item(item.id)).tags == {"profile": "a", "status": "rejected"}


async def test_at_least_gives_back_pressure(store, clock):
    async def ocr():
        await clock.sleep("1m")

    jobs = [Job("import", nothing, then="ocr", stop=ItemAvailable("ocr", at_least=3)), Job("ocr", ocr)]
    async with Engine(jobs, store=store, clock=clock) as engine:
        await engine.submit_many("import", range(8))
        await clock.advance("30s")
        assert len(await engine.items("ocr", "waiting")) == 3
        await clock.advance("1m")
        assert [len(await engine.items(job, "waiting")) for job in ("import", "ocr")] == [3, 3]


async def test_file_available_ignores_what_pollers_ignore(inbox, clock):
    jobs = [
        Job("probe", nothing, start=FileAvailable(inbox, "*.xml, *.part")),
        Job("deep", nothing, start=FileAvailable(inbox, "*.xml", recursive=True)),
    ]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        for name in ("done/a.xml", "failed/a.xml", ".a.xml", "a.part", "a.pdf"):
            drop(inbox, name)
        assert [await holds(engine), await holds(engine, "deep")] == [False, False]
        drop(inbox, "sub/a.xml")
        assert [await holds(engine), await holds(engine, "deep")] == [False, True]
        path = drop(inbox, "a.xml")
        assert await holds(engine)
        path.unlink()
        assert not await holds(engine)


@pytest.mark.parametrize("pattern", ["*", "*.xml"])
async def test_on_a_polled_folder_it_holds_while_a_file_is_taken_and_waiting(store, inbox, clock, pattern):
    jobs = [
        Job("read", nothing, poller=Folder(inbox, "*.xml, *.pdf")),
        Job("probe", nothing, start=FileAvailable(inbox, pattern)),
    ]
    async with Engine(jobs, store=store, clock=clock, run=["probe"]) as engine:
        drop(inbox, "never ready.xml", "<cut>")
        assert not await holds(engine)
        drop(inbox, "a.pdf")
        assert await holds(engine) == (pattern == "*")
        drop(inbox, "a.xml", "<a/>")
        assert await holds(engine)
        for item in await engine.items("read"):
            await engine.cancel(item.id)
        assert not await holds(engine)


@pytest.mark.parametrize(
    ("now", "expected", "changes"),
    [
        ("2030-01-04T21:59+01:00", False, "2030-01-04T22:00+01:00"),  # Friday
        ("2030-01-05T05:59+01:00", True, "2030-01-05T06:00+01:00"),  # its night runs into Saturday
        ("2030-01-05T23:00+01:00", False, "2030-01-08T22:00+01:00"),  # Monday is skipped
        ("2030-01-08T03:00+01:00", False, "2030-01-08T22:00+01:00"),
    ],
)
async def test_during_spans_midnight_and_skips_dates(now, expected, changes):
    nights = During("22:00", "6am", days="mon-fri", tz="Europe/Berlin", skipping=[date(2030, 1, 7)])
    clock = VirtualClock(datetime.fromisoformat(now))
    async with Engine([Job("probe", nothing, start=nights)], store=":memory:", clock=clock) as engine:
        assert await holds(engine) == expected
    assert nights.changes_at(clock.now()) == datetime.fromisoformat(changes)


async def test_work_starts_at_the_very_moment_that_its_hours_begin(clock):
    job = Job("work", lambda item: item.now.isoformat(), stop=~During("9:00", "17:00", tz="UTC"))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.submit(job)
        await clock.advance("1d")
        assert (await engine.items())[0].data == "2030-01-07T09:00:00+00:00"


@pytest.mark.parametrize(("question", "shown"), [(lambda: 1 / 0, "ZeroDivisionError"), (forever, "hangs")])
async def test_a_condition_that_raises_or_hangs_blocks_only_its_job(clock, question, shown):
    jobs = [Job("blocked", nothing, start=When(question)), Job("mate", nothing), Job("other", nothing)]
    async with Engine([Lane(jobs[:2]), jobs[2]], store=":memory:", clock=clock) as engine:
        for job in jobs:
            await engine.submit(job)
        await clock.advance("5s")
        assert await states(engine) == ["waiting", "done", "done"]
        assert shown in await problems(engine)


async def test_a_slow_condition_is_still_heard_and_its_problem_clears(clock):
    async def slow():
        await clock.sleep("5s")
        return True

    async with Engine(
        [Job("work", nothing, start=When(slow) & When(slow, name="again"))], store=":memory:", clock=clock
    ) as engine:
        await engine.submit("work")
        await clock.advance("15s")
        assert (await states(engine), await problems(engine)) == (["done"], "")


async def test_one_answer_serves_all_jobs_and_idle_jobs_ask_nothing(clock):
    asked = []

    async def open_for_business():
        asked.append(1)
        return False

    jobs = [Job(f"job {n}", nothing, start=When(open_for_business)) for n in range(50)]
    engine = Engine(jobs, store=":memory:", clock=clock)
    async with engine:
        await clock.advance("1m")
    assert asked == []
    for job in jobs:
        await engine.submit_many(job, range(10))
    async with engine:
        await clock.advance("5s")
    assert 1 <= len(asked) <= 12


async def test_a_condition_of_ones_own_is_asked_for_each_job(clock):
    class Named(Condition):
        async def holds(self, context):
            return context.job.name == "yes"

    shared = Named()
    async with Engine(
        [Job(name, nothing, start=shared) for name in ("yes", "no")], store=":memory:", clock=clock
    ) as engine:
        assert [await holds(engine, "yes"), await holds(engine, "no")] == [True, False]


async def test_a_long_handler_can_ask_whether_its_turn_is_ending(clock):
    async def long(item):
        while not item.turn_ending:
            await clock.sleep("10m")
        return item.now.hour

    async with Engine(
        [Job("long", long, stop=During("3:05", "6:00", tz="UTC"))], store=":memory:", clock=clock
    ) as engine:
        await engine.submit("long")
        await clock.advance("4h")
        assert (await engine.items())[0].data == 3


async def test_a_condition_that_begins_to_hang_does_not_get_its_old_answer_back(clock):
    answers = [True]

    async def once():
        return answers.pop() if answers else await forever()

    async with Engine([Job("work", nothing, start=When(once))], store=":memory:", clock=clock) as engine:
        for _ in range(2):
            await engine.submit("work")
            await clock.advance("3m")
        assert await states(engine) == ["done", "waiting"]
        assert "hangs" in await problems(engine)


async def test_a_turn_never_begins_on_an_old_answer_of_a_slow_condition(clock):
    open_for_business = [True]

    async def slow():
        await clock.sleep("0.2s")
        return open_for_business[0]

    async with Engine([Job("probe", nothing, start=When(slow))], store=":memory:", clock=clock) as engine:
        for expected in (True, False, True):
            open_for_business[0] = expected
            assert await holds(engine) == expected


async def test_a_slip_in_a_condition_of_ones_own_blocks_only_its_job(clock):
    class Sloppy(Condition):
        reuse_for = "5s"

        async def holds(self, context):
            return True

    async with Engine([Job("probe", nothing, start=Sloppy())], store=":memory:", clock=clock) as engine:
        await engine.submit("probe")
        await engine.drain()
        assert "ValueError" in await problems(engine)


async def test_during_follows_a_clock_that_is_set_back():
    clock = VirtualClock(datetime(2030, 1, 7, 19, tzinfo=UTC))
    async with Engine(
        [Job("work", nothing, start=During("8am", "6pm", tz="UTC"))], store=":memory:", clock=clock
    ) as engine:
        await engine.submit("work")
        await clock.advance("1s")
        await clock.jump(datetime(2030, 1, 7, 12, tzinfo=UTC))
        await clock.advance("1s")
        assert await states(engine) == ["done"]
