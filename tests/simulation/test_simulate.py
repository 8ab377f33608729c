import logging
import os
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from math import factorial, log
from pathlib import Path
from xml.etree import ElementTree

import pandas
import pytest

from jobflow import Breaker, Condition, ConfigError, Fail, Job, Lane, Retry, RetryPolicy
from jobflow.conditions import During, FileAvailable, ItemAvailable, When
from jobflow.pollers import Folder, Query
from jobflow.schedules import Every, OnEvent
from jobflow.testing import Arrivals, Station, Varying, simulate

START = datetime(2030, 1, 7, 8, tzinfo=UTC)


def real():
    raise AssertionError("real code was called")


def job(name, **settings):
    return Job(name, real, **settings)


def seconds(count):
    return timedelta(seconds=count)


def order(result):
    attempts = sorted(result.timeline().to_records(), key=lambda attempt: attempt["started_at"])
    return "".join(attempt["job"] for attempt in attempts)


def test_waits_match_erlang_c():
    servers, arrival_rate, service = 2, 0.1, 11
    load = arrival_rate * service
    queueing = load**servers / factorial(servers) / (1 - load / servers)
    chance_of_waiting = queueing / (sum(load**n / factorial(n) for n in range(servers)) + queueing)
    decay = servers / service - arrival_rate

    result = simulate(
        [job("ocr", concurrency=None)],
        arrivals={"ocr": "6/m"},
        handling={"ocr": Varying(service)},
        stations=Station(slots=servers),
        duration="1d",
    )

    # One item's wait is much like the next one's, so even 8,600 of them give only a rough mean.
    waits = result.jobs["ocr"].waits
    assert waits.mean.total_seconds() == pytest.approx(chance_of_waiting / decay, rel=0.15)
    assert waits.p95.total_seconds() == pytest.approx(log(chance_of_waiting / 0.05) / decay, rel=0.15)
    assert waits.median == seconds(0)
    assert sum(station.busy for station in result.stations.values()) == pytest.approx(load, rel=0.03)


def test_several_stations_serve_exactly_as_one_queue_with_as_many_servers():
    result = simulate(
        [job("a", concurrency=None)],
        arrivals={"a": Arrivals("1/10s", evenly=True, until="1h")},
        handling={"a": Varying(27)},
        stations=Station(slots=1, count=3),
        duration="2h",
    )

    attempts = sorted(result.timeline().to_records(), key=lambda row: int(row["item"].rpartition("/")[2]))
    free_at = [START] * 3
    for number, attempt in enumerate(attempts):
        expected = max(START + seconds(10 * number), min(free_at))
        assert abs(attempt["started_at"] - expected) < seconds(0.001)
        free_at[free_at.index(min(free_at))] = attempt["ended_at"]
    assert len(attempts) == 360
    assert result.jobs["a"].waits.worst > seconds(30)


def test_a_queue_that_can_be_worked_out_by_hand_gives_those_figures():
    result = simulate([job("a")], arrivals={"a": Arrivals(backlog=20)}, handling={"a": "1m"}, duration="40m")

    a = result.jobs["a"]
    assert (a.arrived, a.done, a.failed, a.left, a.per_hour, a.peak_backlog) == (20, 20, 0, 0, 30, 19)
    assert (a.waits.median, a.waits.p95, a.waits.worst) == (seconds(540), seconds(1080), seconds(1140))
    backlog = {row["at"]: row["backlog"] for row in result.chart().to_records()}
    assert [backlog[START + seconds(n)] for n in (0, 90, 1200)] == [19, 18, 0]
    assert (result.stations["station"].slots, result.stations["station"].busy) == (1, 0.5)
    assert not a.starved


