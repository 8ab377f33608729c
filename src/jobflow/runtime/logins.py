"""Waiting after a refused login. Servers lock an account after a few refusals in a short time."""

import time
from collections.abc import Callable

from jobflow.values.times import format_duration

FIRST_WAIT, LONGEST_WAIT = 300, 1800


class LoginBackoff:
    """Remembers a refusal, so that it can be given again without asking the server."""

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._monotonic = monotonic
        self._wait = self._until = 0.0
        self._refusal: str | None = None

    @property
    def refusal(self) -> str | None:
        """The last one, for as long as no login is to be tried."""
        return self._refusal if self._monotonic() < self._until else None

    def refused(self, cause: str) -> str:
        """Gives the message for it."""
        if self.refusal is None:  # logins that were tried together count as one
            self._wait = min(max(FIRST_WAIT, 2 * self._wait), LONGEST_WAIT)
        self._until = self._monotonic() + self._wait
        wait = format_duration(self._wait)
        self._refusal = f"{cause.rstrip('.')}. The next try is {wait} later, so that no account is locked."
        return self._refusal

    def accepted(self) -> None:
        self._wait = 0
