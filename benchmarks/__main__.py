"""Measure jobflow beside its peers. The table goes to standard output, and progress to standard error."""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import machine, report
from benchmarks.cases import CASES, OPTIONAL
from benchmarks.running import Bench

QUICK_SCALE = 0.02


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, help="how many runs the median is taken of (3, or 1 if quick)")
    parser.add_argument("--quick", action="store_true", help="a fiftieth of the work, with no verdicts")
    options = parser.parse_intermixed_args()
    if unknown := [case for case in options.cases if case not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}. Use any of: {', '.join(CASES)}")
    if options.runs is None:
        options.runs = 1 if options.quick else 3
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    options.cases = options.cases or [case for case in CASES if case not in OPTIONAL]
    return options


def main() -> int:
    options, began = read_options(), datetime.now(UTC)
    rows = [(case, row) for case in options.cases for row in CASES[case]]
    sides = [side for _, row in rows for side in row.sides]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jobflow-benchmarks-")))
        server = stack.enter_context(machine.postgres()) if any(side.postgres for side in sides) else None
        slow_disk = machine.slow_disk(folder) if any(side.slow_disk for side in sides) else {}
        facts = machine.describe(folder, server)
        bench = Bench(folder, QUICK_SCALE if options.quick else 1, server, slow_disk)
        results = bench.measure([row for _, row in rows], options.runs)

    size = "a fiftieth of the stated sizes" if options.quick else "full size"
    facts["Runs"] = f"the median of {options.runs} at {size}, on {began:%Y-%m-%d}"
    records = [report.record(case, row, results, judge=not options.quick) for case, row in rows]
    print(report.table(records), "", *(f"- {name}: {fact}" for name, fact in facts.items()), sep="\n")
    saved = Path(tempfile.gettempdir(), f"jobflow-benchmarks-{began:%Y%m%d-%H%M%S}.json")
    saved.write_text(json.dumps({**facts, "rows": records}, indent=2))
    print(f"Saved as {saved}, after {(datetime.now(UTC) - began).seconds} s.", file=sys.stderr)
    return any(each["verdict"] == "failed" for each in records)


sys.exit(main())
