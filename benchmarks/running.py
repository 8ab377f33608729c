"""Runs the sides of some rows in turn, each time in a fresh process."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs

from benchmarks import machine
from benchmarks.model import Row, Side

ROOT = Path(__file__).parents[1]
#: The settings that say how much work there is, and the least that each may shrink to.
SIZES = {"n": 20, "size": 20, "seconds": 1}
SEARCH_SCALE = 0.2
TIMEOUT = 1200


class TrialError(Exception):
    pass


@attrs.define
class Result:
    chosen: dict[str, Any] = attrs.Factory(dict)
    runs: list[dict[str, float]] = attrs.Factory(list)
    error: str | None = None

    def median(self, figure: str) -> float:
        return statistics.median(run[figure] for run in self.runs)


@attrs.frozen
class Bench:
    folder: Path
    scale: float
    server: str | None
    slow_disk: dict[str, str]

    def measure(self, rows: Sequence[Row], runs: int) -> dict[Side, Result]:
        """Every side runs once in each round, so that a drift in the machine's speed touches all alike."""
        first_rows: dict[Side, Row] = {}  # a side's first row says which of its figures is to be best
        for row in rows:
            for side in row.sides:
                first_rows.setdefault(side, row)
        results = {side: Result() for side in first_rows}
        for _ in range(runs):
            for side, result in results.items():
                if result.error:
                    continue
                try:
                    if side.choices and not result.runs:
                        result.chosen = self._search(side, first_rows[side])
                    result.runs.append(self._run(side, result.chosen, self.scale))
                except TrialError as error:
                    result.error = str(error)
                    print(f"{side.trial} failed: {error}", file=sys.stderr)
        return results

    def _search(self, side: Side, row: Row) -> dict[str, Any]:
        best = max if row.more_is_better else min
        return best(
            side.choices, key=lambda each: self._run(side, each, self.scale * SEARCH_SCALE)[row.figure]
        )

    def _run(self, side: Side, choice: dict[str, Any], scale: float) -> dict[str, float]:
        settings = side.settings | choice
        settings |= {
            name: max(SIZES[name], round(settings[name] * scale)) for name in SIZES.keys() & settings
        }
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | (self.slow_disk if side.slow_disk else {})
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each trial would compile what it imports
        began = time.perf_counter()
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=self.folder))
            url = {"url": stack.enter_context(machine.database(self.server))} if side.postgres else {}
            command = [sys.executable, "-m", "benchmarks.trials", side.trial, json.dumps(settings | url)]
            figures = json.loads(_output(command, folder, environment))
        shown = " ".join(f"{name}={value:.5g}" for name, value in figures.items())
        disk = " on the slow disk" if side.slow_disk else ""
        print(
            f"{time.perf_counter() - began:5.1f} s  {side.trial} {settings}{disk}: {shown}", file=sys.stderr
        )
        return figures


def _output(command: list[str], folder: str, environment: dict[str, str]) -> bytes:
    # In a process group of its own, so that its workers can be ended with it.
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, process_group=0
    ) as child:
        try:
            output, _ = child.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            raise TrialError(f"it did not end within {TIMEOUT} s") from None
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode:
        raise TrialError(f"it ended with code {child.returncode}")
    return output
