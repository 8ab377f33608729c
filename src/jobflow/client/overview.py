"""One reading of the store's shared state, from which status and explanations are made."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs

from jobflow.client.session import Session
from jobflow.model.notes import LOCKS, POSITIONS, PROFILES, REPORTS, JobEntry, Position
from jobflow.model.reports import PollReport, Profile, Report
from jobflow.protocols.store import Lease, Note, Record, Tally, Where


@attrs.frozen(kw_only=True)
class Overview:
    now: float
    entries: Mapping[str, JobEntry]
    tallies: Mapping[str, Mapping[str, Tally]]  # by job, then state
    running: Mapping[str, Sequence[Record]]  # by job
    leases: Mapping[str, Lease]
    profiles: Mapping[str, Profile]
    reports: Mapping[str, Report]  # of live stations only
    pollers: Mapping[str, str]  # the station that holds each job's lock
    positions: Mapping[str, Note]
    runners: Mapping[str, Sequence[str]]  # the live stations that work on each job
    lookers: Mapping[str, Sequence[str]]  # and those that may look for its work

    def count(self, job: str, state: str) -> int:
        tally = self.tallies.get(job, {}).get(state)
        return tally.total if tally else 0

    def due(self, job: str) -> int:
        tally = self.tallies.get(job, {}).get("waiting")
        return tally.due if tally else 0

    def oldest_due(self, job: str) -> float | None:
        tally = self.tallies.get(job, {}).get("waiting")
        return tally.oldest_due if tally else None

    def position(self, job: str) -> Position:
        return Position.decode(self.positions[job]) if job in self.positions else Position()

    def lease_end(self, station: str | None) -> float:
        lease = self.leases.get(station or "")
        return self.now + (lease.remaining if lease else 0)

    def intake(self, job: str) -> PollReport:
        report = self.reports.get(self.pollers.get(job, ""))
        return report.intakes.get(job, PollReport()) if report else PollReport()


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
    profiles = {note.name: Profile.decode(note.value) for note in await store.notes(PROFILES, leases.keys())}
    reports = {note.name: Report.decode(note.value) for note in await store.notes(REPORTS, live)}
    runners, lookers = defaultdict(list), defaultdict(list)
    for station in filter(profiles.__contains__, live):
        for job in profiles[station].run:
            runners[job].append(station)
        for job in profiles[station].poll:
            lookers[job].append(station)

    positions = await store.notes(POSITIONS, None if idle_jobs else tallies.keys())
    return Overview(
        now=now,
        entries=dict(session.catalog.entries),
        tallies=dict(tallies),
        running=dict(running),
        leases=leases,
        profiles=profiles,
        reports={**reports, **own},
        pollers={note.name: note.value for note in await store.notes(LOCKS) if note.value in leases},
        positions={note.name: note for note in positions},
        runners=dict(runners),
        lookers=dict(lookers),
    )
