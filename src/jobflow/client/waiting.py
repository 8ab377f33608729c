"""Waiting for one item, from any process."""

from functools import partial

from jobflow.client.session import Session
from jobflow.model.item import Item
from jobflow.model.parts import is_open

#: The seconds between the first looks, and between later ones.
_FIRST, _LATER = 0.01, 0.25
#: The seconds for which an item that has ended is given to be filed.
_FILING = 2


async def wait(session: Session, item: str | Item, seconds: float) -> Item:
    clock, pause, has_ended = session.clock, _FIRST, False
    deadline = clock.monotonic() + seconds
    while True:
        record = await session.do(partial(session.record, item))
        if record.ended is not None and not has_ended:
            deadline, pause = min(deadline, clock.monotonic() + _FILING), _FIRST
        has_ended, left = record.ended is not None, deadline - clock.monotonic()
        if record.state == "held" or not is_open(record) or (has_ended and left <= 0):
            return (await session.do(partial(session.items, [record])))[0]
        if left <= 0:
            raise TimeoutError(f"Item {record.id} is still {record.state} in {record.job!r}.")
        await clock.wait(min(max(left, _FIRST), pause), pace="eager")
        pause = min(pause * 1.5, _LATER)