def test_an_item_that_never_starts_counts_with_its_wait_so_far_and_its_job_says_why():
    result = simulate(
        [Lane([job("urgent"), job("bulk")])],
        arrivals={"urgent": Arrivals(backlog=100), "bulk": Arrivals(backlog=1, after="10m")},
        handling={"urgent": "1m", "bulk": "1s"},
        duration="1h",
    )

    bulk = result.jobs["bulk"]
    assert (bulk.done, bulk.left, bulk.waits.median) == (0, 1, seconds(3000))
    [starvation] = bulk.starvation
    assert (starvation.since, starvation.length) == (START + seconds(600), seconds(3000))
    assert "'urgent' comes first in its lane" in starvation.reason
    assert "1 job starved" in str(result)
    assert (result.jobs["urgent"].done, result.jobs["urgent"].starved) == (60, False)


def test_each_station_follows_its_own_lanes():
    a, b = job("a", concurrency=None), job("b", concurrency=None)
    result = simulate(
        [Lane([a, b])],
        arrivals={a: Arrivals(backlog=50), b: Arrivals(backlog=50)},
        handling={a: "1m", b: "1m"},
        stations=[Station("usual"), Station("other", lanes=[Lane([b, a])])],
        duration="10m",
    )

    assert {(row["station"], row["job"]) for row in result.timeline().to_records()} == {
        ("usual", "a"),
        ("other", "b"),
    }


def test_a_busy_station_hears_of_a_higher_priority_before_its_next_item():
    result = simulate(
        [job("a"), job("b")],
        arrivals={"a": Arrivals(backlog=3), "b": Arrivals(backlog=2, after="10s", priority=1)},
        handling={"a": "25s", "b": "1s"},
        stations=Station(slots=1),
        duration="5m",
    )

    assert order(result) == "abbaa"


def test_nothing_real_is_called_touched_or_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG)
    called = []

    def spy():
        called.append(True)

    @contextmanager
    def turn():
        yield spy()

    result = simulate(
        [
            Job("scan", spy, poller=Folder("inbox"), turn=turn, role="clerk", run_in="process"),
            Job("rows", spy, poller=Query(spy, key="id"), start=When(spy), retry=RetryPolicy(retries=0)),
            Job("tick", spy, schedule=Every("10m")),
        ],
        arrivals={"scan": Arrivals(backlog=2), "rows": Arrivals(backlog=3)},
        handling={"scan": 1, "rows": 1, "tick": 1},
        failures={"rows": 1},
        assume={"spy": True},
        duration="65m",
    )

    assert [(job.done, job.failed) for job in result.jobs.values()] == [(2, 0), (0, 3), (6, 0)]
    assert (called, list(tmp_path.iterdir())) == ([], [])
    assert [record for record in caplog.records if record.name.startswith("jobflow")] == []
    assert logging.getLogger("jobflow.engine").filters == []


def test_failures_go_through_the_real_retry_policy_and_on_to_the_error_job():
    policy = RetryPolicy(retries=2, delay="1h", delays={7: "1m"})
    result = simulate(
        [job("a", retry=policy), job("b", retry=policy), job("triage")],
        arrivals={"a": Arrivals(backlog=1), "b": Arrivals(backlog=1)},
        handling={"a": "10s", "b": "10s", "triage": "1s"},
        failures={"a": {Retry("busy", code=7): 1}, "b": {Fail: 1}},
        on_error="triage",
        duration="10m",
    )

    starts = [row["started_at"] - START for row in result.timeline().to_records() if row["job"] == "a"]
    assert sorted(starts) == [seconds(0), seconds(70), seconds(140)]
    assert [(job.failed, job.retries, job.done) for job in result.jobs.values()] == [
        (1, 2, 0),
        (1, 0, 0),
        (0, 0, 2),
    ]


async def real_and_async():
    real()


@pytest.mark.parametrize(("handler", "held_for"), [(real, 60), (real_and_async, 10)])
def test_a_timeout_fails_the_attempt_and_frees_the_slot_unless_a_thread_has_it(handler, held_for):
    slow = Job("a", handler, timeout="10s", retry=RetryPolicy(retries=0))
    result = simulate([slow], arrivals={slow: Arrivals(backlog=2)}, handling={slow: "1m"}, duration="5m")

    assert (result.jobs["a"].failed, result.jobs["a"].waits.worst) == (2, seconds(held_for))


