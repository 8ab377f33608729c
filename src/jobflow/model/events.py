"""What an engine tells its subscribers. An item's event follows the write that it tells of."""

from datetime import datetime

import attrs

from jobflow.model.item import Item


@attrs.frozen
class Event:
    at: datetime


@attrs.frozen
class ItemEvent(Event):
    item: Item


@attrs.frozen
class AttemptStarted(ItemEvent):
    pass


@attrs.frozen
class AttemptEnded(ItemEvent):
    """The base of the outcomes. `item` is as it was recorded, and may be in its next job by now."""

    job: str  # the job that made the attempt
    started_at: datetime


@attrs.frozen
class ItemDone(AttemptEnded):
    pass


@attrs.frozen
class ItemFailed(AttemptEnded):
    pass


@attrs.frozen
class ItemCancelled(AttemptEnded):
    pass


@attrs.frozen
class ItemHeld(AttemptEnded):
    pass


@attrs.frozen
class ItemMoved(AttemptEnded):
    """It went on to another job: its next step, or an `on_error` job."""


@attrs.frozen
class ItemRetrying(AttemptEnded):
    """The attempt failed or crashed, and another is due at `item.due_at`."""


@attrs.frozen
class ItemReturned(AttemptEnded):
    """It waits again at no cost: snoozed, not ready, or given back on leaving."""


@attrs.frozen
class ProblemRaised(Event):
    job: str | None
    message: str


@attrs.frozen
class ProblemResolved(Event):
    job: str | None
    message: str


@attrs.frozen
class EventsDropped(Event):
    """The subscriber fell behind, and missed this many events."""

    count: int
