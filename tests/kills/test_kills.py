import itertools

import pytest
from support.kills import (
    THOROUGH,
    Disk,
    Event,
    Scenario,
    World,
    kill_at_each_step,
    pause_at_each_step,
    race,
    sample,
)

from jobflow.pollers import Companions, Marker, Subfolders

pytestmark = pytest.mark.timeout(3600 if THOROUGH else 300)

ONE = [["a.txt"]]
SCENARIOS = {
    "one file": Scenario(ONE),
    "a taken name": Scenario(ONE, taken_names=("done/a.txt",)),
    "marker": Scenario(ONE, {"ready": Marker()}, markers=("a.txt.done",)),
    "batch": Scenario([["a", "b", "c"]], {"batch": 3}),
    "companions": Scenario([["a.scan", "a.txt"]], {"batch": Companions(".scan", ".txt")}),
    "subfolder": Scenario([["box/1", "box/back/2"]], {"batch": Subfolders()}),
    "failed": Scenario(ONE, fails=True),
    "retried": Scenario(ONE, taken_names=("failed/a.txt",), fails=True, retried=True),
    "keep": Scenario(ONE, {"keep": 0}, taken_names=("done/b.txt",)),
    "another device": Scenario(ONE, elsewhere=True),
    "retried from another device": Scenario(ONE, fails=True, retried=True, elsewhere=True),
    "link and unlink": Scenario(ONE, links=True),
    "retried from a link": Scenario(ONE, fails=True, retried=True, links=True),
    "in place": Scenario([["a", "b"], ["c"]], {"done": None, "batch": 2}),
    "duplicate": Scenario([["a"], ["b"]], {"deduplicate": True}, same_content=True),
}


@pytest.fixture(params=SCENARIOS)
def make_world(request, in_memory, tmp_path):
    scenario, numbers = SCENARIOS[request.param], itertools.count()
    if scenario.elsewhere and in_memory.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second filesystem at /dev/shm")

    def make():
        home = in_memory / str(next(numbers))
        inbox = Disk(home / "inbox")
        return World(scenario, home, inbox, Disk(tmp_path / home.name) if scenario.elsewhere else inbox)

    return make


def test_a_kill_at_any_step_loses_and_repeats_no_file(make_world, request):
    is_main = request.node.callspec.params["make_world"] in ("batch", "another device")
    assert kill_at_each_step(make_world, sample(1 if is_main else 3)) >= 2


def test_nor_does_a_second_kill_during_the_recovery(make_world):
    for shift in range(12 if THOROUGH else 1):
        assert kill_at_each_step(make_world, sample(7), lambda step, shift=shift: 1 + (step + shift) % 12)


def test_nor_does_a_worker_that_is_stopped_and_continued_past_its_lease(make_world):
    assert pause_at_each_step(make_world, sample(13))


@pytest.mark.parametrize("make_world", SCENARIOS if THOROUGH else ["batch", "another device"], indirect=True)
def test_nor_does_one_that_wakes_to_the_unfinished_work_of_its_successor(make_world):
    assert pause_at_each_step(make_world, sample(5), lambda step: 1 + step % 7)


SPOOL, WITHDRAWN = r".*/\.jobflow/read/.*", r".*/failed/\.jobflow-work/.*"
TAKE = rf"move (?!{SPOOL} -> ).* -> {SPOOL}"
FIRST_TAKE = Event("the first move into the spool", TAKE)
SECOND_TAKE = Event("the second move into the spool", TAKE, nth=2)
ADOPTION = Event("the adoption of a file in the spool", rf"move {SPOOL} -> {SPOOL}")
WITHDRAWAL = Event("the withdrawal from failed", rf"move .* -> {WITHDRAWN}")
REASON_WITHDRAWAL = Event("the withdrawal of the reason", rf"move .* -> {WITHDRAWN}\.reason\.txt")
RESTORE = Event("the move back into the spool", rf"move {WITHDRAWN} -> {SPOOL}")
REASON_REMOVAL = Event("the removal of the withdrawn reason", rf"remove {WITHDRAWN}\.reason\.txt")


@pytest.mark.parametrize(
    ("make_world", "paused_at", "killed_at"),
    [
        ("batch", FIRST_TAKE, SECOND_TAKE),
        ("batch", SECOND_TAKE, SECOND_TAKE),
        ("batch", SECOND_TAKE, ADOPTION),
        ("subfolder", FIRST_TAKE, SECOND_TAKE),
        ("subfolder", SECOND_TAKE, ADOPTION),
        ("retried", WITHDRAWAL, REASON_WITHDRAWAL),
        ("retried", WITHDRAWAL, REASON_REMOVAL),
        ("retried", REASON_WITHDRAWAL, RESTORE),
    ],
    indirect=["make_world"],
    ids=lambda value: getattr(value, "name", None),
)
def test_nor_two_engines_that_are_halfway_through_one_take_or_one_retry(make_world, paused_at, killed_at):
    race(make_world(), paused_at, killed_at)


@pytest.mark.parametrize("make_world", ["one file"], indirect=True)
@pytest.mark.parametrize("events", [(WITHDRAWAL, FIRST_TAKE), (FIRST_TAKE, WITHDRAWAL)])
def test_a_race_fails_if_its_event_never_comes(make_world, events):
    with pytest.raises(AssertionError, match="never came to the withdrawal from failed"):
        race(make_world(), *events)
