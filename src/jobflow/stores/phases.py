"""A record's phase: its state, with `waiting` split by whether it can be claimed.

The numbers are stored, and the partial indexes in the migrations depend on their order.
"""

from collections.abc import Collection

from jobflow.protocols.store import SUSPECT_CRASHES, Record

#: Only the schema's triggers make a record BEHIND.
BEHIND, READY, SUSPECT, DELAYED, RUNNING, HELD, FAILED, CANCELLED, DONE = range(-1, 8)

STATES = dict(enumerate(("waiting",) * 4 + ("running", "held", "failed", "cancelled", "done"), BEHIND))
_PHASES = {state: phase for phase, state in STATES.items()} | {"waiting": DELAYED}


def phase_of(record: Record, now: float) -> int:
    if record.state != "waiting" or record.due > now:
        return _PHASES[record.state]
    return SUSPECT if record.crashes >= SUSPECT_CRASHES else READY


def phases_of(states: Collection[str]) -> list[int]:
    return [phase for phase, state in STATES.items() if state in states]
