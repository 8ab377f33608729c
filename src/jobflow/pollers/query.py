"""Rows, API pages or any other iterable as a source of work."""

import inspect
import operator
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack
from typing import Any

import anyio.from_thread
import anyio.lowlevel
import attrs

from jobflow.model.context import Context
from jobflow.model.found import Found
from jobflow.model.poller import Poller
from jobflow.values import checks
from jobflow.values.data import Tag, describe_error, encode_data, encode_key, encode_tags
from jobflow.values.errors import ConfigError
from jobflow.values.models import fields_of


@attrs.frozen(eq=False)
class Query(Poller):
    """Makes an item of each new task that a function gives, such as the rows of a database query.

        Job("book", book_invoice, poller=Query(new_invoices, key="id"), schedule=Every("5m"))

    Settings:
        function: A plain or async function without arguments that returns or yields tasks. A task is a JSON
            value, which becomes `item.data`, or a `Found`.
        key: What identifies a task: the name of one of its fields, or a function of it. Required.
        max_per_poll: The most new tasks from one call. The job's setting overrides it. Default: the engine's.
        tags: The tags of each item, or a function of the task that gives them. Default: none.

    A task is passed over while an item with its key is unfinished or failed. Under a schedule, one that
    is done runs again at each slot that lists it. With no schedule it runs again only if its data changes, or
    after a poll that did not list it.
    """

    function: Callable[[], Any]
    key: Callable[[Any], object] | str = attrs.field(kw_only=True)
    max_per_poll: int | None = attrs.field(default=None, kw_only=True)
    tags: Callable[[Any], Mapping[str, Tag]] | Mapping[str, Tag] | None = attrs.field(
        default=None, kw_only=True
    )

    def __attrs_post_init__(self) -> None:
        checks.function(self.function, "function")
        checks.optional_count(self.max_per_poll, "max_per_poll")
        if not isinstance(self.key, str):
            checks.function(self.key, "key")
        if not callable(self.tags):
            encode_tags(self.tags)

    async def poll(self, context: Context) -> Iterable[Found]:
        limit = context.job.max_per_poll or self.max_per_poll or context.max_per_poll
        harvest = _Harvest(self, context, limit)
        try:
            if checks.is_async(self.function) or inspect.isasyncgenfunction(self.function):
                source = self.function()
            else:
                source = await context.run_sync(harvest.call_and_read)
            if inspect.isawaitable(source):
                source = await source
            if isinstance(source, AsyncIterable):
                await harvest.read_async(source)
            elif source is not _READ:
                await context.run_sync(harvest.read, source)
        except Exception:
            await harvest.keep()  # a page that fails does not take the earlier ones with it
            raise
        await harvest.keep()
        if harvest.refusal:
            context.warn(harvest.refusal)
        # Poll again in this slot while there may be more. A job without a schedule need not, unless it
        # hit the limit: its next slot comes just as soon.
        if len(harvest.new) >= limit or (harvest.new and not context.slot.continuous):
            context.look_again()
        return ()

    def found(self, task: Any) -> Found:
        given = task if isinstance(task, Found) else Found(task)
        key = given.key
        if key is None:
            field = getattr if fields_of(type(given.data)) else operator.getitem
            key = field(given.data, self.key) if isinstance(self.key, str) else self.key(given.data)
        tags = self.tags(given.data) if callable(self.tags) else self.tags
        data = given.data
        if not isinstance(data, dict) and hasattr(data, "keys"):  # a database driver's row
            data = dict(data)
        return attrs.evolve(given, data=data, key=encode_key(key), tags=given.tags or tags)

    def __str__(self) -> str:
        return f"tasks from {checks.function_name(self.function)}"


_READ = object()


class _Harvest:
    """One poll of a query: reads tasks until it has `limit` new ones, and stores them as items."""

    def __init__(self, query: Query, context: Context, limit: int) -> None:
        self._query = query
        self._context = context
        self._limit = limit
        self._unchecked: dict[str, Found] = {}
        # A duplicate stays one for the rest of the slot, so the store is asked about each key once.
        self._earlier: set[str] = context.slot.memory.get("keys", set())
        self._known: set[str] = set()  # the duplicates that this poll saw, to remember for the next
        self._loop = anyio.lowlevel.current_token()
        self.new: dict[str, Found] = {}
        self.refusal: str | None = None

    def call_and_read(self) -> Any:
        # In one thread, since a database cursor may belong to the thread that made it.
        source = self._query.function()
        return (
            source if inspect.isawaitable(source) or isinstance(source, AsyncIterable) else self.read(source)
        )

    def read(self, source: object) -> object:
        if not isinstance(source, Iterable) or isinstance(source, str | bytes | Mapping):
            name = checks.function_name(self._query.function)
            raise ConfigError(
                f"{name} gave a {type(source).__name__}. Return or yield the tasks, as a list does."
            )
        with ExitStack() as stack:
            if inspect.isgenerator(source):
                stack.callback(source.close)
            for task in source:
                if self._add(task) and anyio.from_thread.run(self._check, token=self._loop):
                    break
        return _READ

    async def read_async(self, source: AsyncIterable[Any]) -> None:
        async with AsyncExitStack() as stack:
            if inspect.isasyncgen(source):
                stack.push_async_callback(source.aclose)
            async for task in source:
                if self._add(task) and await self._check():
                    break

    def _add(self, task: object) -> bool:
        """Note a task, and say whether the limit may be reached. A bad task is reported and skipped."""
        try:
            found = self._query.found(task)
            key = str(found.key)
            if key in self._earlier:
                self._known.add(key)
            elif key not in self._known and key not in self.new:
                encode_data(found.data)
                encode_tags(found.tags)
                self._unchecked.setdefault(key, found)
        except Exception as error:
            self.refusal = f"one of the {self._query} cannot be an item: {describe_error(error)}"
        return len(self.new) + len(self._unchecked) >= self._limit

    async def _check(self) -> bool:
        tasks = {key: found.data for key, found in self._unchecked.items()}
        unseen = await self._context.unseen(tasks) if tasks else set()
        self.new |= {key: found for key, found in self._unchecked.items() if key in unseen}
        self._known |= self._unchecked.keys() - unseen
        self._unchecked = {}
        return len(self.new) >= self._limit

    async def keep(self) -> None:
        await self._check()
        await self._context.record(self.new.values())
        self._context.slot.memory["keys"] = self._known | self.new.keys()
