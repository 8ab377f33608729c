"""The fault simulator, on fixed seeds. `nox -s faults` runs many new ones."""

import os
import subprocess
import sys
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from faults.breaches import BREACHES, aim_at
from faults.running import run_seeds
from faults.scenario import FAULTS

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("first", range(0, 400, 200))
def test_no_fault_loses_hides_doubles_or_strands_a_file(first):
    reached = Counter()
    for result in run_seeds(range(first, first + 200)):
        assert result.kind is None, result.report
        reached += result.reached
    assert set(FAULTS) <= reached.keys()


@pytest.mark.sabotage
@pytest.mark.parametrize("rule", BREACHES)
def test_breaking_a_rule_is_caught(rule):
    broken, kept = (partial(aim_at, rule, broken=each) for each in (True, False))
    with closing(run_seeds(range(1000), prepare=broken, stop_at_first=True)) as results:
        caught = next(result for result in results if result.kind)
    [intact] = run_seeds([caught.seed], prepare=kept)
    assert (caught.kind != "bug", intact.kind) == (True, None), caught.report


def test_a_seed_replays_exactly_in_any_process():
    program = (
        "from faults.running import run_seeds\n"
        "print([r.report.splitlines()[1:] for r in run_seeds(range(%d, 25), verbose=True)][-15:])"
    )
    traces = {
        subprocess.check_output(
            [sys.executable, "-c", program % first],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": str(first)},
        )
        for first in (0, 10)
    }
    assert len(traces) == 1
    assert b"the faults have stopped" in traces.pop()
