"""Taking back the items that were running on engines that have died."""

import logging
from collections import Counter
from collections.abc import Sequence

from jobflow.engine.shared.runtime import Runtime
from jobflow.model import rules
from jobflow.protocols.store import Record

logger = logging.getLogger("jobflow.engine")


async def rescue(runtime: Runtime, orphans: Sequence[Record]) -> bool:
    """Returns whether there was any to take back."""
    now, load = runtime.clock.time(), Counter(record.station for record in orphans)
    # An item of a job that this engine lacks is left to an engine that knows its rules.
    known = [record for record in orphans if record.job in runtime.jobs]
    updates = [
        rules.crashed(record, runtime.jobs[record.job], runtime.routes, now, alone=load[record.station] == 1)
        for record in known
    ]
    if updates:
        stale = await runtime.store.update(updates, now)
        for before, after in zip(known, updates, strict=True):
            if after.id not in stale:
                runtime.hooks.ended(before, after.as_updated())
        logger.warning(
            "Took back %d item(s) from the dead engine(s) %s", len(updates) - len(stale), list(load)
        )
    return bool(updates)
