"""What has been seen in a folder, and for how long it has been unchanged."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import attrs

from jobflow.core.data import describe_error, to_json
from jobflow.core.filesystem import Entry
from jobflow.core.reports import Wait
from jobflow.files.in_place import missing_folder
from jobflow.files.names import OURS, digest, leaf
from jobflow.files.readiness import Objection
from jobflow.files.view import FolderView
from jobflow.pollers.folder.units import Batch, Companions, Subfolders, Unit

logger = logging.getLogger(__name__)

MAX_REMEMBERED = 1000

_LITTER = ("thumbs.db", "ehthumbs.db", "desktop.ini", ".ds_store")
_NOT_PLAIN = {
    "link": "it is a link, and links are not followed",
    "other": "it is not a plain file",
    "unsafe": "its name cannot be used safely on this filesystem, or it cannot be examined",
}


@attrs.define(eq=False)
class Sighting:
    # A single file's unit is made when needed. In a large backlog those would double the objects that a
    # garbage collection must walk, and that stops the event loop too.
    subject: Entry | Unit
    since: float  # on our monotonic clock: a file's own times may be a year old, or another host's
    objection: Objection | None = None
    objected_since: float = math.inf

    @property
    def unit(self) -> Unit:
        return Unit.around(self.subject)


class Sightings:
    def __init__(
        self,
        view: FolderView,
        batch: Batch | None,
        marker_suffix: str | None,
        job: str,
        is_new: Callable[[Entry | Unit], bool],
    ) -> None:
        self._is_new = is_new
        self._view = view
        self._batch = batch
        self._marker_suffix = marker_suffix
        self._job = job
        self._earlier: dict[str, tuple[str, float]] = {}
        self.by_name: dict[str, Sighting] = {}
        self.markers: dict[str, Entry] = {}
        self.passed_over: dict[str, Wait] = {}
        self.listed = 0
        self._excluded = frozenset[str]()
        self._settled: list[Entry] | None = None  # the last listing, if it held nothing to take
        self.names: list[str] = []  # of all units, new or not
        self.subfolders: list[str] = []
        self.is_complete = False  # whether the listing can be trusted to show what is missing

    def refresh(self, excluded: frozenset[str], monotonic: Callable[[], float]) -> None:
        """List the folder. It blocks. A listing that fails changes nothing."""
        passed_over: dict[str, Wait] = {}

        def unreadable(folder: str, error: OSError) -> None:
            passed_over[f"{folder}/"] = Wait("blocked", f"it cannot be listed ({describe_error(error)})")

        subfolders: list[str] = []
        try:
            entries = list(self._view.entries(excluded, unreadable, subfolders.append))
        except (FileNotFoundError, NotADirectoryError):
            raise missing_folder(self._view.root) from None
        if entries == self._settled and not passed_over and subfolders == self.subfolders:
            return
        self.subfolders, self.is_complete = subfolders, bool(entries) and not passed_over
        now = monotonic()  # after the listing, which may have been slow
        files, markers, unfinished = [], {}, list(passed_over)
        for entry in entries:
            name = leaf(entry.name)
            if self._marker_suffix and name.endswith(self._marker_suffix) and entry.kind == "file":
                markers[entry.name.removesuffix(self._marker_suffix)] = entry
            elif self._view.ignores(name):
                if not name.startswith((OURS, "._")) and name.lower() not in _LITTER:
                    unfinished.append(entry.name)
                    passed_over[entry.name] = Wait("ignored", "its name marks it as hidden or temporary")
            elif not self._view.patterns.matches(name):
                if self._view.patterns.matches_in_any_case(name):
                    detail = f"it matches {self._view.patterns} only in another letter case"
                    passed_over[entry.name] = Wait("other_case", detail)
            elif entry.kind != "file":
                passed_over[entry.name] = Wait("blocked", _NOT_PLAIN[entry.kind])
            else:
                files.append(entry)

        for name, wait in passed_over.items():
            if wait.reason != "ignored" and name not in self.passed_over:
                logger.warning(
                    "Job %r leaves %r in %r: %s", self._job, name, self._view.root.address, wait.detail
                )
        grouping = self._batch if isinstance(self._batch, Companions | Subfolders) else None
        subjects: Sequence[Entry | Unit] = list(grouping.units(files, unfinished)) if grouping else files
        self.names = [subject.name for subject in subjects]
        self.by_name = {each.name: self._sighting(each, now) for each in filter(self._is_new, subjects)}
        self.markers, self.passed_over, self.listed, self._earlier = markers, passed_over, len(entries), {}
        self._settled = entries if self.is_idle else None
        self._excluded = excluded

    @property
    def is_settled(self) -> bool:
        return self._settled is not None

    def is_as_listed(self) -> bool:
        """Whether a folder that had nothing to take is still the same. It blocks, and changes nothing."""
        subfolders: list[str] = []
        entries = list(self._view.entries(self._excluded, None, subfolders.append))
        return entries == self._settled and subfolders == self.subfolders

    @property
    def is_idle(self) -> bool:
        return not self.by_name and not self.passed_over

    def _sighting(self, subject: Entry | Unit, now: float) -> Sighting:
        known = self.by_name.get(subject.name)
        if known is not None and known.subject.fingerprint == subject.fingerprint:
            if isinstance(subject, Unit) and known.unit.awaits and not subject.awaits:
                return Sighting(subject, now)
            known.subject = subject
            return known
        mark, since = self._earlier.get(subject.name, (None, now))
        if mark and mark == digest(subject.fingerprint):
            return Sighting(subject, min(since, now), objected_since=min(since, now))
        return Sighting(subject, now)

    # A host that runs `drain` from cron must still, one day, give up on a file that never becomes ready.

    def remembered(self, sightings: Iterable[Sighting], wall_offset: float) -> str:
        unready = islice(sightings, MAX_REMEMBERED)
        return to_json(
            {
                s.subject.name: [digest(s.subject.fingerprint), math.ceil(s.since + wall_offset)]
                for s in unready
            }
        )

    def remember(self, text: str, wall_offset: float) -> None:
        self._earlier = {
            name: (mark, since - wall_offset) for name, (mark, since) in json.loads(text).items()
        }

    def forget(self, sightings: Iterable[Sighting]) -> None:
        for sighting in sightings:
            self.by_name.pop(sighting.subject.name, None)
