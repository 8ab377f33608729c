"""An exception's way back from another process, whether or not it can be pickled."""

import pickle
import sys
import traceback
from contextlib import suppress
from functools import reduce
from typing import Any, Self

import attrs

from jobflow.values.data import describe_error, storable
from jobflow.values.errors import ungrouped
from jobflow.values.passwords import masked_traceback

_MAX_TRACEBACK = 6000
#: What steers the engine: the arguments of `Retry`, `Fail`, `Snooze` and `Pause`.
_STEERING = ("code", "after", "to", "delay", "reason")


class WorkerTraceback(Exception):
    """The cause of an error that was raised in another process, and holds its traceback there."""


@attrs.frozen
class Failure:
    """A handler's exception in a form that can cross processes, even if the exception itself cannot."""

    pickled: bytes | None
    lineage: tuple[tuple[str, str], ...]  # its class and those above, by module and name
    summary: str
    steering: dict[str, bytes | None]
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        error = ungrouped(error)
        # Raised again in the engine, an interrupt or a cancellation would be taken for the host's own.
        harmless = isinstance(error, Exception | SystemExit)
        return cls(
            _pickled(error) if harmless else None,
            tuple((kind.__module__, kind.__qualname__) for kind in type(error).__mro__) if harmless else (),
            describe_error(error),
            _steering(error),
            storable(masked_traceback(error), _MAX_TRACEBACK),
        )

    def error(self) -> BaseException:
        error = self._original() or self._stand_in()
        BaseException.__setattr__(error, "__cause__", WorkerTraceback(f"\n{self.trace.rstrip()}"))
        return error

    def _original(self) -> BaseException | None:
        with suppress(Exception):
            error: BaseException = pickle.loads(self.pickled or b"")
            # A class that formats its message in __init__ does so a second time when it is unpickled.
            if describe_error(error) == self.summary:
                return error
        return None

    def _stand_in(self) -> BaseException:
        """It reads the same, and is of the nearest class known here, so the retry policy treats it alike."""
        name, _, message = self.summary.partition(": ")
        members: dict[str, Any] = {"__str__": lambda _: message, "__module__": "builtins"}
        for attribute, value in self.steering.items():
            with suppress(Exception):
                members[attribute] = pickle.loads(value or b"")
        for module, qualified_name in self.lineage:
            with suppress(Exception):
                known = sys.modules["__main__" if module == "__mp_main__" else module]
                base: Any = reduce(getattr, qualified_name.split("."), known)
                kind: Any = type(name, (base,), members)
                error: BaseException = kind.__new__(kind)
                traceback.format_exception(error)  # some classes do not work without their __init__
                return error
        return type(name, (BaseException,), members)()  # type: ignore[no-any-return]


def _steering(error: BaseException) -> dict[str, bytes | None]:
    found = {}
    for name in set(_STEERING).intersection(dir(error)):
        with suppress(Exception):  # a property that raises must not hide the error itself
            found[name] = _pickled(getattr(error, name))
    return found


def _pickled(value: object) -> bytes | None:
    with suppress(Exception):
        return pickle.dumps(value)
    return None