@pytest.mark.parametrize(
    ("step", "stacks"), [(job("ocr"), 5), (Job.manual("ocr"), 10)], ids=["job", "manual"]
)
def test_a_parent_goes_on_when_its_parts_have_ended(step, stacks):
    result = simulate(
        [job("split", then="report"), step, job("report")],
        arrivals={"split": Arrivals(backlog=10)},
        handling={"split": 1, "ocr": "1m", "report": 1},
        splits={"split": ("ocr", 12)},
        duration="61m",
    )

    split, ocr, report = result.jobs.values()
    assert (split.arrived, split.done, ocr.arrived, report.done) == (10, stacks, 120, stacks)


@pytest.mark.parametrize(("settings", "done"), [({"rate": "10/10m"}, 60), ({"ordered_by": "supplier"}, 120)])
def test_a_rate_and_an_order_hold(settings, done):
    result = simulate(
        [Job("book", print, concurrency=None, overdue="30m", **settings)],
        arrivals={"book": Arrivals(backlog=500, tags={"supplier": "a"})},
        handling={"book": "30s"},
        stations=Station(count=2),
        duration="1h",
    )

    assert (result.jobs["book"].done, "overdue" in result.problems[0]) == (done, True)


def test_a_breaker_holds():
    settings = {"arrivals": {"book": Arrivals(backlog=50)}, "handling": {"book": 0}, "duration": "1h"}
    result = simulate([Job("book", print, breaker=Breaker(5, "10m"))], failures={"book": 1}, **settings)

    assert (result.jobs["book"].failed, result.stations["station"].attempts) == (0, 5 + 5)


def test_branches_and_manual_steps_route_items():
    result = simulate(
        [job("read", then="export"), Job.manual("review", then="export"), Job.manual("legal"), job("export")],
        arrivals={"read": Arrivals(backlog=400)},
        handling={"read": 1, "review": "5m", "export": 1},
        branches={"read": {"review": 0.25, "legal": 0.1}},
        duration="1h",
    )

    _, review, legal, export = result.jobs.values()
    assert review.done == pytest.approx(100, abs=25)
    assert (review.left, legal.done) == (0, 0)
    assert legal.left == pytest.approx(40, abs=18)
    assert export.done == 400 - legal.left


@pytest.mark.parametrize(
    ("settings", "wait"),
    [
        ({}, 0),
        ({"schedule": Every("30m")}, 1500),
        ({"poll_interval": "4m"}, 180),
        ({"schedule": OnEvent("x")}, 3300),
    ],
)
def test_work_waits_for_its_poller_to_look(settings, wait):
    result = simulate(
        [job("a", poller=Folder("inbox"), **settings)],
        arrivals={"a": Arrivals(backlog=1, after="5m")},
        handling={"a": 1},
        duration="1h",
    )

    assert (result.jobs["a"].waits.worst, result.jobs["a"].starved) == (seconds(wait), False)


def test_during_and_item_available_are_the_real_conditions():
    result = simulate(
        [
            job("late", start=During("09:00", "17:00", tz="UTC")),
            job("batch", start=ItemAvailable("batch", at_least=5)),
        ],
        arrivals={"late": Arrivals(backlog=1), "batch": Arrivals("1/m", evenly=True, until="5m")},
        handling={"late": 1, "batch": 1},
        duration="2h",
    )

    assert result.jobs["late"].waits.worst == seconds(3600)
    assert result.jobs["batch"].waits.worst == seconds(240)


@pytest.mark.parametrize(
    ("pattern", "file", "expected"),
    [("*", None, "ccbcc"), ("rush*", "rush1.tif", "ccbcc"), ("rush*", "plain.tif", "ccccb")],
)
def test_file_available_follows_the_items_of_the_job_that_takes_its_files(pattern, file, expected):
    c, b = job("c", stop=FileAvailable("faxes", pattern)), job("b", poller=Folder("faxes"))
    result = simulate(
        [Lane([c, b], order="rotate")],
        arrivals={c: Arrivals(backlog=4), b: Arrivals(backlog=1, after="15s", file=file)},
        handling={c: "10s", b: "10s"},
        duration="5m",
    )

    assert order(result) == expected


