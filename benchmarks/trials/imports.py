"""The time that an import takes in an interpreter that has loaded nothing else."""

import statistics
import subprocess
import sys

from benchmarks.trials.tools import Figures


def timed(statement: str, hide: str | None = None) -> Figures:
    """`hide` names a package that is to look as if it were not installed."""
    program = (
        "import sys, time\n"
        f"sys.modules.update({ {hide: None} if hide else {} })\n"
        "began = time.perf_counter()\n"
        f"{statement}\n"
        "print(time.perf_counter() - began)"
    )
    # -E, so that no setting keeps the first import from caching its bytecode.
    _first, *seconds = (float(subprocess.check_output([sys.executable, "-Ec", program])) for _ in range(4))
    return {"ms": statistics.median(seconds) * 1000}
