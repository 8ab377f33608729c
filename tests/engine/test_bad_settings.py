from datetime import datetime, timedelta

import pytest
from support.flows import nothing

from jobflow import ConfigError, Engine, Exponential, Goto, Job, Lane, RetryPolicy, Snooze
from jobflow.conditions import During, FileAvailable, ItemAvailable, When
from jobflow.pollers import Companions, Folder, Marker, Query, Quiet
from jobflow.schedules import Always


def generator():
    yield


CASES = {
    "name=''": lambda: Job("", nothing),
    "system jobs": lambda: Job("jobflow.mine", nothing),
    "handler=7 cannot be called": lambda: Job("a", 7),
    "must take the item, or nothing": lambda: Job("a", lambda a, b: None),
    "is a generator": lambda: Job("a", generator),
    "concurrency=0": lambda: Job("a", nothing, concurrency=0),
    "timeout='soon' is not a duration": lambda: Job("a", nothing, timeout="soon"),
    "timeout=0 is no time": lambda: Job("a", nothing, timeout=0),
    "Did you mean 'hold'": lambda: Job("a", nothing, on_crash="held"),
    "retry=3 is not a RetryPolicy": lambda: Job("a", nothing, retry=3),
    "poller='inbox' is not a Poller": lambda: Job("a", nothing, poller="inbox"),
    "is not a Schedule": lambda: Job("a", nothing, schedule="* * * * *"),
    "needs a poller": lambda: Job("a", nothing, schedule=Always()),
    "start=True is not a Condition": lambda: Job("a", nothing, start=True),
    "months and years vary": lambda: Job("a", nothing, keep_failed="P1M"),
    "could be months or minutes": lambda: Folder("in", keep="6M"),
    "retries=-1": lambda: RetryPolicy(retries=-1),
    "delay=-1 is out of range": lambda: RetryPolicy(delay=-1),
    "delay=nan": lambda: RetryPolicy(delay=float("nan")),
    "delay='PT' is not a duration": lambda: RetryPolicy(delay="PT"),
    "delay='P1DT' is not a duration": lambda: RetryPolicy(delay="P1DT"),
    "'P99999999999D' is out of range": lambda: RetryPolicy(delay="P99999999999D"),
    "on='OSError'": lambda: RetryPolicy(on="OSError"),
    "delays has the key 1.5": lambda: RetryPolicy(delays={1.5: 1}),
    "jitter=2": lambda: Exponential(jitter=2),
    "delay=None": lambda: Snooze(None),
    "job=None": lambda: Goto(None),
    "order='random'": lambda: Folder("in", order="random"),
    "recursive=True": lambda: Folder("in", "sub/*.xml"),
    "Separate them with commas": lambda: Folder("in", "*.xml;*.pdf"),
    "pattern=''": lambda: Folder("in", ""),
    "ignored as hidden or temporary": lambda: Folder("in", "*.tmp"),
    "is the watched folder": lambda: Folder("in", done="."),
    "max_per_poll=0": lambda: Folder("in", max_per_poll=0),
    "ready='2s'": lambda: Folder("in", ready="2s"),
    "keep='never'": lambda: Folder("in", keep="never"),
    "batch=0": lambda: Folder("in", batch=0),
    "companion '.xml' never matches": lambda: Folder("in", "*.pdf", batch=Companions(".pdf", ".xml")),
    "two or more endings": lambda: Companions(".pdf"),
    "quiet time='a bit'": lambda: Quiet("a bit"),
    "suffix=''": lambda: Marker(""),
    "function=[] cannot be called": lambda: Query([], key="id"),
    "tz is missing": lambda: During("8:00", "18:00"),
    "at_least=0": lambda: ItemAvailable(at_least=0),
    "nothing could match": lambda: ItemAvailable(tags={"status": []}),
    "recursive='yes'": lambda: FileAvailable("in", recursive="yes"),
    "with &, | and ~": lambda: When(nothing) and When(nothing),
    "lists 'a' twice": lambda: Lane(["a", "a"]),
    "share adds up to 1.2": lambda: Lane(["a", "b"], share={"a": 0.6, "b": 0.6}),
    "not in the lane": lambda: Lane(["a"], share={"b": 0.1}),
    "slots=0": lambda: Engine([], store=":memory:", slots=0),
    "lease='x'": lambda: Engine([], store=":memory:", lease="x"),
    "is not a Job": lambda: Engine([nothing], store=":memory:"),
}


@pytest.mark.parametrize("cause", CASES)
def test_a_bad_value_is_refused_where_it_is_made(cause):
    with pytest.raises(ConfigError) as raised:
        CASES[cause]()
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    "given", [5400, "5400", "90m", "1h30m", " 1H 30M ", "1.5 hours", "PT1H30M", "pt1,5h", "P0DT5400S"]
)
def test_durations_are_read_as_people_write_them(given):
    assert Job("a", nothing, timeout=given).timeout == timedelta(minutes=90)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"at": datetime(2030, 1, 1)}, "naive"),  # noqa: DTZ001
        ({"priority": "high"}, "priority='high'"),
        ({"tags": {"total": 1.5}}, "'total'"),
        ({"key": object()}, "key="),
        ({"key": "k" * 2000}, "over 1024 bytes"),
    ],
)
async def test_a_bad_submit_is_refused(arguments, cause):
    engine = Engine([Job("a", nothing)], store=":memory:")
    with pytest.raises(ConfigError, match=cause):
        await engine.submit("a", **arguments)
    assert await engine.items() == []
