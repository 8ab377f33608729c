"""The typed events of `Engine.events()` and `Engine.subscribe()`."""

from jobflow.model.events import (
    AttemptEnded,
    AttemptStarted,
    Event,
    EventsDropped,
    ItemCancelled,
    ItemDone,
    ItemEvent,
    ItemFailed,
    ItemHeld,
    ItemMoved,
    ItemRetrying,
    ItemReturned,
    ItemSplit,
    ProblemRaised,
    ProblemResolved,
)

__all__ = [
    "AttemptEnded",
    "AttemptStarted",
    "Event",
    "EventsDropped",
    "ItemCancelled",
    "ItemDone",
    "ItemEvent",
    "ItemFailed",
    "ItemHeld",
    "ItemMoved",
    "ItemRetrying",
    "ItemReturned",
    "ItemSplit",
    "ProblemRaised",
    "ProblemResolved",
]
