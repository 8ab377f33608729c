import json
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import holidays
import pytest
from dateutil.tz import gettz
from support.flows import nothing

from jobflow import Engine, Job, Schedule
from jobflow import schedules as s
from jobflow.pollers import Query
from jobflow.state.scopes import JOBS
from jobflow.stores import SQLiteStore

DAY, BERLIN = timedelta(days=1), "Europe/Berlin"
NOON = datetime(2030, 1, 8, 12, tzinfo=UTC)
DAILY = s.Daily(tz="UTC")

# Stores hold these. A release that changed one would restart the schedule of every job that has it.
STORED = [
    (s.Always(), '["always"]'),
    (s.Once(NOON), '["once","2030-01-08T12:00:00+00:00"]'),
    (s.OnEvent(7), '["on_event","7"]'),
    (s.Every(1, start=NOON), '["every",1000000,"2030-01-08T12:00:00+00:00"]'),
    (s.Hourly(6, 5), '["hourly",6,5,"UTC"]'),
    (s.Daily("2am", tz=BERLIN), '["daily","02:00","Europe/Berlin"]'),
    (s.Weekdays(tz="+05:30"), '["weekdays","00:00","UTC+05:30"]'),
    (s.Weekly("thu,mon", tz="UTC"), '["weekly","monday,thursday","00:00","UTC"]'),
    (s.Monthly("last", tz="UTC"), '["monthly","last","00:00","UTC"]'),
    (s.Yearly("feb", 29, tz="UTC"), '["yearly",2,29,"00:00","UTC"]'),
    (s.Cron("30 2 * * MON", tz="UTC"), '["cron","30 2 * * mon","UTC"]'),
    (
        s.RRule("FREQ=WEEKLY;BYDAY=FR,MO\nEXDATE:20300111,20300107", tz="UTC"),
        '["rrule",["WEEKLY",1,0,[],[],[],[],[[0,0],[4,0]],[0],[0],[0],[]],null,'
        '[["1970-01-01T00:00:00"],[],[],[],["2030-01-07","2030-01-11"]],"UTC"]',
    ),
    (s.OnEvent(7) | s.Always(), r'["any_of","[\"always\"]","[\"on_event\",\"7\"]"]'),
    (s.Always().between("2030-01-01", tz="UTC"), r'["between","[\"always\"]","2030-01-01",null,"UTC"]'),
    (s.Always().skipping({"2030-01-01"}, "UTC"), r'["skipping","[\"always\"]",["2030-01-01"],"UTC"]'),
    (
        s.Always().skipping(holidays.country_holidays("DE", subdiv="BY"), "UTC"),
        r'["skipping","[\"always\"]",["DE","BY",["public"],true],"UTC"]',
    ),
]


@pytest.mark.parametrize(("schedule", "identity"), STORED)
def test_identities_are_fixed(schedule, identity):
    assert schedule.identity == identity


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (s.Every("7d"), s.Every("P1W")),
        (s.Once(NOON), s.Once(NOON.astimezone(ZoneInfo(BERLIN)))),
        (s.Daily(tz=BERLIN), s.Daily(tz=ZoneInfo(BERLIN))),
        (s.Daily(tz=gettz(BERLIN)), s.Daily(tz=gettz.nocache(BERLIN))),
        (s.RRule("FREQ=DAILY;BYHOUR=2,1", tz="UTC"), s.RRule("rrule:freq=daily;byhour=1,2", tz="UTC")),
        (DAILY.skipping(holidays.Germany()), DAILY.skipping(holidays.DE(years=[2020, 2031]))),
        (
            DAILY.skipping(holidays.DE() + holidays.FR()),
            DAILY.skipping(holidays.FR(years=2030) + holidays.DE()),
        ),
    ],
)
def test_a_schedule_has_one_identity_however_it_was_written_or_used(one, other):
    one.next_runs(NOON, 3)
    assert one.identity == other.identity


def test_schedules_that_differ_have_different_identities():
    days = [date(2030, 1, 1) + n * DAY for n in range(100)]
    calendars = holidays.DE(), holidays.DE(subdiv="BY"), holidays.US(), holidays.US(observed=False)
    all_ = [
        *(DAILY.skipping(dates) for dates in (days, days[:50] + days[51:], *calendars, holidays.NYSE())),
        *(s.Daily(tz=gettz(name)) for name in (BERLIN, "Africa/Lagos")),
        *(DAILY.between(*ends) for ends in ([NOON], [None, NOON], [NOON.date()])),
    ]
    assert len({schedule.identity for schedule in all_}) == len(all_)


