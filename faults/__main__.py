"""`python -m faults --help`"""

import argparse
import os
import secrets
import sys
import time
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial

from faults.breaches import BREACHES, aim_at
from faults.running import rare_branches, run_seeds
from faults.scenario import FAULTS


def main():
    parser = argparse.ArgumentParser(prog="python -m faults", description="Run the fault simulator.")
    parser.add_argument("--seed", type=int, help="replay this one seed, and print its trace")
    parser.add_argument("--first", type=int, default=secrets.randbelow(10**12), help="by default, a new one")
    parser.add_argument("--runs", type=int, default=10**7)
    parser.add_argument("--minutes", type=float, default=30, help="stop after this long")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--break", dest="rule", type=int, choices=BREACHES, help="break this rule on purpose")
    options = parser.parse_args()
    breach = options.rule and partial(aim_at, options.rule, broken=True)
    if options.seed is not None:
        [result] = run_seeds([options.seed], prepare=breach, verbose=True)
        print(result.report)
        sys.exit(result.kind is not None)

    began, runs, reached, broken = time.monotonic(), 0, Counter(), defaultdict(list)
    seeds = range(options.first, options.first + options.runs)
    with closing(run_seeds(seeds, workers=options.workers, prepare=breach)) as results:
        for result in results:
            runs += 1
            reached.update(result.reached.keys())
            if result.kind:
                broken[result.kind].append(result)
            if time.monotonic() - began > options.minutes * 60:
                break
    seconds = time.monotonic() - began

    if broken:
        print(min((result.report for results in broken.values() for result in results), key=len), end="\n\n")
    print("Runs that reached each fault and rare branch:")
    for branch in (*FAULTS, *rare_branches()):
        print(f"{reached[branch]:9,}  {branch}")
    rate = runs / seconds / options.workers
    print(f"{runs:,} runs from seed {options.first} in {seconds:.0f} s, {rate:.1f} a second for each worker")
    for kind, results in broken.items():
        shortest = [result.seed for result in sorted(results, key=lambda result: len(result.report))[:5]]
        print(f"{len(results):,} x {kind}. Replay with --seed: {shortest}")
    sys.exit(bool(broken))


main()
