"""Renewing this engine's lease, and learning from the others' which engines are alive."""

from collections.abc import Iterable, Sequence

from jobflow.engine.maintenance.lease_keeper import MAX_STALL, STALL_ADVICE, LeaseKeeper
from jobflow.engine.maintenance.rescuer import rescue
from jobflow.engine.maintenance.seats import SeatHolder
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.protocols.clock import Bell, SystemClock
from jobflow.protocols.store import Lease, Record, Where
from jobflow.runtime.processes import is_running
from jobflow.state.scopes import PROFILES, SEATS


class Heartbeat(Service):
    """One lease covers all that an engine runs and locks, so a beat is one row however many items run."""

    name = "heartbeat"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._seat = SeatHolder(runtime, self.is_alive)
        self._keeper = LeaseKeeper(runtime)
        self._bell = Bell()
        self._ahead: dict[str, tuple[float, float]] = {}  # leases from the future: their date, and since when
        self._spared: set[str] = set()
        self._renewed_at = runtime.clock.time()
        self.live: set[str] = set()  # the other stations, as of the last beat
        self.dead: dict[str, Lease] = {}
        runtime.topics.notes_changed.subscribe(self._notes_changed)

    def _notes_changed(self, scope: str) -> None:
        if scope == SEATS.name and not self._runtime.eligibility.seated:  # one may have come free
            self._bell.ring()

    async def join(self) -> None:
        await self._beat()

    def start(self) -> None:
        if isinstance(self._runtime.clock, SystemClock):
            self._runtime.tasks.start_soon(self._keeper.run, name="jobflow lease keeper")

    async def step(self) -> None:
        await self._runtime.clock.wait(await self._beat(), self._bell, pace="routine")

    async def _beat(self) -> float:
        """Renew, and take back dead stations' items. Returns the seconds until the next beat."""
        runtime, length = self._runtime, self._runtime.settings.lease
        self._keeper.beating()
        # Read first: a station that had an item by then also had a lease by the time of the renewal.
        running = await runtime.store.find(Where(states=["running"]))
        now = runtime.clock.time()
        before = await runtime.store.renew_lease(runtime.station, length, now)
        leases = {lease.station: lease for lease in before}
        own = leases.pop(runtime.station, None)
        for station in self._abandoned(leases.values()):
            await runtime.store.renew_lease(station, 0, runtime.clock.time())
            leases[station] = Lease(station, 0, 0)

        # After a stall of the store itself, or a jump of the clock, every engine is late. None is dead yet.
        stalled_for = own.silent_for if own and own.silent_for > length * 2 / 3 else 0
        dead = {name: lease for name, lease in leases.items() if lease.remaining + stalled_for <= 0}
        for station in await self._stalled(dead.values(), running):
            del dead[station]
        live = leases.keys() - dead.keys()
        # After a long gap, the keeper or a call whose answer was lost may have renewed a lapsed lease.
        lapsed = own is None or own.remaining <= 0 or runtime.clock.time() - self._renewed_at > length
        changed = lapsed or live != self.live
        self.live, self.dead, self._renewed_at = live, dead, now
        if lapsed:
            runtime.topics.lease_lapsed.publish()

        changed |= await rescue(runtime, [r for r in running if r.station not in {runtime.station, *live}])
        changed |= await self._seat.renew(lease_lapsed=lapsed)
        if changed:
            runtime.topics.stations_changed.publish()
            runtime.activity.changed()
        return min(
            [length / 3, *(lease.remaining + 0.01 for lease in leases.values() if lease.remaining > 0)]
        )

    def _abandoned(self, leases: Iterable[Lease]) -> list[str]:
        """The leases that were renewed before the clock was set back, and not since for their length."""
        clock, earlier, self._ahead, abandoned = self._runtime.clock, self._ahead, {}, []
        for station, remaining, silent_for in (lease for lease in leases if lease.silent_for < 0):
            length, renewed = remaining + silent_for, clock.time() - silent_for
            known, since = earlier.get(station, (None, 0))
            if known is None or abs(known - renewed) > length / 10:
                known, since = renewed, clock.monotonic()
            self._ahead[station] = known, since
            abandoned += [station] if clock.monotonic() - since >= length else []
        return abandoned

    async def _stalled(self, lapsed: Iterable[Lease], running: Sequence[Record]) -> set[str]:
        """The stations whose items are left to them for now, since they may be alive.

        A handler that stalls one process stalls the next, so taking its item again and again would fail it.
        """
        runtime, spared = self._runtime, set()
        for station, remaining, silent_for in lapsed:
            items = [record for record in running if record.station == station]
            if not items:
                continue
            profile = await PROFILES.get(runtime.store, station)
            runs = is_running(profile.value.process) if profile.revision else False
            crashed_before = runs is not False and any(record.crashes for record in items)
            is_long = silent_for > MAX_STALL * (remaining + silent_for)
            # Either sign speaks for a stall. With both, it is waited for however long it takes.
            if (runs and crashed_before) or ((runs or crashed_before) and not is_long):
                spared.add(station)
                message = (
                    f"The engine {station} has been silent past its lease while running {items[0].job!r}, "
                    f"and keeps its items for now in case it has stalled. {STALL_ADVICE}"
                )
                runtime.health.report_problem(None, station, message)
        for station in self._spared - spared:
            runtime.health.resolve(None, station)
        self._spared = spared
        return spared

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
