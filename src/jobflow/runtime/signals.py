"""The signals that ask a service to stop. Only `serve` listens to them."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jobflow.values.errors import StateError

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGBREAK") if hasattr(signal, name)]


@contextmanager
def on_stop_signal(callback: Callable[[int], object]) -> Iterator[None]:
    """Give each such signal's number to `callback`, and afterwards put the host's own handlers back."""
    if threading.current_thread() is not threading.main_thread():
        raise StateError(
            "Only the main thread gets signals, so serve() must run there. Use start() and stop()."
        )
    earlier = {each: signal.signal(each, lambda number, _: callback(number)) for each in _SIGNALS}
    try:
        yield
    finally:
        for each, handler in earlier.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)
