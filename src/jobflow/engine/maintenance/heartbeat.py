"""Renewing this engine's lease, and learning from the others' which engines are alive."""

from jobflow.engine.maintenance.rescuer import rescue
from jobflow.engine.maintenance.seats import SeatHolder
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.protocols.clock import Bell
from jobflow.protocols.store import Lease, Where
from jobflow.state.scopes import SEATS


class Heartbeat(Service):
    """One lease covers all that an engine runs and locks, so a beat is one row however many items run."""

    name = "heartbeat"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._seat = SeatHolder(runtime, self.is_alive)
        self._bell = Bell()
        self.live: set[str] = set()  # the other stations, as of the last beat
        self.dead: dict[str, Lease] = {}
        runtime.topics.notes_changed.subscribe(self._notes_changed)

    def _notes_changed(self, scope: str) -> None:
        if scope == SEATS.name and not self._runtime.eligibility.seated:  # one may have come free
            self._bell.ring()

    async def join(self) -> None:
        await self._beat()

    async def step(self) -> None:
        await self._runtime.clock.wait(await self._beat(), self._bell, pace="routine")

    async def _beat(self) -> float:
        """Renew, and take back dead stations' items. Returns the seconds until the next beat."""
        runtime, length = self._runtime, self._runtime.settings.lease
        # Read first: a station that had an item by then also had a lease by the time of the renewal.
        running = await runtime.store.find(Where(states=["running"]))
        before = await runtime.store.renew_lease(runtime.station, length, runtime.clock.time())
        leases = {lease.station: lease for lease in before}
        own = leases.pop(runtime.station, None)

        # After a stall of the store itself, or a jump of the clock, every engine is late. None is dead yet.
        stalled_for = own.silent_for if own and own.silent_for > length * 2 / 3 else 0
        dead = {name: lease for name, lease in leases.items() if lease.remaining + stalled_for <= 0}
        live = leases.keys() - dead.keys()
        lapsed = own is None or own.remaining <= 0
        changed = lapsed or live != self.live
        self.live, self.dead = live, dead

        changed |= await rescue(runtime, [r for r in running if r.station not in {runtime.station, *live}])
        changed |= await self._seat.renew(lease_lapsed=lapsed)
        if changed:
            runtime.topics.stations_changed.publish()
            runtime.activity.changed()
        return min(
            [length / 3, *(lease.remaining + 0.01 for lease in leases.values() if lease.remaining > 0)]
        )

    async def is_alive(self, station: str) -> bool:
        """A station that was live at the last beat still counts. For any other, the store is asked."""
        if station in self.live:
            return True
        leases = await self._runtime.store.leases(self._runtime.clock.time())
        alive = any(lease.station == station and lease.remaining > 0 for lease in leases)
        if alive and station != self._runtime.station:
            self._bell.ring()
        return alive

    async def sign_off(self) -> None:
        await self._runtime.store.end_lease(self._runtime.station)
        await self._seat.give_up()
