"""Turning whatever a backend raises into a plain `OSError` that holds no credentials."""

import errno
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import ParamSpec, TypeVar

from jobflow.protocols.filesystem import Entry, FileChangedError
from jobflow.runtime.logins import LoginBackoff

P = ParamSpec("P")
T = TypeVar("T")

_SECRET_OPTION = re.compile(r"pass|secret|token|key$|key_id|credential|connection_string|auth|acct", re.I)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+@")
_TELLING_ERRNOS = (errno.ENOENT, errno.EEXIST, errno.EXDEV, errno.ENOTEMPTY, errno.ENOSPC, errno.EBUSY)
_PLAIN_MODULES = ("builtins", "io", FileChangedError.__module__)


def os_error(code: int, path: str) -> OSError:
    """The error that the operating system would raise: `ENOENT` gives a `FileNotFoundError`."""
    return OSError(code, os.strerror(code), path)


def not_a_file(path: str, kind: str) -> OSError:
    if kind == "folder":
        return os_error(errno.EISDIR, path)
    return OSError(errno.EINVAL, "Not a regular file, so it is not opened", path)


def changed(path: str) -> FileChangedError:
    return FileChangedError(f"{path!r} was replaced by another version")


def same_version(now: Entry | None, before: Entry) -> bool:
    """Whether a file is as it was. A change of mode alone makes no new version."""
    return now is not None and now._replace(mode=before.mode) == before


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
        self._backoff = LoginBackoff()

    def __call__(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            failure = self._cleaned(error)
        raise failure  # out here, so that the original is not chained to it

    def connecting(self, connect: Callable[[], T]) -> T:
        """Like a call, for one that logs in. It raises `PermissionError` if the login is refused."""
        if refusal := self._backoff.refusal:
            raise PermissionError(refusal)
        failure: OSError
        try:
            connection = self(connect)
        except FileNotFoundError as error:  # a missing key must not pass for a missing document
            failure = ConnectionError(f"{self._origin}: a file that is needed to connect is missing: {error}")
        except PermissionError as error:
            failure = PermissionError(self._backoff.refused(str(error)))
        else:
            self._backoff.accepted()
            return connection
        raise failure

    def _cleaned(self, error: Exception) -> OSError:
        if not isinstance(error, OSError):
            return OSError(f"{self._origin}: {type(error).__name__}: {self._masked(str(error))}")
        # A library may set errno on a class of its own. The numbers of ssl and socket mean other things.
        if error.errno in _TELLING_ERRNOS and type(error).__module__ not in ("ssl", "socket"):
            return OSError(
                error.errno,
                self._masked(error.strerror or ""),
                self._masked(str(error.filename or "")) or None,
            )
        # A library's own class may keep the request, with its credentials.
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ in _PLAIN_MODULES)
        text = self._masked(str(error)) or ("no answer in time" if kind is TimeoutError else kind.__name__)
        failure: OSError = (kind if issubclass(kind, OSError) else OSError)(f"{self._origin}: {text}")
        return failure

    def _masked(self, text: str) -> str:
        for secret in self._secrets:
            # Masking a very short password inside other words would only give it away.
            pattern = re.escape(secret) if len(secret) > 5 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "***", text)
        return _LOGIN_IN_URL.sub("", text)
