"""Starting and stopping an engine's services. It knows nothing of what any of them does."""

import logging
from collections.abc import Sequence

from jobflow.client.monitored_store import retry_while_unavailable
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.values.errors import StoreUnavailableError

logger = logging.getLogger("jobflow.engine")


class Supervisor:
    """One run of an engine, from joining the store to signing off."""

    def __init__(self, runtime: Runtime, services: Sequence[Service]) -> None:
        self.runtime = runtime
        self.services = services

    async def join(self) -> None:
        for service in self.services:
            await service.join()

    def start(self) -> None:
        runtime = self.runtime
        for service in self.services:
            service.start()
            runtime.tasks.start_soon(
                runtime.repeat, service.name, service.step, name=f"jobflow {service.name}"
            )

    async def stop(self) -> None:
        """Begin no more work, and give what is in hand the grace period."""
        self.runtime.activity.begin_leaving(self.runtime.settings.grace)
        for service in self.services:
            await service.stop()

    async def sign_off(self) -> None:
        """Called once the services' tasks have been cancelled."""
        self.runtime.threads.retire()

        async def sign_off() -> None:
            for service in self.services:
                await service.sign_off()

        try:
            await retry_while_unavailable(sign_off, 1)
        except StoreUnavailableError:
            logger.warning("Could not sign off from the store. This engine's lease will lapse instead")
