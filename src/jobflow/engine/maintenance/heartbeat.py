"""The heartbeat, and what follows from other stations' silence."""

import json
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence

from jobflow.engine.shared.runtime import Station
from jobflow.model import rules
from jobflow.model.notes import SEATS
from jobflow.protocols.clock import Bell
from jobflow.protocols.store import Lease, Note, Record, Where
from jobflow.values.data import to_json

logger = logging.getLogger("jobflow.engine")


class Heartbeat:
    def __init__(self, station: Station) -> None:
        self._station = station
        self.bell = Bell()
        self.live: set[str] = set()
        self.dead: dict[str, Lease] = {}
        self.on_change: Callable[[], None] = lambda: None

    async def step(self) -> None:
        delay = await self.beat()
        await self._station.clock.wait(delay, self.bell, pace="routine")

    async def beat(self) -> float:
        """Renew, and take back dead stations' items. Returns the seconds until the next beat."""
        station, length = self._station, self._station.settings.lease
        # Read first: a station that had an item by then also had a lease by the time of the renewal.
        running = await station.store.find(Where(states=["running"]))
        leases = {
            each.station: each
            for each in await station.store.renew_lease(station.name, length, station.clock.time())
        }
        own = leases.pop(station.name, None)

        # After a stall of the store itself, or a jump of the clock, everyone is late. Give them a beat.
        stalled_for = own.silent_for if own and own.silent_for > length * 2 / 3 else 0
        dead = {name: lease for name, lease in leases.items() if lease.remaining + stalled_for <= 0}
        live = leases.keys() - dead.keys()
        lapsed = own is None or own.remaining <= 0
        changed = lapsed or live != self.live
        self.live, self.dead = live, dead

        changed |= await self._reap(
            [r for r in running if r.station != station.name and r.station not in live]
        )
        if station.settings.seats is not None and station.settings.run != frozenset():
            was_seated, station.seated = station.seated, station.seated and not lapsed
            station.seated = await self._take_seat(station.settings.seats)
            changed |= station.seated != was_seated
        if changed:
            self.on_change()
        return min(
            [length / 3, *(lease.remaining + 0.01 for lease in leases.values() if lease.remaining > 0)]
        )

    async def is_alive(self, name: str) -> bool:
        """A station that was live at the last beat still counts. For any other, the store is asked."""
        if name in self.live:
            return True
        station = self._station
        joined = any(
            lease.station == name and lease.remaining > 0
            for lease in await station.store.leases(station.clock.time())
        )
        if joined and name != station.name:
            self.bell.ring()
        return joined

    async def _reap(self, orphans: Sequence[Record]) -> bool:
        station, now = self._station, self._station.clock.time()
        by_station = defaultdict(list)
        for record in orphans:
            by_station[record.station].append(record)
        # An item of a job that this engine lacks is left to an engine that knows its rules.
        updates = [
            rules.crashed(record, station.jobs[record.job], station.routes, now, alone=len(records) == 1)
            for records in by_station.values()
            for record in records
            if record.job in station.jobs
        ]
        if updates:
            stale = await station.store.update(updates, now)
            before = {record.id: record for record in orphans}
            for record in updates:
                if record.id not in stale:
                    station.hooks.ended(before[record.id], record.as_updated())
            logger.warning(
                "Took back %d item(s) from the dead engine(s) %s", len(updates) - len(stale), list(by_station)
            )
        return bool(updates)

    async def _take_seat(self, limit: int) -> bool:
        station = self._station

        async def seat(hosts: dict[str, list[str]]) -> Mapping[str, list[str]]:
            alive = {
                host: [name for name in names if name == station.name or await self.is_alive(name)]
                for host, names in hosts.items()
            }
            hosts = {host: names for host, names in alive.items() if names}
            if station.settings.host in hosts or len(hosts) < limit:
                hosts[station.settings.host] = sorted({*hosts.get(station.settings.host, ()), station.name})
            return hosts

        hosts = await self._edit_seats(seat)
        if station.settings.host in hosts:
            station.resolve(None, "seat")
            return True
        message = f"{station.settings.host} waits for a seat: all {limit} are taken, by {', '.join(hosts)}."
        station.report_problem(None, "seat", message)
        return False

    async def _edit_seats(
        self, edit: Callable[[dict[str, list[str]]], Awaitable[Mapping[str, list[str]]]]
    ) -> Mapping[str, list[str]]:
        store = self._station.store
        while True:
            note = next(iter(await store.notes(SEATS)), Note(SEATS, SEATS, "{}"))
            hosts = await edit(json.loads(note.value))
            change = note.changed_to(to_json(hosts))
            if change.note == note or any(await store.write_notes([change], self._station.clock.time())):
                return hosts

    async def leave(self) -> None:
        station = self._station

        async def unseat(hosts: dict[str, list[str]]) -> Mapping[str, list[str]]:
            others = {host: [name for name in names if name != station.name] for host, names in hosts.items()}
            return {host: names for host, names in others.items() if names}

        await station.store.end_lease(station.name)
        if station.settings.seats is not None:
            await self._edit_seats(unseat)
