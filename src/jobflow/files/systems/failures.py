"""Turning whatever a backend raises into a plain `OSError` that holds no credentials."""

import errno
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import ParamSpec, TypeVar

from jobflow.core.filesystem import FileChangedError

P = ParamSpec("P")
T = TypeVar("T")

_SECRET_OPTION = re.compile(r"pass|secret|token|key$|key_id|credential|connection_string|auth|acct", re.I)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+@")


def os_error(code: int, path: str) -> OSError:
    """The error that the operating system would raise: `ENOENT` gives a `FileNotFoundError`."""
    return OSError(code, os.strerror(code), path)


def not_a_file(path: str, kind: str) -> OSError:
    if kind == "folder":
        return os_error(errno.EISDIR, path)
    return OSError(errno.EINVAL, "Not a regular file, so it is not opened", path)


def changed(path: str) -> FileChangedError:
    return FileChangedError(f"{path!r} was replaced by another version")


def _secrets(options: Mapping[str, object], *, all_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        secret = all_secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets(value, all_secret=secret)
        elif secret and value and isinstance(value, str):
            yield value


class Guard:
    """Makes calls on a backend, and lets only clean `OSError`s out."""

    def __init__(self, origin: str, options: Mapping[str, object]) -> None:
        self._origin = origin
        self._secrets = sorted(_secrets(options), key=len, reverse=True)

    def __call__(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            failure = self._cleaned(error)
        raise failure  # out here, so that the original is not chained to it

    def _cleaned(self, error: Exception) -> OSError:
        if not isinstance(error, OSError):
            return OSError(f"{self._origin}: {type(error).__name__}: {self._masked(str(error))}")
        # Libraries have error classes of their own, and their numbers are not always the system's.
        if error.errno in (errno.ENOENT, errno.EEXIST, errno.EXDEV, errno.ENOTEMPTY, errno.ENOSPC):
            return OSError(error.errno, self._masked(error.strerror or ""), error.filename)
        kind = next(
            c for c in type(error).__mro__ if c is FileChangedError or c.__module__ in ("builtins", "io")
        )
        failure: OSError = kind(f"{self._origin}: {self._masked(str(error)) or type(error).__name__}")
        return failure

    def _masked(self, text: str) -> str:
        for secret in self._secrets:
            text = re.sub(
                rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])" if len(secret) < 6 else re.escape(secret),
                "***",
                text,
            )
        return _LOGIN_IN_URL.sub("", text)
