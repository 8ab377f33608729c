"""Finding faults in a set of jobs without running anything."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, product

import attrs

from jobflow.conditions import During, FileAvailable, ItemAvailable
from jobflow.display.blocks import Block, Marked, Table
from jobflow.display.printable import Printable
from jobflow.files.view import FolderView, views_of
from jobflow.model.condition import Condition, judge
from jobflow.model.job import Job, refusal_of_items
from jobflow.model.lane import Lane, flatten
from jobflow.values.errors import did_you_mean

#: Conditions with more unknown parts than this are not searched for contradictions.
_MAX_UNKNOWNS = 10


@attrs.frozen
class Fault:
    """A mistake that `check` found: a `message`, and the names of the `jobs` that it concerns.

    A `certain` fault stops an engine from starting. The others are logged.
    """

    message: str
    jobs: tuple[str, ...]
    certain: bool = True

    def __str__(self) -> str:
        return self.message


class Faults(Printable, list[Fault]):
    """The list of faults that `check` returns, which prints as a table."""

    def _blocks(self) -> Iterator[Block]:
        certain, possible = Marked("certain", "bad"), Marked("possible", "waiting")
        yield Table(
            self,
            {
                "fault": lambda fault: certain if fault.certain else possible,
                "what": lambda fault: fault.message,
            },
        )
        if not self:
            yield Marked("No faults found.", "good")


def check(jobs_and_lanes: Iterable[Job | Lane], *, elsewhere: Collection[str] = ()) -> list[Fault]:
    """Find mistakes in `jobs_and_lanes` without running them. Certain faults come first.

    `elsewhere` names jobs that exist but are not given here, so that references to them are no fault.
    """
    listed, lanes = flatten(jobs_and_lanes)
    jobs = {job.name: job for job in listed}
    views = views_of(listed)
    faults = [
        *_repeats(listed, lanes),
        *_unknown_names(jobs, lanes, elsewhere),
        *_flow(listed),
        *overlaps(views),
        *_folder_loops(views),
        *_Conditions(jobs, views).faults(),
        *_starvation(jobs, lanes),
    ]
    return Faults(sorted(faults, key=lambda fault: not fault.certain))


def _repeats(jobs: Sequence[Job], lanes: Sequence[Lane]) -> Iterator[Fault]:
    for name, count in Counter(job.name for job in jobs).items():
        if count > 1:
            yield Fault(f"{count} jobs are named {name!r}. Give each a name of its own.", (name,))
    formerly = Counter(name for job in jobs for name in job.formerly)
    for job in jobs:
        if job.name in formerly or any(formerly[name] > 1 for name in job.formerly):
            message = (
                f"{job.name!r} shares a name with another job, by way of formerly. One job may have each."
            )
            yield Fault(message, (job.name,))
    for name, count in Counter(name for lane in lanes for name in lane.names).items():
        if count > 1:
            yield Fault(f"{name!r} is in {count} lanes. Put it in one.", (name,))


def _leaves(job: Job) -> list[Condition]:
    return [
        leaf for condition in (job.start, job.stop) if condition is not None for leaf in condition.leaves()
    ]


def _unknown_names(
    jobs: Mapping[str, Job], lanes: Sequence[Lane], elsewhere: Collection[str]
) -> Iterator[Fault]:
    for job in jobs.values():
        if not (job.then or job.on_error) and job.start is None and job.stop is None:
            continue
        targets = [("then", job.then), ("on_error", job.on_error)]
        watched = [("a condition", leaf.job) for leaf in _leaves(job) if isinstance(leaf, ItemAvailable)]
        for setting, name in targets + watched:
            if name is not None and name not in jobs and name not in elsewhere:
                message = (
                    f"{setting} of {job.name!r} names the unknown job {name!r}.{did_you_mean(name, jobs)}"
                )
                yield Fault(message, (job.name, name))
        for setting, name in targets:
            if name and name in jobs and jobs[name].slots_only:
                yield Fault(f"{setting} of {job.name!r}: {refusal_of_items(name)}", (job.name, name))
    for name in (name for lane in lanes for name in lane.names):
        if name not in jobs and name not in elsewhere:
            yield Fault(f"A lane lists the unknown job {name!r}.{did_you_mean(name, jobs)}", (name,))


def _flow(jobs: Sequence[Job]) -> Iterator[Fault]:
    for job in jobs:
        if job.ordered_by and job.slots_only:
            message = (
                f"{job.name!r} has ordered_by, but the items of its schedule have no tags. Drop ordered_by."
            )
            yield Fault(message, (job.name,))
        if job.ordered_by and job.then == job.name:
            message = f"{job.name!r} sends items to itself, so ordered_by would never let a second one run."
            yield Fault(message, (job.name,))
        if job.breaker and not job.retry.on:
            message = f"{job.name!r} has a breaker, but its retry policy covers no errors for that to count."
            yield Fault(message, (job.name,), certain=False)


def overlaps(views: Mapping[str, FolderView]) -> Iterator[Fault]:
    excluded = {
        job: view.excluded(views.values()) if view.recursive else frozenset[str]()
        for job, view in views.items()
    }
    for (first, a), (second, b) in combinations(views.items(), 2):
        meet = a.reaches(b.root, excluded[first]) or b.reaches(a.root, excluded[second])
        moves = a.outputs or b.outputs  # jobs that leave files in place can all have the same file
        if meet and moves and (name := a.patterns.common_name(b.patterns)) is not None:
            message = (
                f"{first!r} ({a}) and {second!r} ({b}) overlap: both would take a file named {name!r}. "
                "Narrow a pattern, or use separate folders."
            )
            yield Fault(message, (first, second))


def _folder_loops(views: Mapping[str, FolderView]) -> Iterator[Fault]:
    # A recursive folder skips the outputs below it, so only an output that is itself an inbox feeds it.
    watchers = defaultdict(list)
    for job, view in views.items():
        watchers[view.root].append(job)
    feeds = {
        job: [
            other
            for output in view.outputs
            for other in watchers.get(output, ())
            if views[other].patterns.common_name(view.patterns) is not None
        ]
        for job, view in views.items()
    }
    for cycle in _cycles(feeds):
        path = " to ".join(map(repr, (*cycle, cycle[0])))
        yield Fault(f"Filed files would be taken again without end: done or failed feeds {path}.", cycle)


def _cycles(edges: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, ...]]:
    """One cycle through each node that is on one and not on an earlier one."""
    reported: set[str] = set()
    for start in edges:
        paths: list[tuple[str, ...]] = [(start,)]
        seen = set()
        while paths and start not in reported:
            path = paths.pop(0)
            for node in edges.get(path[-1], ()):
                if node == start:
                    reported.update(path)
                    yield path
                    break
                if node not in seen:
                    seen.add(node)
                    paths.append((*path, node))


class _Conditions:
    """Asks whether a job could begin a turn, for any answers of the parts that cannot be known here."""

    def __init__(self, jobs: Mapping[str, Job], views: Mapping[str, FolderView]) -> None:
        self._jobs = jobs
        self._views = views

    def _implied_by(self, leaf: Condition, busy: Collection[str], *, at_worst: bool) -> bool:
        """Whether work for the `busy` jobs makes `leaf` hold: for certain or, with `at_worst`, possibly."""
        if isinstance(leaf, ItemAvailable):
            return (leaf.job is None or leaf.job in busy) and (
                at_worst or (not leaf.tags and leaf.at_least == 1)
            )
        if isinstance(leaf, FileAvailable):
            views = {job: self._views[job] for job in busy if job in self._views}
            return any(at_worst or leaf.sees_all_of(view) for view in leaf.takers(views).values())
        return False

    def _can_begin(self, job: Job, busy: Collection[str], *, at_worst: bool = False) -> bool:
        unknown: list[Condition] = []
        for leaf in _leaves(job):
            if leaf not in unknown and not self._implied_by(leaf, busy, at_worst=at_worst):
                unknown.append(leaf)
        if len(unknown) > _MAX_UNKNOWNS:
            return True
        hours = [leaf for leaf in unknown if isinstance(leaf, During)]
        possible = During.joint_answers(hours)
        for answers in product((False, True), repeat=len(unknown)):
            if possible and tuple(answers[unknown.index(leaf)] for leaf in hours) not in possible:
                continue

            def value(leaf: Condition, answers: tuple[bool, ...] = answers) -> bool:
                return answers[unknown.index(leaf)] if leaf in unknown else True

            starts = job.start is None or judge(job.start, value)[0]
            if starts and (job.stop is None or not judge(job.stop, value)[0]):
                return True
        return False

    def _watched(self, job: Job) -> Iterator[str]:
        for leaf in _leaves(job):
            if isinstance(leaf, ItemAvailable) and leaf.job and leaf.job in self._jobs:
                yield leaf.job
            elif isinstance(leaf, FileAvailable):
                yield from leaf.takers(self._views)

    def faults(self) -> Iterator[Fault]:
        sound = []
        for job in self._jobs.values():
            if job.start is None and job.stop is None:
                continue
            if self._can_begin(job, [job.name]):
                sound.append(job)
                continue
            start = "" if job.start is None else f"its start condition ({job.start}) fails"
            stop = "" if job.stop is None else f"its stop condition ({job.stop}) holds"
            clauses = " or ".join(filter(None, (start, stop)))
            yield Fault(f"{job.name!r} can never begin: whenever it has work, {clauses}.", (job.name,))

        reported: set[frozenset[str]] = set()
        for at_worst in (False, True):
            for cycle in _cycles(self._stops(sound, at_worst)):
                if frozenset(cycle) not in reported:
                    reported.add(frozenset(cycle))
                    names, verb = " and ".join(map(repr, cycle)), "may stop" if at_worst else "stop"
                    whom = "each other" if len(cycle) > 1 else "itself"
                    message = f"{names} {verb} {whom} for good once all have work. Let one of them not wait."
                    yield Fault(message, cycle, certain=not at_worst)

    def _stops(self, jobs: Sequence[Job], at_worst: bool) -> dict[str, list[str]]:
        """For each job, those whose work keeps it from beginning."""
        return {
            job.name: [
                other
                for other in dict.fromkeys(self._watched(job))
                if not self._can_begin(job, [job.name, other], at_worst=at_worst)
            ]
            for job in jobs
        }


def _starvation(jobs: Mapping[str, Job], lanes: Sequence[Lane]) -> Iterator[Fault]:
    for lane in lanes:
        members = [jobs[name] for name in lane.names if name in jobs and not jobs[name].is_manual]
        for index, job in enumerate(members):
            # In rotation any job may come first, but a limit on its turn makes it give way.
            rotating = lane.order == "rotate"
            rivals = [
                rival
                for rival in (members if rotating else members[:index])
                if rival is not job and not rival.slots_only and not (rotating and rival.max_per_turn)
                if not (rotating and rival.stop is not None)
            ]
            room = sum(rival.concurrency or lane.slots for rival in rivals)
            if room >= lane.slots and job.name not in lane.share:
                names = " or ".join(repr(rival.name) for rival in rivals)
                message = (
                    f"{job.name!r} can starve for as long as {names} has work. "
                    f"If that is not meant, give it a part of the lane: share={{{job.name!r}: 0.1}}."
                )
                yield Fault(message, (job.name,), certain=False)
