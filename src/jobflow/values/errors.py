"""The errors that jobflow raises."""

from collections.abc import Iterable


class JobflowError(Exception):
    """The base of every error that jobflow raises."""


class ConfigError(JobflowError, ValueError):
    """A value is wrong. The message names it and says how to fix it.

    `setting` is the name of the argument, if its value is wrong whatever the other arguments are.
    """

    def __init__(self, *args: object, setting: str | None = None) -> None:
        super().__init__(*args)
        self.setting = setting


class NotFoundError(JobflowError, LookupError):
    """There is no such item or job."""


class StateError(JobflowError):
    """The item, job or engine is in a state that does not allow the request."""


class StoreUnavailableError(JobflowError):
    """The store is locked, full or out of reach. The same call may succeed later."""


class FolderUnavailableError(JobflowError, OSError):
    """A folder is missing, unmounted or out of reach. It is not known to be empty."""


def missing_extra(extra: str, feature: str) -> ConfigError:
    """The error for a feature whose optional dependency is not installed."""
    return ConfigError(f"{feature} needs the extra {extra!r}. Install jobflow-engine[{extra}].")


def closest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """The known name that a misspelt one most likely means, if any is close."""
    from difflib import get_close_matches

    return next(iter(get_close_matches(name, list(known), n=1, cutoff=likeness)), None)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about an unknown name, or nothing if no name is close."""
    return "" if (match := closest(name, known)) is None else f" Did you mean {match!r}?"


def ungrouped(error: BaseException) -> BaseException:
    """An error without the groups that task groups have put around it alone."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error
