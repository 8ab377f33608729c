"""A job: what to do, where and when to look, whether to work now, and what to do on failure."""

import operator
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import timedelta
from functools import reduce
from typing import Any, Literal, TypeAlias

import attrs

from jobflow.model.condition import AllOf, AnyOf, Condition, check_condition
from jobflow.model.notes import SYSTEM_PREFIX
from jobflow.model.poller import Poller
from jobflow.model.retry import RetryPolicy
from jobflow.model.schedule import Schedule
from jobflow.values import checks
from jobflow.values.checks import Named, job_name
from jobflow.values.errors import ConfigError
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


def _schedule(value: Schedule | Iterable[Schedule] | None) -> Schedule | None:
    if value is None or isinstance(value, Schedule):
        return value
    example = "Every('5m') or Cron('30 2 * * *', tz=...)"
    entries = [checks.instance(entry, "schedule", Schedule, example) for entry in _listed(value)]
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


def _then(value: str | Named | None) -> str | None:
    return None if value is None else job_name(value, "then")


def _on_error(value: str | Named | None) -> str | None:
    return None if value is None else job_name(value, "on_error")


def _keep_failed(value: Duration) -> timedelta | Forever:
    return retention(value, "keep_failed")


def _by_people() -> None:
    """Stands for the handler of a manual step. Its items are held, so it is never called."""


@attrs.frozen(eq=False, repr=False)
class Job:
    """One step of work. The reference in the docs describes each setting."""

    name: str = attrs.field(converter=_name)
    handler: Handler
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
        if self.on_error == self.name:
            raise ConfigError(f"on_error={self.name!r} is the job itself. To run it again, use retry=.")

    @classmethod
    def manual(cls, name: str, *, then: str | Named | None = None) -> "Job":
        """A step that people do. Its items arrive held, and `release` sends them on."""
        return cls(name, _by_people, then=then)

    @property
    def is_manual(self) -> bool:
        return self.handler is _by_people

    @property
    def slots_only(self) -> bool:
        """Whether its only items are those that its schedule makes."""
        return self.schedule is not None and self.poller is None

    def __repr__(self) -> str:
        return f"<Job {self.name!r}>"


def refusal_of_items(name: str) -> str:
    return (
        f"{name!r} has a schedule and no poller, so it runs once for each slot and takes no other items. "
        "To work on items only at certain hours, drop the schedule and use stop=~During(...)."
    )
