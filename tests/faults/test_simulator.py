"""The fault simulator, on fixed seeds. `nox -s faults` runs many new ones."""

import os
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from faults.breaches import BREACHES
from faults.running import run_seeds
from faults.scenario import FAULTS

pytestmark = pytest.mark.timeout(600)

#: For each rule, a seed that passes as the code is, and fails if the rule is broken. A change to the order of
#: calls gives every seed another run. Find new ones with `python -m faults --first 0 --break RULE`.
CATCHING_SEEDS = {
    1: 2,
    2: 0,
    3: 10,
    4: 13,
    5: 0,
    6: 30,
    7: 836,
    8: 82,
    9: 12,
    10: 7,
    11: 20568,
    12: 1317,
    13: 10,
    14: 4,
    15: 10,
    16: 3640,
}


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_no_fault_loses_hides_doubles_or_strands_a_file(first):
    reached = Counter()
    for result in run_seeds(range(first, first + 200)):
        assert result.kind is None, result.report
        reached += result.reached
    assert set(FAULTS) <= reached.keys()


@pytest.mark.parametrize("rule", BREACHES)
def test_breaking_a_rule_is_caught(rule):
    seed = CATCHING_SEEDS[rule]
    with closing(run_seeds([seed, *range(2000)], prepare=BREACHES[rule], stop_at_first=True)) as results:
        caught = next(result for result in results if result.kind)
    [intact] = run_seeds([caught.seed])
    assert (caught.kind != "bug", intact.kind) == (True, None), caught.report


def test_a_seed_replays_exactly_in_any_process():
    program = (
        "from faults.running import run_seeds; print([r.digest for r in run_seeds(range(%d, 25))][-15:])"
    )
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", program % first],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": str(first)},
        )
        for first in (0, 10)
    }
    assert len(digests) == 1
