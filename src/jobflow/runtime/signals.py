"""The signals that ask a service to stop. Only `serve` listens to them."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jobflow.values.errors import StateError

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGBREAK") if hasattr(signal, name)]
#: The seconds after a second signal in which running items can still be put back.
_LAST_WAIT = 3


@contextmanager
def on_stop_signal(callback: Callable[[int], object]) -> Iterator[None]:
    """Give each such signal's number to `callback`, and afterwards put the host's own handlers back.

    A handler may have blocked the event loop. So soon after a second signal, or at a third, the process ends.
    """
    if threading.current_thread() is not threading.main_thread():
        raise StateError(
            "Only the main thread gets signals, so serve() must run there. Use start() and stop()."
        )
    heard, has_left = list[int](), threading.Event()

    def end_process(after: float) -> None:
        if not has_left.wait(after):
            os._exit(128 + heard[-1])

    def handle(number: int, _: object) -> None:
        heard.append(number)
        if len(heard) > 2:
            end_process(0)
        if len(heard) == 2:
            threading.Thread(target=end_process, args=[_LAST_WAIT], daemon=True).start()
        callback(number)

    earlier = {each: signal.signal(each, handle) for each in _SIGNALS}
    try:
        yield
    finally:
        has_left.set()
        for each, handler in earlier.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)
