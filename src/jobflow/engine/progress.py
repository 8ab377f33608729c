"""The progress bar of `drain(progress=True)`."""

from contextlib import suppress
from importlib.util import find_spec

import anyio

from jobflow.core.errors import StoreUnavailableError, missing_extra
from jobflow.engine.crew import Crew

_REFRESH, _RECOUNT = 0.1, 10


def require_tqdm() -> None:
    if find_spec("tqdm") is None:
        raise missing_extra("progress", "drain(progress=True)")


async def show_progress(crew: Crew) -> None:
    """Count the items that end here against those that are left, until cancelled."""
    from tqdm.auto import tqdm

    station = crew.station

    def ended() -> int:
        return sum(crew.ended[state] for state in ("done", "failed", "cancelled"))

    before, failed_before = ended(), crew.ended["failed"]
    with tqdm(total=0, unit="item", desc="drain") as bar:

        def draw(left: int | None = None) -> None:
            bar.update(ended() - before - bar.n)
            bar.total = max(bar.n, bar.total or 0) if left is None else bar.n + left
            bar.set_postfix({"failed": crew.ended["failed"] - failed_before})

        try:
            while True:
                with suppress(StoreUnavailableError):
                    tallies = [
                        t for t in await station.store.tally(station.clock.time()) if station.runs(t.job)
                    ]
                    draw(sum(t.total if t.state == "running" else t.due for t in tallies))
                for _ in range(_RECOUNT):
                    await anyio.sleep(_REFRESH)  # for people to watch, so in real time
                    draw()
        finally:
            draw(0)
