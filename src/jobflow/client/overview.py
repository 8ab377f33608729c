"""One reading of the store's shared state, from which status and explanations are made."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import attrs

from jobflow.client.session import Session
from jobflow.model.eligibility import Situation
from jobflow.model.fileset import TAKEN, FileState
from jobflow.model.gate import Gate
from jobflow.model.item import UNFINISHED
from jobflow.model.notes import Alert, JobEntry, Position
from jobflow.model.reports import PollReport, Profile, Report, Wait
from jobflow.protocols.store import Lease, Record, Store, Tally, Where
from jobflow.state.scopes import ALERTS, GATES, LOCKS, POSITIONS, PROFILES, REPORTS

#: How many of a job's failures, and of its values that wait for a person, `status` names.
MAX_NAMED = 5


@attrs.frozen(kw_only=True)
class Overview:
    """The jobs, the counts of their items, and what each engine last reported."""

    now: float
    entries: Mapping[str, JobEntry]
    tallies: Mapping[str, Mapping[str, Tally]]  # by job, then state
    running: Mapping[str, Sequence[Record]]  # by job
    load: Counter[str | None]  # how many of those each station has
    leases: Mapping[str, Lease]
    profiles: Mapping[str, Profile]
    reports: Mapping[str, Report]  # of live stations only
    pollers: Mapping[str, str]  # the station that holds each job's lock
    positions: Mapping[str, Position]
    runners: Mapping[str, Sequence[str]]  # the live stations that work on each job
    lookers: Mapping[str, Sequence[str]]  # and those that may look for its work
    served: Collection[str]  # the jobs that a live engine has
    deserted: Collection[str]  # the others, if items still need the folders that they took files into
    gates: Mapping[str, Gate]
    alerts: Mapping[str, Alert]  # the episodes, by their notes' names
    holding_up: Sequence[Record]  # some of the items that wait for a person, and that others are behind
    late: Collection[str]  # the jobs whose slot waits for the item of the last one

    def count(self, job: str, state: str) -> int:
        tally = self.tallies.get(job, {}).get(state)
        return tally.total if tally else 0

    def due(self, job: str) -> int:
        tally = self.tallies.get(job, {}).get("waiting")
        return tally.due if tally else 0

    def behind(self, job: str) -> int:
        tally = self.tallies.get(job, {}).get("waiting")
        return tally.behind if tally else 0

    def closed_gate(self, job: str) -> Wait | None:
        entry = self.entries.get(job)
        return self.gates[job].wait(job, entry and entry.rate, self.now) if job in self.gates else None

    def oldest_due(self, job: str) -> float | None:
        tally = self.tallies.get(job, {}).get("waiting")
        return tally.oldest_due if tally else None

    def position(self, job: str) -> Position:
        return self.positions.get(job) or Position()

    def lease_end(self, station: str | None) -> float:
        lease = self.leases.get(station or "")
        return self.now + (lease.remaining if lease else 0)

    def situation(self, job: str, station: str) -> Situation:
        """What an engine would ask `allowance` with, as far as the store shows it."""
        entry, profile = self.entries.get(job), self.profiles[station]
        report = self.reports.get(station, Report())
        return Situation(
            job=job,
            state=entry.state if entry else "active",
            host=profile.host,
            seated=report.seated,
            held_back=report.waits.get(job),
            concurrency=entry.concurrency if entry else None,
            running=len(self.running.get(job, ())),
            slots=profile.slots,
            busy_slots=self.load[station],
            gate=self.closed_gate(job),
        )

    def intake(self, job: str) -> PollReport:
        report = self.reports.get(self.pollers.get(job, ""))
        return report.polls.get(job, PollReport()) if report else PollReport()


async def read_overview(session: Session, *, idle_jobs: bool = True) -> Overview:
    """Without `idle_jobs`, it leaves out the positions of the jobs that have no items."""
    store, now = session.store, session.clock.time()
    tallies: dict[str, dict[str, Tally]] = defaultdict(dict)
    for tally in await store.tally(now):
        tallies[tally.job][tally.state] = tally
    running = defaultdict(list)
    for record in await store.find(Where(states=["running"])):
        running[record.job].append(record)

    leases = {lease.station: lease for lease in await store.leases(now)}
    own = session.own_reports()
    live = [station for station, lease in leases.items() if lease.remaining > 0 or station in own]
    profiles = {note.name: note.value for note in await PROFILES.read(store, leases.keys())}
    reports = {note.name: note.value for note in await REPORTS.read(store, live)}
    runners, lookers = defaultdict(list), defaultdict(list)
    for station in filter(profiles.__contains__, live):
        for job in profiles[station].run:
            runners[job].append(station)
        for job in profiles[station].poll:
            lookers[job].append(station)

    positions = await store.notes(POSITIONS.name, None if idle_jobs else tallies.keys())
    decoded = await session.threads.run_if_large(
        len(positions), lambda: list(map(POSITIONS.decode, positions))
    )
    locks = {note.name: note.value.station for note in await LOCKS.read(store)}
    served = {*runners, *(job for station in live if station in profiles for job in profiles[station].jobs)}
    behind = {
        n.value.last_item: n.name for n in decoded if n.value.last_item and (n.value.next_slot or now) < now
    }
    last_items = await store.get(list(behind)) if behind else {}
    return Overview(
        now=now,
        entries=dict(session.catalog.entries),
        tallies=dict(tallies),
        running=dict(running),
        load=Counter(record.station for records in running.values() for record in records),
        leases=leases,
        profiles=profiles,
        reports={**reports, **own},
        pollers={job: station for job, station in locks.items() if station in leases},
        positions={note.name: note.value for note in decoded},
        runners=dict(runners),
        lookers=dict(lookers),
        served=served,
        deserted=await _deserted(session, served, has_engines=bool(live)),
        gates={note.name: note.value for note in await GATES.read(store)},
        alerts={note.name: note.value for note in await ALERTS.read(store) if note.value.message},
        holding_up=[
            record
            for job, states in tallies.items()
            if "waiting" in states and states["waiting"].behind
            for record in await _holding_up(store, job)
        ],
        late={behind[record.id] for record in last_items.values() if record.ended is None},
    )


async def _holding_up(store: Store, job: str) -> list[Record]:
    first = Where(job, states=["held", "failed"], holding_up=True)
    parents = await store.find(first._replace(states=["waiting"], waits_for="parts"), MAX_NAMED)
    return [*await store.find(first, MAX_NAMED), *[r for r in parents if await _has_held_part(store, r)]]


async def _has_held_part(store: Store, record: Record) -> bool:
    if await store.find(Where(parent=record.id, states=["held"]), 1):
        return True
    parents = await store.find(Where(parent=record.id, states=["waiting"], waits_for="parts"), MAX_NAMED)
    return any([await _has_held_part(store, parent) for parent in parents])


async def _deserted(session: Session, served: Collection[str], *, has_engines: bool) -> list[str]:
    catalog, deserted = session.catalog, []
    for job, entry in (catalog.entries | catalog.removed).items():
        # Any engine can build a removed job from its definition, to file what it took.
        is_served = job in served or (has_engines and entry.source == "removed" and entry.definition)
        if entry.folders[1:] and not is_served:
            waiting = Where(origin=job, states=UNFINISHED, file_states=TAKEN)
            moving = Where(
                origin=job, finalize_by=session.clock.time(), file_states=TAKEN - {FileState.FILED}
            )
            if await session.store.find(waiting, 1) or await session.store.find(moving, 1):
                deserted.append(job)
    return deserted
