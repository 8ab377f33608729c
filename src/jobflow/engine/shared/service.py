"""The lifecycle that all of an engine's services share."""

from typing import ClassVar

import anyio

#: Real seconds, on leaving: for what was told to stop, and for each of the last writes.
STOP_TIMEOUT, FLUSH_TIMEOUT = 1, 10


class Service:
    """One job that an engine does in the background. Override what you need, and add it to `assembly.py`.

    The supervisor calls `join`, `start`, `stop` and `sign_off`, each on all services in turn. `drain` calls
    `catch_up` and `flush`, and waits until all are `idle`.

    Only `step` is guarded: after an error it is repeated a second later. `sign_off` may be called twice.
    Events reach the host's subscribers from the first `step` until `stop`.
    """

    #: How `status()` names it if it fails: "The engine's <name> failed".
    name: ClassVar[str]

    async def join(self) -> None:
        """Register with the store. Nothing runs yet, and an error here fails the engine's start."""

    def start(self) -> None:
        """Begin any work besides `step`."""

    async def step(self) -> None:
        """Repeated for as long as the engine runs: do what is due, and then wait for more."""
        await anyio.sleep_forever()

    @property
    def idle(self) -> bool:
        """Whether it has nothing in hand. Call `activity.changed()` when this may have become true."""
        return True

    async def catch_up(self) -> bool:
        """Do now what would be done soon. True says that another engine has work in hand to wait for."""
        return False

    async def flush(self) -> None:
        """The last things to do before a drain returns."""

    async def stop(self) -> None:
        """Finish what is in hand, since the engine is being left. All steps are still running."""

    async def sign_off(self) -> None:
        """Tell the store that the engine has gone. No step runs any more, so none can undo this."""