class DiskFree(Condition):
    async def holds(self, context):
        real()


@pytest.mark.parametrize("condition", [When(real), FileAvailable("elsewhere"), DiskFree()], ids=str)
def test_a_condition_that_asks_the_world_needs_an_assumed_answer(condition):
    def wait(**settings):
        arrivals = {"a": Arrivals(backlog=1)}
        result = simulate(
            [job("a", start=condition)], arrivals=arrivals, handling={"a": 1}, duration="2h", **settings
        )
        return result.jobs["a"].waits.worst.total_seconds()

    with pytest.raises(ConfigError, match=r"asks the real world.*assume="):
        wait()
    assert wait(assume={condition: True}) == 0
    assert wait(assume={str(condition): False}) == 7200
    assert wait(assume={condition: During("08:30", "09:00", tz="UTC")}) == 1800
    assert 3600 <= wait(assume={condition: When(lambda context: context.now.hour >= 9)}) <= 3605


def test_a_loop_of_steps_that_take_no_time_is_refused():
    with pytest.raises(ConfigError, match="500 attempts in no time"):
        simulate([job("a", then="a")], arrivals={"a": Arrivals(backlog=1)}, handling={"a": 0})


def test_attempts_that_take_no_time_may_be_repeated_after_delays():
    stubborn = job("a", retry=RetryPolicy(retries=600, delay="1m"))
    result = simulate(
        [stubborn], arrivals={"a": Arrivals(backlog=1)}, handling={"a": 0}, failures={"a": 1}, duration="11h"
    )
    assert (result.jobs["a"].retries, result.jobs["a"].failed) == (600, 1)


def test_work_that_no_station_runs_is_a_problem():
    result = simulate(
        [job("a", then="b"), job("b")],
        arrivals={"a": Arrivals(backlog=1)},
        handling={"a": 1, "b": 1},
        stations=Station(run=["a"]),
        duration="1h",
    )

    assert result.problems == ["'b' has work, and no engine runs it."]
    assert result.jobs["b"].starved


TANGLED = """
from jobflow import Job, Lane, RetryPolicy
from jobflow.conditions import During, ItemAvailable
from jobflow.schedules import Every
from jobflow.testing import Arrivals, Station, Varying, simulate

def job(name, **settings):
    return Job(name, print, **{"concurrency": None} | settings)

jobs = [
    Lane([job("a", then="e"), job("b", stop=ItemAvailable("a")), job("c", max_per_turn=3)], order="restart"),
    Lane([job("d", then="f", timeout=9), job("e")], slots=2, share={"e": 0.3}),
    job("f", stop=ItemAvailable("a") | ItemAvailable("d", at_least=3), concurrency=2),
    job("g", start=During("08:05", "08:20", tz="UTC"), then="f"),
    job("h", stop=ItemAvailable("d"), then="e"),
    job("i", schedule=Every("1m"), then="a"),
    job("j", schedule=Every("30s"), then="d"),
    job("k", then="c"),
]
result = simulate(
    jobs,
    arrivals={name: [Arrivals("2/m", evenly=True, backlog=5), "1/m"] for name in "abcdghk"},
    handling={name: Varying(6) if name in "dk" else 5 for name in "abcdefghijk"},
    failures={name: 0.2 for name in "adf"},
    stations=[Station("x", slots=2, count=2), Station("y", slots=1, run=list("defgh"))],
    duration="25m",
    starved_after="2m",
    seed=SEED,
)
print(result, result.timeline().to_records())
"""


def test_the_same_seed_gives_the_same_result_in_any_process():
    def output(seed, hash_seed):
        script = TANGLED.replace("SEED", str(seed))
        environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
        return subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, check=True
        ).stdout

    [only] = {output(3, hash_seed) for hash_seed in range(3)}
    assert output(4, 0) != only


