"""What a handler may return or raise to steer its item."""

from collections.abc import AsyncIterable, Iterable, Mapping
from datetime import timedelta
from typing import Any

import attrs

from jobflow.model.sources import Source, named_sources
from jobflow.values.checks import Named, job_name
from jobflow.values.data import Tag, encode_tags
from jobflow.values.errors import ConfigError
from jobflow.values.times import Duration, duration


@attrs.frozen
class Hold:
    """Return this to end the step and keep the item for a person, until `release` sends it on.

    `reason` shows as `item.reason`. `data`, unless it is None, replaces the item's data.
    """

    reason: str = attrs.field(converter=str)
    data: Any = None


@attrs.frozen
class Goto:
    """Return this to send the item to `job`, instead of the one named by `then`.

    `data`, unless it is None, replaces the item's data.
    """

    job: str = attrs.field(converter=job_name)
    data: Any = None


@attrs.frozen
class Part:
    """One part of a `Split`, which becomes an item of its own.

    Settings:
        data: Any JSON value, which its handler reads as `item.data`. Default: None.
        files: Its files, as for `submit`. Default: none.
        tags: Tags to add to those of its parent. Default: none.
    """

    data: Any = None
    files: Mapping[str, Source] = attrs.field(default=None, kw_only=True, converter=named_sources)
    tags: Mapping[str, Tag] | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        encode_tags(self.tags)


def _job_for_parts(to: str | Named) -> str:
    return job_name(to, "to")


@attrs.frozen
class Split:
    """Return this to make an item of each of the `parts`, in the job `to`.

    `parts` may be a plain or async generator, and each part's files are copied before the next is asked for.
    The item waits until all of them have ended. It then goes to its job's `then`, whose handler reads
    `item.parts`. With no `then` it is done if they all are, and otherwise failed.
    """

    parts: Iterable[Part] | AsyncIterable[Part]
    to: str = attrs.field(converter=_job_for_parts)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.parts, Iterable | AsyncIterable):
            raise ConfigError(f"parts is a {type(self.parts).__name__}. Use a list or a generator of Part.")


class Retry(Exception):
    """Raise this to fail the attempt with a `reason`, and be retried if the policy has retries left.

    `code` picks a delay from the retry policy's `delays`. `after`, a duration, is the delay itself.
    """

    def __init__(
        self, reason: str = "", code: int | str | None = None, after: Duration | None = None
    ) -> None:
        if not isinstance(code, int | str | None):
            raise ConfigError(f"code={code!r} is not allowed. Use an int or a str.")
        super().__init__(reason)
        self.code = code
        self.after = None if after is None else duration(after, "after")


class Fail(Exception):
    """Raise this to fail the item with a `reason` and no retry.

    `to` names the job that gets the failed item, in place of `on_error`.
    """

    def __init__(self, reason: str = "", *, to: str | Named | None = None) -> None:
        super().__init__(reason)
        self.to = None if to is None else job_name(to, "to")


class Snooze(Exception):
    """Raise this to run the item again after `delay`, a duration. It costs no attempt."""

    def __init__(self, delay: Duration) -> None:
        self.delay: timedelta = duration(delay, "delay")
        super().__init__(self.delay)


class Pause(Exception):
    """Raise this to stop the whole job, on all engines, for `delay`, a duration.

    The item keeps its place, and spends no attempt. `explain` shows the `reason`.
    """

    def __init__(self, delay: Duration, reason: str = "") -> None:
        self.delay: timedelta = duration(delay, "delay") or timedelta(seconds=1)  # or the job would spin
        self.reason = str(reason)
        super().__init__(self.delay, self.reason)
