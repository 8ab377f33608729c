"""The kill tests, on real servers. A step is slow there, so a sample of them is tried by default."""

import itertools

import pytest
from support.kills import (
    THOROUGH,
    Below,
    Disk,
    Scenario,
    World,
    kill_at_each_step,
    pause_at_each_step,
    sample,
)

from jobflow.pollers import Companions

pytestmark = pytest.mark.timeout(3600 if THOROUGH else 300)

ONE = [["scan[1].txt"]]
SCENARIOS = {
    "one file": Scenario(ONE),
    "companions": Scenario([["a.scan", "a.txt"]], {"batch": Companions(".scan", ".txt")}),
    "retried": Scenario(ONE, fails=True, retried=True),
    "filed from a disk": Scenario(ONE, elsewhere=True),
}


@pytest.fixture(params=SCENARIOS if THOROUGH else ["one file"])
def make_world(request, server, in_memory):
    scenario, numbers = SCENARIOS[request.param], itertools.count()

    def make():
        home = in_memory / str(next(numbers))
        remote = Below(server, home.name)
        return World(scenario, home, Disk(home / "inbox") if scenario.elsewhere else remote, remote)

    return make


def test_a_kill_loses_and_repeats_no_file(make_world):
    assert kill_at_each_step(make_world, sample(4))


@pytest.mark.parametrize("server", ["s3", "sftp", "ftp"] if THOROUGH else ["s3"], indirect=True)
def test_nor_does_a_worker_that_is_stopped_and_continued_past_its_lease(make_world):
    assert pause_at_each_step(make_world, sample(11))
