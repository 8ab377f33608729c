"""A job: what to do, where and when to poll, whether to work now, and what to do on failure."""

import operator
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import timedelta
from functools import reduce
from typing import Any, Generic, Literal, TypeAlias

import attrs

from jobflow.model.condition import AllOf, AnyOf, Condition, check_condition
from jobflow.model.item import Data_co, Item
from jobflow.model.notes import SYSTEM_PREFIX
from jobflow.model.poller import Poller
from jobflow.model.retry import Breaker, RetryPolicy
from jobflow.model.schedule import Schedule
from jobflow.values import checks
from jobflow.values.checks import Named, job_name
from jobflow.values.errors import ConfigError
from jobflow.values.models import check_model
from jobflow.values.rates import rate_of
from jobflow.values.times import Duration, Forever, duration, retention

Handler: TypeAlias = Callable[..., Any]
ContextFactory: TypeAlias = Callable[[], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]

MAX_CATCH_UP = 1000


def _name(value: str) -> str:
    if checks.label(value, "name").startswith(SYSTEM_PREFIX):
        raise ConfigError(f"name={value!r}: names that start with {SYSTEM_PREFIX!r} are system jobs.")
    return value


def _listed(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else (value,)


def _schedule(value: Schedule | Iterable[Schedule] | None, name: str = "schedule") -> Schedule | None:
    if value is None or isinstance(value, Schedule):
        return value
    example = "Every('5m') or Cron('30 2 * * *', tz=...)"
    entries = [checks.instance(entry, name, Schedule, example) for entry in _listed(value)]
    return reduce(operator.or_, entries) if entries else None


def _gathered(value: object, name: str, kind: type[AllOf | AnyOf]) -> Condition | None:
    parts = [check_condition(part, name) for part in _listed(value)]
    return None if not parts else parts[0] if len(parts) == 1 else kind(parts)


def _start(value: Condition | Iterable[Condition] | None) -> Condition | None:
    return None if value is None else _gathered(value, "start", AllOf)


def _stop(value: Condition | Iterable[Condition] | None) -> Condition | None:
    return None if value is None else _gathered(value, "stop", AnyOf)


def _timeout(value: Duration | None) -> timedelta | None:
    return None if value is None else duration(value, "timeout", positive=True)


def _poll_interval(value: Duration | None) -> timedelta | None:
    return None if value is None else duration(value, "poll_interval", positive=True)


def _overdue(value: Duration | None) -> timedelta | None:
    return None if value is None else duration(value, "overdue", positive=True)


def _expect(value: Schedule | Iterable[Schedule] | None) -> Schedule | None:
    schedule = _schedule(value, "expect")
    if schedule is not None and (schedule.events or schedule.needs_poller):
        message = f"expect='{schedule}' has no fixed times. Use a schedule such as Daily('09:00', tz=...)."
        raise ConfigError(message, setting="expect")
    return schedule


def _formerly(value: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(checks.label(name, "formerly") for name in _listed(value))


def _then(value: str | Named | None) -> str | None:
    return None if value is None else job_name(value, "then")


def _on_error(value: str | Named | None) -> str | None:
    return None if value is None else job_name(value, "on_error")


def _keep_failed(value: Duration) -> timedelta | Forever:
    return retention(value, "keep_failed")


def _by_people() -> None:
    """Stands for the handler of a manual step. Its items are held, so it is never called."""


@attrs.frozen(eq=False, repr=False)
class Job(Generic[Data_co]):
    """One step of work: a handler, where its items come from, and what follows success or failure.

        Job("invoices", read_invoice, poller=Folder("inbox", "*.pdf"), then="archive")

    A job is only a description. Give it to an `Engine` to run it. A duration is a `timedelta`, a number of
    seconds, or text such as "90s", "1h30m" or "7d".

    What it does:
        name: Identifies the job in the store, in up to 200 printable characters.
        formerly: The names that it had before. It takes over their items, files, state, keys and place in the
            schedule. Default: none.
        handler: A plain or async function that takes the `Item`, or nothing. It may return new data for the
            item, `Hold`, `Goto` or `Split`, and may raise `Retry`, `Fail`, `Snooze` or `Pause`.
        data: The class of `item.data`: an attrs class, a dataclass, a `TypedDict` or a pydantic model. Data
            that does not fit is refused, or fails its item. Default: none, so it is any JSON value.
        run_in: "process" or an `Executor`, to run the handler there. Default: "thread", where a plain handler
            runs in a thread and an async one on the event loop.
        config: Any value, which the handler reads as `item.config`. Default: None.
        role: The name of one of the engine's `roles`. Each attempt runs inside that context manager. Default:
            none.

    Where its items come from, besides `submit` and other jobs:
        poller: A source of work, such as a `Folder`, `Mailbox` or `Query`. Default: none.
        schedule: When the poller polls. With no poller, each scheduled time (a "slot") makes one item, and
            the job accepts no others. A list means any of them. Default: none, so a poller polls all the
            time.
        catch_up: How many of the latest missed slots are run, up to 1,000. With 0, slots from before the
            engine started are skipped. Default: 1.
        poll_interval: The duration between polls. Default: the poller's, or else the engine's.
        max_per_poll: The most new items from one poll. Default: the poller's, or else the engine's.

    When it works (a "turn" is an unbroken stretch in which the job starts items):
        concurrency: The most items that run at once, over all engines. None is no limit. Default: 1.
        start: A condition that must hold for a turn to begin. Of a list, all must hold. Default: none.
        stop: A condition that ends a turn, and keeps one from beginning. Running items finish. Of a list, any
            one will do. Default: none.
        max_per_turn: A turn ends once this many attempts have started. Default: no limit.
        turn: A function that gives a plain or async context manager, which stays open for each turn. The
            handler reads its value as `item.resource`. Default: none.

    How it spares the system that it calls, over all engines:
        rate: The most attempts that start in any such span, as in "10/s", "600/h" or "5/30s". Default: no
            limit.
        ordered_by: The name of a tag. Items with one value of it run one at a time, in the order in which
            they reached this job. Default: none.
        breaker: A `Breaker`, which pauses the job during an outage. Default: none.

    When it raises an alert:
        overdue: When an unfinished item has been in this job for longer than this duration. Default: never.
        expect: When no item has arrived between two slots of this schedule. Default: never.

    What follows an attempt:
        then: The job, or its name, that an item goes to after success. Default: none, so the item is done.
        timeout: The longest duration of one attempt. Default: no limit.
        retry: The `RetryPolicy` for errors. Default: five retries, with delays that double from one second.
        on_error: The job that an item goes to when its last attempt has failed. Default: the engine's
            `on_error`, or else the item ends as failed.
        on_crash: What becomes of an item whose attempt was cut off, as by a crash: "retry" (the default) runs
            it again, and "hold" leaves it to a person.
        keep_failed: The duration after which failed items and their files are deleted. Default: "forever".
    """

    name: str = attrs.field(converter=_name)
    handler: Callable[[Item[Data_co]], object] | Callable[[], object]
    data: type[Data_co] | None = attrs.field(default=None, kw_only=True)
    poller: Poller | None = attrs.field(default=None, kw_only=True)
    schedule: Schedule | None = attrs.field(default=None, kw_only=True, converter=_schedule)
    start: Condition | None = attrs.field(default=None, kw_only=True, converter=_start)
    stop: Condition | None = attrs.field(default=None, kw_only=True, converter=_stop)
    retry: RetryPolicy = attrs.field(default=RetryPolicy(), kw_only=True)
    concurrency: int | None = attrs.field(default=1, kw_only=True)
    max_per_turn: int | None = attrs.field(default=None, kw_only=True)
    timeout: timedelta | None = attrs.field(default=None, kw_only=True, converter=_timeout)
    then: str | None = attrs.field(default=None, kw_only=True, converter=_then)
    on_error: str | None = attrs.field(default=None, kw_only=True, converter=_on_error)
    on_crash: Literal["retry", "hold"] = attrs.field(default="retry", kw_only=True)
    keep_failed: timedelta | Forever = attrs.field(default="forever", kw_only=True, converter=_keep_failed)
    catch_up: int = attrs.field(default=1, kw_only=True)
    max_per_poll: int | None = attrs.field(default=None, kw_only=True)
    poll_interval: timedelta | None = attrs.field(default=None, kw_only=True, converter=_poll_interval)
    turn: ContextFactory | None = attrs.field(default=None, kw_only=True)
    role: str | None = attrs.field(default=None, kw_only=True)
    run_in: Literal["thread", "process"] | Executor = attrs.field(default="thread", kw_only=True)
    config: Any = attrs.field(default=None, kw_only=True)
    formerly: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_formerly)
    rate: str | None = attrs.field(default=None, kw_only=True)
    ordered_by: str | None = attrs.field(default=None, kw_only=True)
    breaker: Breaker | None = attrs.field(default=None, kw_only=True)
    overdue: timedelta | None = attrs.field(default=None, kw_only=True, converter=_overdue)
    expect: Schedule | None = attrs.field(default=None, kw_only=True, converter=_expect)

    takes_item: bool = attrs.field(init=False)
    is_async: bool = attrs.field(init=False)

    @takes_item.default
    def _takes_item(self) -> bool:
        checks.function(self.handler, "handler")
        if checks.is_generator(self.handler):
            raise ConfigError(
                f"handler={checks.function_name(self.handler)} is a generator, so its body would never run. "
                "To make an item of each value that it yields, use poller=Query(...)."
            )
        return checks.takes_argument(self.handler, "handler", "the item")

    @is_async.default
    def _is_async(self) -> bool:
        return checks.is_async(self.handler)

    def __attrs_post_init__(self) -> None:
        check_model(self.data, "data")
        checks.instance(self.retry, "retry", RetryPolicy, "RetryPolicy(retries=3)")
        checks.choice(self.on_crash, "on_crash", ("retry", "hold"))
        checks.optional_count(self.concurrency, "concurrency")
        checks.optional_count(self.max_per_turn, "max_per_turn")
        checks.optional_count(self.max_per_poll, "max_per_poll")
        if checks.count(self.catch_up, "catch_up", least=0) > MAX_CATCH_UP:
            raise ConfigError(
                f"catch_up={self.catch_up} is too many runs. Use at most {MAX_CATCH_UP}.", setting="catch_up"
            )
        if self.poller is not None:
            checks.instance(self.poller, "poller", Poller, "Folder('inbox') or Query(rows, key=...)")
        elif self.schedule is not None and self.schedule.needs_poller:
            raise ConfigError(
                f"schedule='{self.schedule}' needs a poller, and {self.name!r} has none. "
                "To run a handler at an interval, use Every('5s')."
            )
        if self.turn is not None:
            checks.function(self.turn, "turn")
        if self.role is not None:
            checks.label(self.role, "role")
        if self.run_in != "thread" and not isinstance(self.run_in, Executor):
            checks.choice(self.run_in, "run_in", ("thread", "process"))
        if self.rate is not None and not ((number := rate_of(self.rate).number) and number.is_integer()):
            message = f"rate={self.rate!r} is not allowed. Use a whole number of 1 or more, as in '1/2s'."
            raise ConfigError(message, setting="rate")
        if self.ordered_by is not None:
            checks.label(self.ordered_by, "ordered_by")
        if self.breaker is not None:
            checks.instance(self.breaker, "breaker", Breaker, "Breaker(failures=5, pause='1m')")
        if self.on_error == self.name:
            raise ConfigError(f"on_error={self.name!r} is the job itself. To run it again, use retry=.")

    @classmethod
    def manual(
        cls,
        name: str,
        *,
        then: str | Named | None = None,
        overdue: Duration | None = None,
        formerly: str | Sequence[str] = (),
    ) -> "Job":
        """A step that people do. Its items arrive held, and `release` sends them to `then`, or ends them."""
        return cls(name, _by_people, then=then, overdue=overdue, formerly=formerly)

    @property
    def is_manual(self) -> bool:
        """Whether it was made by `Job.manual`."""
        return self.handler is _by_people

    @property
    def slots_only(self) -> bool:
        """Whether its only items are those that its schedule makes."""
        return self.schedule is not None and self.poller is None

    def __repr__(self) -> str:
        return f"<Job {self.name!r}>"


def refusal_of_items(name: str) -> str:
    """The error message for an item that is sent to a job which runs only on its schedule."""
    return (
        f"{name!r} has a schedule and no poller, so it runs once for each slot and takes no other items. "
        "To work on items only at certain hours, drop the schedule and use stop=~During(...)."
    )