def test_ones_own_classes_are_known_by_their_text_unless_they_state_an_identity():
    class Own(Schedule):
        def __init__(self, text):
            self.text = text

        def next_after(self, instant):
            return None

        def __contains__(self, day):
            return False

        def __str__(self):
            return self.text

    class Stated(Own):
        identity = "stated"

    for use in (lambda own: own, lambda own: own | DAILY, DAILY.skipping):
        assert use(Own("a")).identity == use(Own("a")).identity != use(Own("b")).identity
        assert use(Stated("a")).identity == use(Stated("b")).identity

    class Shifted(s.Every):
        def __str__(self):
            return "shifted by 5"

    assert Shifted("1h").identity == "shifted by 5"


class Restarts:
    """Runs one job in a new engine each time, on one store."""

    def __init__(self, clock, how):
        self.clock, self.how, self.store, self.start = clock, how, SQLiteStore(":memory:"), clock.now()

    async def run(self, schedule, **settings):
        poller = Query(list, key="id") if self.how == "with a poller" else None
        jobs = [] if self.how == "stored" else [Job("job", nothing, schedule=schedule, poller=poller)]
        kinds = {"nothing": nothing}
        async with Engine(jobs, store=self.store, clock=self.clock, kinds=kinds, **settings) as engine:
            if self.how == "stored":
                await engine.define("job", "nothing", schedule=schedule, state="active")
            await self.clock.advance(0)
            await engine.drain()
            return (await engine.status()).jobs["job"]

    async def as_the_first_release_left_it(self):
        [note] = await self.store.notes(JOBS.name)
        entry = json.loads(note.value) | {"schedule": "as it was once worded"}
        del entry["schedule_identity"]
        await self.store.write_notes([note.changed_to(json.dumps(entry))], self.clock.time())


@pytest.fixture(params=["plain", "with a poller", "stored"])
def restarts(request, clock):
    return Restarts(clock, request.param)


async def test_a_new_wording_moves_no_slot_and_a_new_schedule_starts_anew(restarts, clock, monkeypatch):
    await restarts.run(s.Every("7d"))
    await clock.advance("6d")
    monkeypatch.setattr(s.Every, "__str__", lambda self: "in other words")
    job = await restarts.run(s.Every("7d"))
    assert (job.schedule, job.next_slot) == ("in other words", restarts.start + 7 * DAY)
    assert (await restarts.run(s.Every("8d"))).next_slot == restarts.start + 14 * DAY


@pytest.mark.parametrize(("schedule", "day"), [(s.Every("7d"), 14), (s.Every("8d"), 18), (s.Every("1d"), 11)])
async def test_an_entry_without_an_identity_is_judged_by_its_next_slot(restarts, clock, schedule, day):
    await restarts.run(s.Every("7d"))
    await clock.advance("7d")
    await restarts.run(s.Every("7d"))
    await restarts.as_the_first_release_left_it()
    await clock.advance("3d")
    job = await restarts.run(schedule)
    assert job.next_slot == restarts.start + day * DAY
    assert job.counts["done"] <= 1  # a changed schedule has no missed slots


async def test_a_slot_that_was_missed_during_the_upgrade_is_made_up(clock):
    restarts, nightly = Restarts(clock, "plain"), s.Cron("30 2 * * *", tz="UTC")
    await restarts.run(nightly)
    await restarts.as_the_first_release_left_it()
    await clock.advance("12h")
    assert (await restarts.run(nightly)).counts["done"] == 1


async def test_an_entry_with_neither_identity_nor_position_keeps_its_start(clock):
    restarts = Restarts(clock, "plain")
    await restarts.run(s.Every("7d"), poll=[])
    await restarts.as_the_first_release_left_it()
    await clock.advance("6d")
    assert (await restarts.run(s.Every("7d"))).next_slot == restarts.start + 7 * DAY


@pytest.mark.parametrize(
    ("schedule", "state"),
    [
        (s.Once(NOON), "finished"),
        (s.Once(NOON + 9 * DAY), "active"),
        (s.OnEvent("go"), "active"),
        (None, "active"),
    ],
)
async def test_a_finished_job_without_an_identity_starts_again_only_if_changed(clock, schedule, state):
    restarts = Restarts(clock, "plain")
    await clock.advance("2d")
    assert (await restarts.run(s.Once(NOON))).state == "finished"
    await restarts.as_the_first_release_left_it()
    job = await restarts.run(schedule)
    assert (job.state, job.counts["done"]) == (state, 1)
