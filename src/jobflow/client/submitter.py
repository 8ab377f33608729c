"""The steps of a submit: making the records, and storing them.

They are separate so that `jobflow.blocking` can choose a thread for each.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from jobflow.client.homes import Received
from jobflow.client.session import Session
from jobflow.model import rules
from jobflow.model.job import Job
from jobflow.model.sources import Source
from jobflow.protocols.store import Record
from jobflow.runtime.ids import new_ids
from jobflow.values import checks
from jobflow.values.checks import job_name
from jobflow.values.errors import ConfigError
from jobflow.values.times import Duration, duration
from jobflow.values.typed import read_data

#: The most items in one `submit_many`, which is one transaction.
MAX_SUBMITTED = 10_000_000


class Submitter:
    """Turns submitted values into records, on any thread, and adds them to the store."""

    def __init__(self, session: Session, admit: Callable[[str, Sequence[Record]], Sequence[Record]]) -> None:
        self._session = session
        self._admit = admit  # gives the records as a job accepts them, or raises
        self.trace: Callable[[], str | None] = lambda: None  # gives the caller's tracing context

    def record(self, job: Job | str, data: Any, **options: Any) -> Record:
        """The record of one new item. `options` are those of `Client.submit`."""
        return _fitting(self._created(new_ids()(), job, data, **options), self._model(job))

    def _created(
        self, item_id: str, job: Job | str, data: Any, *, delay: Duration | None = None, **options: Any
    ) -> Record:
        now = self._session.clock.time()
        record = rules.created(item_id, job_name(job), now, data, trace=self.trace(), **options)
        if delay is None:
            return record
        if options.get("at") is not None:
            raise ConfigError("at= and delay= both say when the item is due. Give one of them.")
        return record._replace(due=now + duration(delay, "delay").total_seconds())

    def _model(self, job: Job | str) -> type | None:
        known = job if isinstance(job, Job) else self._session.job(job_name(job))
        return known.data if known else None

    def records(
        self,
        job: Job | str,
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
        next_id, template, model = new_ids(), self._created("", job, None, **options), self._model(job)
        for index, data in enumerate(many_data):
            if index == MAX_SUBMITTED:
                raise ConfigError(f"many_data has over {MAX_SUBMITTED:,} values. Submit them in parts.")
            try:
                yield _fitting(
                    rules.like(template, next_id(), data, None if key is None else key(data)), model
                )
            except ConfigError as error:
                raise ConfigError(f"many_data[{index}]: {error} Nothing was submitted.") from None

    async def receive(self, record: Record, files: Mapping[str, Source], connection: object) -> Received:
        """Copy a new record's files, if its job takes items."""
        await self.prepare(record.job, [record])
        receive = partial(self._session.homes.receive, [(record, files)], host_commits=connection is not None)
        return await self._session.do(receive)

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
        store = (
            self._session.monitor.unwatched
        )  # its errors are the host's, and there may be no event loop here
        return await store.add(prepared, self._session.clock.time(), connection=connection)


def _fitting(record: Record, model: type | None) -> Record:
    if model is not None:
        read_data(record.data, model)
    return record
