"""The steps of a submit: making the records, and storing them.

They are separate so that `jobflow.blocking` can choose a thread for each.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from jobflow.client.homes import Received
from jobflow.client.session import Session
from jobflow.model import rules
from jobflow.model.sources import Source
from jobflow.protocols.store import Record
from jobflow.runtime.ids import new_ids
from jobflow.values import checks
from jobflow.values.errors import ConfigError

#: The most items in one `submit_many`, which is one transaction.
MAX_SUBMITTED = 10_000_000


class Submitter:
    """Turns submitted values into records, on any thread, and adds them to the store."""

    def __init__(self, session: Session, admit: Callable[[str, Sequence[Record]], Sequence[Record]]) -> None:
        self._session = session
        self._admit = admit  # gives the records as a job accepts them, or raises
        self.trace: Callable[[], str | None] = lambda: None  # gives the caller's tracing context

    def record(self, job: str, data: Any, **options: Any) -> Record:
        """The record of one new item. `options` are those of `Client.submit`."""
        return rules.created(
            new_ids()(), job, self._session.clock.time(), data, trace=self.trace(), **options
        )

    def records(
        self,
        job: str,
        many_data: Iterable[Any],
        *,
        key: Callable[[Any], object] | None = None,
        **options: Any,
    ) -> Iterator[Record]:
        """The record of a new item for each value. `options` are those of `Client.submit_many`."""
        if not isinstance(many_data, Iterable) or isinstance(many_data, str | bytes | Mapping):
            raise ConfigError(
                f"many_data is a {type(many_data).__name__}. Use a list, or submit for one item."
            )
        if key is not None:
            checks.function(key, "key")
        next_id, now = new_ids(), self._session.clock.time()
        template = rules.created("", job, now, trace=self.trace(), **options)
        for index, data in enumerate(many_data):
            if index == MAX_SUBMITTED:
                raise ConfigError(f"many_data has over {MAX_SUBMITTED:,} values. Submit them in parts.")
            try:
                yield rules.like(template, next_id(), data, None if key is None else key(data))
            except ConfigError as error:
                raise ConfigError(f"many_data[{index}]: {error} Nothing was submitted.") from None

    async def receive(self, record: Record, files: Mapping[str, Source]) -> Received:
        """Copy a new record's files, if its job takes items."""
        await self.prepare(record.job, [record])
        return await self._session.do(partial(self._session.homes.receive, [(record, files)]))

    async def add(self, job: str, records: Sequence[Record], connection: object = None) -> Sequence[Record]:
        """Store the records, in the transaction of the host's `connection` if there is one."""
        if connection is None:
            return await self._session.add(job, partial(self._admit, job, records))
        return await self.write(await self.prepare(job, records), connection)

    async def prepare(self, job: str, records: Sequence[Record]) -> Sequence[Record]:
        """Open the store, and give the records as the job accepts them. It needs the event loop."""
        await self._session.do(self._session.store.open, job)
        return self._admit(job, records)

    async def write(self, prepared: Sequence[Record], connection: object) -> Sequence[Record]:
        """Write on the host's connection. It is not retried: only the host can repeat its transaction."""
        return await self._session.store.add(prepared, self._session.clock.time(), connection=connection)
