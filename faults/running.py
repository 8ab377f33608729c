"""Running many seeds, and telling what they found."""

import ast
import gc
import logging
import multiprocessing
import re
import tempfile
import traceback
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jobflow.files
from faults.line import Line
from faults.world import KINDS, World
from jobflow.stores import Record

#: A killed engine is never cleaned up, so a worker process is replaced after this many runs.
_RUNS_A_WORKER = 200


class Result(NamedTuple):
    """What became of one seed."""

    seed: int
    kind: str | None  # of violation
    report: str  # the scenario and the trace, if there was a violation or they were asked for
    reached: Counter  # faults, and the rare branches that jobflow logged


class _Branches(logging.Handler):
    """Puts jobflow's log in the trace. The file code logs each of its rare branches."""

    def __init__(self, world):
        super().__init__()
        self._world, self.reached = world, Counter()

    def emit(self, record):
        self.reached[record.msg] += 1
        self._world.say("log", record.getMessage())
        is_staged = getattr(record, "summary", None) in ("no", "ValueError: no")
        if record.exc_info and not (is_staged or isinstance(record.exc_info[1], OSError)):
            self._world.scheduler.fail("bug", "".join(traceback.format_exception(record.exc_info[1])))


def run_seed(seed, *, verbose=False):
    world, logger = (Line if seed % 4 == 3 else World)(seed), logging.getLogger("jobflow")
    branches = _Branches(world)
    logger.handlers, logger.propagate = [branches], False
    logger.setLevel(logging.DEBUG)
    try:
        # It is in each engine's name, and so in each folder's id.
        with mock.patch("os.getpid", lambda: 1):  # noqa: PT008 - a mock would keep every call
            world.run()
    except Exception:
        world.scheduler.fail("bug", traceback.format_exc())
    violation, trace = world.scheduler.violation, world.scheduler.trace
    report = f"Seed {seed}: {world.scenario}\n{_readable(trace)}" if violation or verbose else ""
    _KEPT.append(world)
    return Result(seed, violation and violation.kind, report, branches.reached + Counter(world.struck))


_KEPT = []


def _readable(trace):
    def word(value):
        if isinstance(value, Record):
            return f"<{value.id} v{value.version} {value.state} {value.file_state}>"
        return str(value)

    text = "\n".join(f"{at:7.2f} {who:9} {' '.join(map(word, words))}".rstrip() for at, who, words in trace)
    ids = {}
    return re.sub(
        r"(?:\b\w{16}-)?(\b[0-9a-f]{29}\b)", lambda m: f"#{ids.setdefault(m[1], len(ids) + 1)}", text
    )


def _run_some(prepare, verbose, stop_at_first, seeds):
    gc.disable()
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        if prepare:
            prepare()
        results = []
        for seed in seeds:
            results.append(run_seed(seed, verbose=verbose))
            if stop_at_first and results[-1].kind:
                break
        return results


def run_seeds(seeds, *, workers=1, prepare=None, verbose=False, stop_at_first=False):
    """The results, in order. `prepare` is called in each worker process first.

    With `stop_at_first`, a worker that finds a violation reports it at once, and skips its other seeds.
    """
    KINDS.names("handlers")
    parts = (seeds[start : start + _RUNS_A_WORKER] for start in range(0, len(seeds), _RUNS_A_WORKER))
    with multiprocessing.get_context("fork").Pool(workers, maxtasksperchild=1) as pool:
        for results in pool.imap(partial(_run_some, prepare, verbose, stop_at_first), parts):
            yield from results


def rare_branches():
    """The messages that the file code logs at the level `info`, which is one for each rare branch."""
    return sorted(
        {
            node.args[0].value
            for path in Path(jobflow.files.__file__).parent.glob("*.py")
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "logger.info"
        }
    )
