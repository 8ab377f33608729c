from datetime import timedelta

import pytest
from support.flows import drop, forever, nothing

from jobflow import Client, ConfigError, Engine, Job, Lane, Retry, RetryPolicy, check
from jobflow.conditions import During, FileAvailable, ItemAvailable, When
from jobflow.pollers import Folder
from jobflow.schedules import Daily


def licensed():
    return False


def busy():
    raise Retry("the ERP is busy")


async def test_a_client_in_another_process_can_say_why_each_thing_waits(store, inbox, clock):
    night = During("22:00", "6:00", tz="UTC")
    jobs = [
        Job("gated", nothing, start=When(lambda: True) & When(licensed)),
        Job("daytime", nothing, stop=night),
        Lane([Job("urgent", forever), Job("bulk", nothing)]),
        Job("flaky", busy, retry=RetryPolicy(delay="1h")),
        Job.manual("check"),
        Job("paused", nothing),
        Job("elsewhere", nothing),
        Job("nightly", nothing, schedule=Daily("2am", tz="UTC")),
        Job("read", nothing, poller=Folder(inbox, "*.xml")),
    ]
    run = ["gated", "daytime", "urgent", "bulk", "flaky", "paused", "nightly", "read"]
    start, hour = clock.now(), timedelta(hours=1)
    for name, content in {"cut.xml": "<a>", "A.XML": "<a/>", "whole.xml": "<a/>"}.items():
        drop(inbox, name, content)

    async with (
        Engine(jobs, store=store, clock=clock, run=run) as engine,
        Client(store, clock=clock) as client,
    ):
        await engine.set_state("paused", "hold")
        names = ["gated", "daytime", "urgent", "bulk", "flaky", "check", "paused", "elsewhere"]
        ids = {name: (await engine.submit(name)).id for name in names}
        ids["second urgent"] = (await engine.submit("urgent")).id
        await clock.advance("7s")
        drop(inbox, "young.xml", "<a/>")
        await clock.advance("1s")

        async def facts(subject):
            found = await client.explain(subject)
            assert str(found).endswith(".")
            assert "\n" not in str(found)
            return found.reason, found.blocker, found.until

        assert {name: await facts(item_id) for name, item_id in ids.items()} == {
            "gated": ("start_condition", "licensed", None),
            "daytime": ("stop_condition", str(night), start + 6 * hour),
            "urgent": ("running", None, None),
            "second urgent": ("no_slot", "urgent", None),
            "bulk": ("higher_job", "urgent", None),
            "flaky": ("retry_delay", None, start + hour),
            "check": ("held", None, None),
            "paused": ("job_state", None, None),
            "elsewhere": ("no_engine", None, None),
        }
        assert await facts("nightly") == ("schedule", None, start + 2 * hour)
        assert await facts("young.xml") == ("not_ready", None, start + timedelta(seconds=12.5))
        files = ["cut.xml", inbox / "cut.xml", "A.XML", "whole.xml", "a.pdf", ".a.xml", "absent.xml"]
        assert [(await facts(name))[0] for name in files] == [
            *("not_ready", "not_ready", "other_case", "done", "pattern", "ignored", "not_seen")
        ]
        assert str(await client.explain("daytime")) == (
            "Job 'daytime' waits because its stop condition holds: it is 22:00 to 06:00 (UTC), "
            "until 2030-01-07 06:00:00 UTC."
        )


def job(name, **settings):
    return Job(name, nothing, **settings)


LICENSED = When(licensed)
FAULTS = {
    "stop each other for good": [
        job("a", stop=ItemAvailable("b")),
        job("b", stop=[LICENSED, ItemAvailable("a")]),
    ],
    "'a' and 'b' and 'c' stop each other": [
        job("a", stop=ItemAvailable("b")),
        job("b", start=~FileAvailable("x")),
        job("c", poller=Folder("x"), stop=ItemAvailable("a")),
    ],
    "'a' can never begin": [job("a", start=LICENSED & ItemAvailable("b"), stop=When(licensed)), job("b")],
    "'c' can never begin": [
        job("c", start=During("9am", "5pm", tz="CET"), stop=During("8am", "6pm", tz="CET"))
    ],
    "'b' can never begin": [job("b", stop=ItemAvailable())],
    "then of 'a' names the unknown job 'exprot'. Did you mean 'export'": [
        job("a", then="exprot"),
        job("export"),
    ],
    "a condition of 'a' names the unknown job": [job("a", stop=ItemAvailable("nobody"))],
    "A lane lists the unknown job": [Lane(["nobody"])],
    "2 jobs are named 'a'": [job("a"), job("a")],
    "'a' is in 2 lanes": [job("a"), Lane(["a"]), Lane(["a"])],
    "both would take a file named 'a.xml'": [
        job("a", poller=Folder("x", recursive=True)),
        job("b", poller=Folder("x/sub", "*.xml")),
    ],
    "feeds 'a' to 'b' to 'a'": [
        job("a", poller=Folder("x", done="../y")),
        job("b", poller=Folder("y", done="../x")),
    ],
}


@pytest.mark.parametrize("message", FAULTS)
async def test_a_certain_fault_is_found_and_stops_the_engine_from_starting(message, tmp_path, monkeypatch):
    [fault] = check(FAULTS[message])
    assert fault.certain
    assert message in str(fault)
    with pytest.raises(ConfigError) as raised:
        await Engine(FAULTS[message], store=":memory:").drain()
    assert message in str(raised.value)


DOUBTS = {
    "'b' can starve": [Lane([job("a"), job("b")])],
    "may stop each other": [job("a", stop=ItemAvailable("b", at_least=9)), job("b", stop=ItemAvailable("a"))],
}


@pytest.mark.parametrize("message", DOUBTS)
async def test_a_doubt_is_logged_once(message, caplog):
    assert [fault.certain for fault in check(DOUBTS[message])] == [False]
    await Engine(DOUBTS[message], store=":memory:").drain()
    assert caplog.text.count(message) == 1


@pytest.mark.parametrize(
    "jobs",
    [
        [Lane([job("a"), job("b")], share={"b": 0.1})],
        [Lane([job("a", max_per_turn=5), job("b", max_per_turn=5)], order="rotate")],
        [job("a", stop=ItemAvailable("b") & LICENSED), job("b", stop=ItemAvailable("a"))],
        [job("a", poller=Folder("x")), job("b", poller=Folder("x/done"))],
        [job("a", start=During("9am", "5pm", tz="CET"), stop=During("12pm", "1pm", tz="CET"))],
        [job("a", poller=Folder("x", done=None)), job("b", poller=Folder("x", done=None))],
        [job("a", start=ItemAvailable("a"), stop=~LICENSED)],
    ],
)
def test_sound_jobs_have_no_faults(jobs):
    assert check(jobs) == []
