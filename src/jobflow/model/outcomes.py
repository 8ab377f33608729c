"""What a handler may return or raise to steer its item."""

from datetime import timedelta
from typing import Any

import attrs

from jobflow.values.checks import Named, job_name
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


class Retry(Exception):
    """Raise this to fail the attempt with a `reason`, and be retried if the policy has retries left.

    `code` picks a delay from the retry policy's `delays`.
    """

    def __init__(self, reason: str = "", *, code: int | str | None = None) -> None:
        if not isinstance(code, int | str | None):
            raise ConfigError(f"code={code!r} is not allowed. Use an int or a str.")
        super().__init__(reason)
        self.code = code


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
