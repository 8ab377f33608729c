"""`Engine.audit`: the folders compared with the store and, if it is known, with all that was delivered."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import anyio
import attrs

from jobflow.client.paging import pages
from jobflow.client.session import Session
from jobflow.config import build_job
from jobflow.display.blocks import Block, Marked, Table, counted
from jobflow.display.printable import Printable
from jobflow.files.census import Census, Discrepancy, Site, reaching, site_of
from jobflow.files.homes import shared_places
from jobflow.files.spool import owner_of
from jobflow.files.view import view_of
from jobflow.model.fileset import SHARED_HOME, TAKEN
from jobflow.model.job import Job
from jobflow.protocols.store import Record, Where
from jobflow.runtime.threads import Threads
from jobflow.state.scopes import FOLDERS, PRUNED
from jobflow.values.errors import ConfigError

STATES = ("inbox", "waiting", "running", "held", "done", "failed", "stranded")
#: The real seconds that running engines get to finish a move, before each further look.
_PAUSES = (0.2, 2)


@attrs.frozen(kw_only=True)
class Audit(Printable):
    """Where every input file is, and what does not add up."""

    jobs: Mapping[str, Mapping[str, int]]  #: each job's files, by state
    arrived: int | None
    stranded: Sequence[Discrepancy]  #: in a queue folder or under a private name, and no record says so
    missing: Sequence[Discrepancy]  #: not where its record says, or changed there
    unfiled: Sequence[Discrepancy]  #: its item has ended, and it is still to be filed
    lost: Sequence[Discrepancy]  #: it arrived, and is nowhere
    twice: Sequence[Discrepancy]  #: it is there more often than it arrived
    unknown: Sequence[Discrepancy]  #: it is there, and never arrived
    left_out: Sequence[str]  #: the jobs that leave their files in place

    @property
    def counts(self) -> dict[str, int]:
        return {state: sum(counts[state] for counts in self.jobs.values()) for state in STATES}

    @property
    def faults(self) -> list[Discrepancy]:
        return [*self.lost, *self.missing, *self.stranded, *self.twice, *self.unknown]

    @property
    def sound(self) -> bool:
        return not self.faults

    def _blocks(self) -> Iterator[Block]:
        verdict = "sound" if self.sound else counted(len(self.faults), "fault")
        yield Marked(
            f"Audit of {counted(sum(self.counts.values()), 'file')}"
            f"{'' if self.arrived is None else f', of {self.arrived:,} that arrived'}: {verdict}",
            "good" if self.sound else "bad",
        )
        columns: dict[str, Any] = {state: lambda job, state=state: self.jobs[job][state] for state in STATES}
        yield Table(list(self.jobs), {"job": str, **columns}, "Files")
        yield _table(self.faults, "Faults")
        yield _table(self.unfiled, "Still to be filed")
        if self.left_out:
            yield f"Left out, since their files stay in place: {', '.join(self.left_out)}"


def _table(lines: Sequence[Discrepancy], title: str) -> Table:
    return Table(
        lines,
        {
            "what": lambda line: Marked(line.kind, "waiting" if line.kind == "unfiled" else "bad"),
            "job": lambda line: line.job,
            "file": lambda line: ", ".join(line.paths) or line.digest,
            "item": lambda line: line.item_id,
            "why": lambda line: line.detail,
        },
        title,
    )


def tally_arrivals(arrived: Iterable[str | bytes]) -> Counter[str]:
    advice = "Give one `hashlib.sha256(content).hexdigest()` for each file that was delivered."
    if isinstance(arrived, str | bytes | Mapping) or not isinstance(arrived, Iterable):
        raise ConfigError(f"arrived is a {type(arrived).__name__}, not a list. {advice}")
    tally: Counter[str] = Counter()
    for index, value in enumerate(arrived):
        text = value.hex() if isinstance(value, bytes) else value
        if not isinstance(text, str) or not re.fullmatch("[0-9a-f]{64}", text := text.strip().lower()):
            raise ConfigError(f"arrived[{index}]={value!r:.80} is not a SHA-256 digest. {advice}")
        tally[text] += 1
    return tally


class Auditor:
    """One audit. A discrepancy counts only if every look shows it, with its record unchanged."""

    def __init__(self, session: Session, threads: Threads, arrived: Counter[str] | None) -> None:
        self._session = session
        self._threads = threads
        self._arrived = arrived
        self._hashes: dict[tuple[str, str], str] | None = None if arrived is None else {}

    async def run(self, in_code: Iterable[Job]) -> Audit:
        session = self._session
        owner = owner_of(await session.store.open())
        await session.catalog.refresh()
        jobs = self._with_stored(in_code)
        stored_as = session.catalog.stored_as
        sites = [site._replace(stored_as=stored_as(job.name)) for job in jobs if (site := site_of(job))]
        if root := await session.homes.find():
            with reaching(root):
                if await session.homes.shared_if_used():
                    _, done, failed = shared_places(root)
                    sites.append(Site(SHARED_HOME, root, {"done": done, "failed": failed}, None, None))

        in_motion = await self._engines_run()
        counts, lines = await self._look(sites, owner)
        for pause in _PAUSES:
            if not lines or not (in_motion or await self._engines_run()):
                break
            await anyio.sleep(pause)
            counts, again = await self._look(sites, owner)
            lines = list(filter(set(again).__contains__, lines))

        kinds = ("stranded", "missing", "unfiled", "lost", "twice", "unknown")
        return Audit(
            jobs=counts,
            arrived=None if self._arrived is None else self._arrived.total(),
            left_out=[job.name for job in jobs if view_of(job) and not site_of(job)],
            **{kind: [line for line in lines if line.kind == kind] for kind in kinds},
        )

    def _with_stored(self, in_code: Iterable[Job]) -> list[Job]:
        jobs = {job.name: job for job in in_code}
        for name, entry in self._session.catalog.entries.items():
            if name not in jobs and entry.poller and entry.definition is not None:
                jobs[name] = build_job(name, entry.definition, self._session.registry, stand_in=True)
        return list(jobs.values())

    async def _engines_run(self) -> bool:
        # A lapsed lease counts: its engine may be alive, or on another clock.
        return bool(await self._session.store.leases(self._session.clock.time()))

    async def _look(
        self, sites: Sequence[Site], owner: str
    ) -> tuple[dict[str, dict[str, int]], list[Discrepancy]]:
        store, census = self._session.store, Census(sites, owner, self._hashes, self._session.clock.time())
        folders = {note.name: note.value for note in await FOLDERS.read(store)}
        catalog = self._session.catalog
        await self._threads.run(census.list_folders, folders, list(map(catalog.stored_as, catalog.entries)))
        makers = await store.get(census.makers) if census.makers else {}
        if sites:
            async for page in pages(store, Where(file_states=TAKEN)):
                await self._threads.run(census.match, page)
        pruned_to = (await PRUNED.get(store, PRUNED.name)).value.at
        return await self._threads.run(self._sum_up, census, sites, makers, pruned_to)

    def _sum_up(
        self, census: Census, sites: Sequence[Site], makers: Mapping[str, Record], pruned_to: float | None
    ) -> tuple[dict[str, dict[str, int]], list[Discrepancy]]:
        lines = list(census.discrepancies(makers))
        counts = {site.job: dict.fromkeys(STATES, 0) for site in sites}
        for spot in census.spots.values():
            if spot.state is not None:
                counts.setdefault(spot.job, dict.fromkeys(STATES, 0))[spot.state] += 1
        if self._arrived is not None:
            lines += _by_content(census, self._arrived, pruned_to)
        return counts, lines


def _by_content(census: Census, arrived: Counter[str], pruned_to: float | None) -> Iterator[Discrepancy]:
    places: defaultdict[str, list[str]] = defaultdict(list)
    for address, spot in census.spots.items():
        if spot.digest and spot.state is not None:
            places[spot.digest].append(address)
    for digest in {**arrived, **places}:
        paths, expected = tuple(sorted(places.get(digest, ()))), arrived[digest]
        job = census.spots[paths[0]].job if paths else None
        if len(paths) > expected and all(census.spots[path].may_be_output(pruned_to) for path in paths):
            continue
        if not expected:
            yield Discrepancy("unknown", "nothing with its content arrived", job, paths, digest=digest)
        elif len(paths) != expected:
            detail = f"{expected:,} arrived, {len(paths):,} found"
            yield Discrepancy("lost" if len(paths) < expected else "twice", detail, job, paths, digest=digest)


async def audit(session: Session, jobs: Iterable[Job], arrived: Counter[str] | None) -> Audit:
    threads = Threads(1, session.clock)  # of its own, since hashing may take long
    try:
        return await Auditor(session, threads, arrived).run(jobs)
    finally:
        threads.retire()
