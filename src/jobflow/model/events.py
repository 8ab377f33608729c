"""What an engine tells its subscribers. An item's event is sent after the change is stored."""

from datetime import datetime

import attrs

from jobflow.model.item import Item


@attrs.frozen
class Event:
    """The base of all events. `at` is the time by the engine's clock."""

    at: datetime


@attrs.frozen
class ItemEvent(Event):
    """The base of the events about one `item`."""

    item: Item


@attrs.frozen
class AttemptStarted(ItemEvent):
    """An attempt at the item has begun."""


@attrs.frozen
class AttemptEnded(ItemEvent):
    """The base of the outcomes. `item` is as it was recorded, and may be in its next job by now.

    `job` is the job that made the attempt, and `started_at` is when the attempt began.
    """

    job: str  # the job that made the attempt
    started_at: datetime


@attrs.frozen
class ItemDone(AttemptEnded):
    """The item has finished its last step."""


@attrs.frozen
class ItemFailed(AttemptEnded):
    """The item has ended as failed, and will not be retried."""


@attrs.frozen
class ItemCancelled(AttemptEnded):
    """The item was cancelled, because a newer version of its file replaced it."""


@attrs.frozen
class ItemHeld(AttemptEnded):
    """The item waits for a person: by `Hold`, in a manual step, or after a crash."""


@attrs.frozen
class ItemMoved(AttemptEnded):
    """It went on to another job: its next step, or an `on_error` job."""


@attrs.frozen
class ItemSplit(AttemptEnded):
    """Its step has made parts, and it waits for them."""


@attrs.frozen
class ItemRetrying(AttemptEnded):
    """The attempt failed or crashed, and another is due at `item.due_at`."""


@attrs.frozen
class ItemReturned(AttemptEnded):
    """The item waits again with no attempt spent: it snoozed, was not ready, or the engine stopped."""


@attrs.frozen
class OperatorActed(Event):
    """Someone has changed an item, from any process. Every engine says so.

    The `action` is "released", "retried", "moved", "cancelled", "erased", "claimed", "unclaimed" or
    "unlocked". `by` and `reason` are what the caller gave. `item_id` names the item, and `item` is that item
    as it is by now, or None if it is gone.
    """

    action: str
    item_id: str
    by: str | None
    reason: str | None
    item: Item | None  # as it is by now, if it is still there


@attrs.frozen
class ProblemRaised(Event):
    """This engine has a new problem, which `status()` shows too. `job` is None if it concerns no one job."""

    job: str | None
    message: str


@attrs.frozen
class ProblemResolved(Event):
    """A problem that this engine had reported has ended."""

    job: str | None
    message: str


@attrs.frozen
class AlertRaised(ProblemRaised):
    """An episode of this `kind` has begun: "overdue", "missing" or "breaker". Only one engine says so."""

    kind: str


@attrs.frozen
class AlertResolved(ProblemResolved):
    """That episode has ended."""

    kind: str


@attrs.frozen
class EventsDropped(Event):
    """The subscriber fell behind, and missed `count` events."""

    count: int
