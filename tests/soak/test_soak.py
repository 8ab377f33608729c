"""The soak's short form, and proof that it can fail. It forks, so it gets a process of its own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SABOTAGE = Path(__file__).with_name("sabotage.py")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak needs Linux")


def soak(*command, store="sqlite", faults=30, patience=20):
    options = [f"--store={store}", f"--faults={faults}", f"--patience={patience}"]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *command, *options],
        env=os.environ | {"PYTHONPATH": path},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_every_file_is_accounted_for_after_kills_stops_outages_and_a_full_disk(store, request):
    if store == "postgres":
        request.getfixturevalue("postgres_server")  # which skips if there is none
        if "JOBFLOW_TEST_DSN" in os.environ:
            pytest.skip("the soak restarts a server of its own")
    result = soak("-m", "soak", store=store)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "that arrived: sound" in result.stdout


def test_without_the_right_to_mount_the_disk_is_filled_by_a_limit():
    result = soak(SABOTAGE, "no_mounting", faults=12)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "RLIMIT_FSIZE" in result.stdout


@pytest.mark.sabotage
@pytest.mark.parametrize(
    ("breach", "faults", "finding"),
    [
        ("filing_replaces", 5, "lost: "),
        ("nothing_is_adopted", 5, "stranded: "),
        ("filing_copies", 5, "twice: "),
        ("filing_cuts_short", 5, "unknown: "),
        ("descriptors_leak", 20, "the survivor grew in open files"),
    ],
)
def test_the_soak_fails_when_a_rule_is_broken(breach, faults, finding):
    assert_fails_with(soak(SABOTAGE, breach, faults=faults, patience=0.5), finding)


@pytest.mark.sabotage
def test_the_soak_fails_when_order_is_ignored_and_deliveries_repeat():
    result = soak(SABOTAGE, "order_is_ignored_and_deliveries_repeat", faults=4)
    assert_fails_with(result, "out of order: ", "delivered twice: ")


def assert_fails_with(result, *findings):
    assert result.returncode == 1, result.stdout + result.stderr
    for finding in findings:
        assert finding in result.stdout.partition("FAILED")[2], result.stdout + result.stderr
    kept = Path(re.search("are kept in (.*)", result.stdout)[1])
    assert any(kept.glob("disk/**/*.json"))
    shutil.rmtree(kept)