def test_other_stations_meet_the_same_items():
    def lengths(count):
        result = simulate(
            [job("a", concurrency=None)],
            arrivals={"a": Arrivals("1/m", until="30m")},
            handling={"a": Varying("1m")},
            stations=Station(slots=1, count=count),
            duration="3h",
        )
        rows = result.timeline().to_records()
        return {row["item"]: (row["ended_at"] - row["started_at"]).total_seconds() for row in rows}

    assert lengths(1) == pytest.approx(lengths(3), abs=1e-4)


async def test_it_can_be_called_while_an_event_loop_is_running():
    result = simulate([job("a", schedule=Every("1m"))], handling={"a": 1}, duration="5m30s")

    assert result.jobs["a"].done == 5


@pytest.fixture
def interruptible():
    """Ctrl-C as at a terminal. A background shell starts Python with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.skipif(os.name == "nt", reason="sends a signal to its own thread")
def test_an_interrupt_ends_the_simulation(interruptible):
    draws = []

    def handling(random):
        draws.append(1)
        if len(draws) == 10:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return 1

    with pytest.raises(KeyboardInterrupt):
        simulate(
            [job("a", then="a")], arrivals={"a": Arrivals(backlog=1)}, handling={"a": handling}, duration="1d"
        )

    assert len(draws) < 10_000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"handling": {}}, "handling has no time for 'import'"),
        ({"arrivals": {"improt": "1/h"}}, "Did you mean 'import'"),
        ({"arrivals": {"import": 400}}, r"arrivals\['import'\]: rate=400 is not a rate"),
        ({"arrivals": {"import": "1,5/h"}}, "is not a rate"),
        ({"arrivals": {"import": "1000/s"}}, "28,800,000 items would arrive"),
        ({"arrivals": {"import": "1/m"}, "handling": {"import": lambda random: -1}}, "out of range"),
        ({"failures": {"import": 5}}, "such as 0.02 for 2%"),
        ({"failures": {"import": {"oops": 0.1}}}, "Use an exception"),
        ({"branches": {"import": {"nowhere": 0.1}}}, "unknown job 'nowhere'"),
        ({"assume": {"erp_is_up": True}}, "no single condition"),
        ({"stations": []}, "has 0 engines"),
        ({"stations": 3}, "not a Station"),
        ({"stations": Station(run=["ocr"])}, "run names the unknown job 'ocr'"),
        ({"duration": "100d"}, "at most 92 days"),
        ({"start": datetime(2030, 1, 1)}, "no time zone"),  # noqa: DTZ001
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        simulate([job("import")], **{"handling": {"import": 1}} | settings)


@pytest.mark.parametrize(
    "rate", ["60/h", " 60 / Hour ", "1/min", "1 per minute", "5/5m", "1440/day", "0.5/30s"]
)
def test_rates_read_as_people_write_them(rate):
    result = simulate(
        [job("a")], arrivals={"a": Arrivals(rate, evenly=True)}, handling={"a": 1}, duration="10m"
    )

    assert result.jobs["a"].arrived == 10


def test_a_result_is_a_table_a_picture_and_records():
    name = "<b>&$x$"
    result = simulate([job(name)], arrivals={name: Arrivals(backlog=9)}, handling={name: "1m"}, duration="8m")

    assert [name, "8", "7", "6", "5", "4", "3", "2", "1", "0"] in [
        line.split() for line in str(result).split("\n")
    ]
    assert "<svg" in result._repr_html_()
    assert name not in result._repr_html_()
    assert name in ElementTree.fromstring(result.chart().to_svg()).itertext()
    assert pandas.DataFrame(result.to_records()).worst_wait.dt.total_seconds().tolist() == [480]


def test_the_example_sizes_the_ocr_stations_and_cures_starvation():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ocr_stations.py"))

    # 150 an hour at 80 s each keep 3.4 stations busy.
    assert example["stations_needed"]() in (4, 5)
    starving, cured = (example["after_an_outage"](share).jobs["import"] for share in ({}, {"import": 0.25}))
    assert (starving.starved, cured.starved) == (True, False)
    assert starving.waits.worst > timedelta(hours=1) > 4 * cured.waits.worst
