"""`Engine(seats=...)`: a limit on how many hosts work at one time."""

from collections.abc import Awaitable, Callable, Mapping

from jobflow.engine.shared.runtime import Runtime
from jobflow.state.scopes import SEATS, Seats


class SeatHolder:
    """Takes a seat for this engine's host, and keeps it for as long as the engine's lease lasts."""

    def __init__(self, runtime: Runtime, is_alive: Callable[[str], Awaitable[bool]]) -> None:
        self._runtime = runtime
        self._is_alive = is_alive
        self._limit = None if runtime.settings.run == frozenset() else runtime.settings.seats

    async def renew(self, *, lease_lapsed: bool) -> bool:
        """Returns whether the engine got or lost its seat."""
        runtime, host = self._runtime, self._runtime.settings.host
        if self._limit is None:
            return False
        was_seated = runtime.eligibility.seated
        runtime.eligibility.seated = was_seated and not lease_lapsed
        hosts = await self._update(wants_seat=True)
        runtime.eligibility.seated = host in hosts
        if host in hosts:
            runtime.health.resolve(None, "seat")
        else:
            message = f"{host} waits for a seat: all {self._limit} are taken, by {', '.join(hosts)}."
            runtime.health.report_problem(None, "seat", message)
        return was_seated != (host in hosts)

    async def give_up(self) -> None:
        if self._limit is not None:
            await self._update(wants_seat=False)

    async def _update(self, *, wants_seat: bool) -> Mapping[str, list[str]]:
        """Free the seats of dead stations, take or leave ours, and give the seated hosts."""
        runtime, ours = self._runtime, self._runtime.settings.host
        while True:
            stored, hosts = await SEATS.get(runtime.store, "seats"), {}
            for host, stations in stored.value.hosts.items():
                alive = [
                    s for s in stations if (wants_seat if s == runtime.station else await self._is_alive(s))
                ]
                if alive:
                    hosts[host] = alive
            if wants_seat and (ours in hosts or len(hosts) < (self._limit or 0)):
                hosts[ours] = sorted({*hosts.get(ours, ()), runtime.station})
            if hosts == stored.value.hosts or await stored.write(
                runtime.store, Seats(hosts), runtime.clock.time()
            ):
                return hosts
