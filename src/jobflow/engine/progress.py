"""The progress bar of `drain(progress=True)`."""

import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import TextIO

import anyio

from jobflow.engine.shared.runtime import Runtime
from jobflow.values.errors import StoreUnavailableError, missing_extra

#: Real seconds, since the bar is for people to watch: between drawings, and between counts of what is left.
_REFRESH, _RECOUNT = 0.1, 1


def require_tqdm() -> None:
    if find_spec("tqdm") is None:
        raise missing_extra("progress", "drain(progress=True)")


def _stream() -> TextIO:
    # A notebook shows stderr in the colours of an error.
    return sys.stdout if type(sys.stdout).__module__.startswith("ipykernel") else sys.stderr


async def show_progress(runtime: Runtime) -> None:
    """Count the items that end or are held here against those that are left, until cancelled."""
    # The text bar, in notebooks too. The widget needs ipywidgets, and cannot follow a total that changes.
    from tqdm import tqdm

    ended, before = runtime.activity.ended, runtime.activity.ended.copy()
    total = delayed = 0

    def dealt_with() -> int:
        return sum(ended[state] - before[state] for state in ("done", "failed", "cancelled", "held"))

    async def recount() -> None:
        nonlocal total, delayed
        with suppress(StoreUnavailableError):
            tallies = [t for t in await runtime.store.tally(runtime.clock.time()) if runtime.jobs.runs(t.job)]
            total = dealt_with() + sum(t.total if t.state == "running" else t.due for t in tallies)
            delayed = sum(t.total - t.due for t in tallies if t.state == "waiting")

    with tqdm(total=0, unit="item", desc="drain", file=_stream(), dynamic_ncols=True) as bar:

        def draw() -> None:
            counts = {state: ended[state] - before[state] for state in ("failed", "held")}
            counts["delayed"] = delayed
            bar.n = dealt_with()
            bar.total = max(bar.n, total)
            bar.set_postfix_str(", ".join(f"{count} {name}" for name, count in counts.items() if count))

        try:
            while True:
                await recount()
                draw()
                for _ in range(round(_RECOUNT / _REFRESH)):
                    await anyio.sleep(_REFRESH)
                    if dealt_with() >= total and not delayed:
                        break  # a poller may have found more
                    draw()
        finally:
            # After a timeout, or with work that a condition keeps back, the bar must not end full.
            with anyio.move_on_after(_RECOUNT, shield=True):
                await recount()
            draw()
