"""The news that an engine's services tell each other, so that none needs to know who listens."""

from collections.abc import Callable, Collection, Sequence
from typing import Generic, TypeVarTuple

from jobflow.engine.shared.hooks import Subscriber
from jobflow.protocols.store import Record

Args = TypeVarTuple("Args")


class Topic(Generic[*Args]):
    """Calls its subscribers at once, on the event loop. They must be quick, and mostly just ring a bell."""

    def __init__(self) -> None:
        self._subscribers: list[Callable[[*Args], object]] = []

    def subscribe(self, subscriber: Callable[[*Args], object]) -> None:
        self._subscribers.append(subscriber)

    def publish(self, *args: *Args) -> None:
        for subscriber in self._subscribers:
            subscriber(*args)


class Topics:
    """All the topics of one engine."""

    def __init__(self) -> None:
        #: Every `sync_interval`. It is the polling behind every notification.
        self.tick: Topic[()] = Topic()
        #: The jobs whose entry changed in the store, and those of them that were defined anew or removed.
        self.jobs_changed: Topic[Collection[str], Collection[str]] = Topic()
        #: The name of a scope that has new notes.
        self.notes_changed: Topic[str] = Topic()
        #: An engine joined or died, or this one's lease or seat changed.
        self.stations_changed: Topic[()] = Topic()
        #: This engine may have been silent past its lease, and the others may have forgotten it.
        self.lease_lapsed: Topic[()] = Topic()
        #: A folder that was out of reach is back.
        self.folder_returned: Topic[()] = Topic()
        #: The job whose breaker has opened or closed.
        self.breaker_changed: Topic[str] = Topic()
        self.items_claimed: Topic[Sequence[Record]] = Topic()
        self.attempt_ended: Topic[()] = Topic()
        #: A lane has news, and must decide again.
        self.lane_changed: Topic[()] = Topic()
        #: The records that this engine's attempts left, as they were sent to the store.
        self.outcomes_recorded: Topic[Sequence[Record]] = Topic()
        #: An operator changed an item through this engine.
        self.item_changed: Topic[()] = Topic()
        self.subscriber_added: Topic[Subscriber] = Topic()
        self.drain_began: Topic[()] = Topic()
        #: A drain has run out of work, and wants to know whether more has arrived meanwhile.
        self.drain_ran_out: Topic[()] = Topic()
