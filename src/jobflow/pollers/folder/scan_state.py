"""What has been seen in a folder, and for how long it has been unchanged."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from jobflow.files.in_place import missing_folder
from jobflow.files.names import OURS, digest, leaf
from jobflow.files.view import FolderView
from jobflow.model.reports import Wait
from jobflow.pollers.folder.backlog import Backlog, Sighting
from jobflow.pollers.folder.markers import Markers
from jobflow.pollers.folder.units import Batch, Companions, Subfolders, Unit
from jobflow.protocols.filesystem import Entries, Entry
from jobflow.state.scopes import UnreadyFiles
from jobflow.values.data import describe_error

logger = logging.getLogger(__name__)

MAX_REMEMBERED = 1000

_LITTER = ("thumbs.db", "ehthumbs.db", "desktop.ini", ".ds_store")
_IGNORED = Wait("ignored", "its name marks it as hidden or temporary")
_NOT_PLAIN = {
    "link": "it is a link, and links are not followed",
    "other": "it is not a plain file",
    "unsafe": "its name cannot be used safely on this filesystem, or it cannot be examined",
}


class _Listing(NamedTuple):
    """All that one look at a folder showed."""

    entries: Entries
    subfolders: list[str]


class _Sieve:
    """Tells the inputs in one listing from the rest, and keeps what must be known of the rest."""

    def __init__(self, view: FolderView, marker_suffix: str | None) -> None:
        self._view = view
        self._marker_suffix = marker_suffix
        self.markers: dict[str, Entry] = {}
        self.unfinished: list[str] = []  # what a subfolder must wait for
        self.passed_over: dict[str, Wait] = {}

    def unreadable(self, folder: str, error: OSError) -> None:
        self.unfinished.append(f"{folder}/")
        self.passed_over[f"{folder}/"] = Wait("blocked", f"it cannot be listed ({describe_error(error)})")

    def is_input(self, entry: Entry) -> bool:
        view, name = self._view, leaf(entry.name)
        if self._marker_suffix and name.endswith(self._marker_suffix) and entry.kind == "file":
            self.markers[entry.name.removesuffix(self._marker_suffix)] = entry
        elif view.ignores(name):
            if not name.startswith((OURS, "._")) and name.lower() not in _LITTER:
                self.unfinished.append(entry.name)
                self.passed_over[entry.name] = _IGNORED
        elif not view.patterns.matches(name):
            if view.patterns.matches_in_any_case(name):
                detail = f"it matches {view.patterns} only in another letter case"
                self.passed_over[entry.name] = Wait("other_case", detail)
        elif entry.kind != "file":
            self.passed_over[entry.name] = Wait("blocked", _NOT_PLAIN[entry.kind])
        else:
            return True
        return False


class ScanState:
    """The last listing of a folder, sorted into work that waits, markers, and files that are passed over."""

    def __init__(
        self,
        view: FolderView,
        batch: Batch | None,
        marker_suffix: str | None,
        job: str,
        is_new: Callable[[Unit], bool],
    ) -> None:
        self._is_new = is_new
        self._view = view
        self._batch = batch
        self._marker_suffix = marker_suffix
        self._job = job
        self._earlier: dict[str, tuple[str, float]] = {}
        self.backlog = Backlog()
        self.markers = Markers()
        self.passed_over: dict[str, Wait] = {}
        self.listed = 0
        self._excluded = frozenset[str]()
        self._settled: _Listing | None = None  # the last listing, if it held nothing to take
        self.names: Sequence[str] = ()  # of all units, new or not
        self.subfolders: list[str] = []
        self.is_complete = False  # whether the listing can be trusted to show what is missing

    def refresh(self, excluded: frozenset[str], monotonic: Callable[[], float]) -> None:
        """List the folder. It blocks. A listing that fails changes nothing."""
        sieve = _Sieve(self._view, self._marker_suffix)
        try:
            listing = self._list(excluded, sieve.unreadable)
        except (FileNotFoundError, NotADirectoryError):
            raise missing_folder(self._view.root) from None
        if listing == self._settled and not sieve.passed_over:
            return
        self.subfolders = listing.subfolders
        self.is_complete = bool(listing.entries) and not sieve.passed_over
        now = monotonic()  # after the listing, which may have been slow

        files = filter(sieve.is_input, listing.entries)
        if isinstance(self._batch, Companions | Subfolders):
            units = self._batch.units(list(files), sieve.unfinished)
        else:
            units = map(Unit.single, files)
        if self._marker_suffix:
            units = iter(listed := list(units))
            self.markers.update(sieve.markers, listed)
        names, backlog = [], Backlog()
        for unit in units:
            names.append(unit.name)
            if self._is_new(unit):
                backlog.put(self._sighting(unit, now))

        self._log_news(sieve.passed_over)
        self.names, self.backlog = tuple(names), backlog
        self.passed_over = sieve.passed_over
        self.listed, self._earlier, self._excluded = len(listing.entries), {}, excluded
        self._settled = None if backlog or sieve.passed_over or sieve.markers else listing

    def _list(self, excluded: frozenset[str], on_error: Callable[[str, OSError], None] | None) -> _Listing:
        subfolders: list[str] = []
        return _Listing(Entries(self._view.entries(excluded, on_error, subfolders.append)), subfolders)

    def _log_news(self, passed_over: Mapping[str, Wait]) -> None:
        folder = self._view.root.address
        for name, wait in passed_over.items():
            if wait.reason != "ignored" and name not in self.passed_over:
                logger.warning("Job %r leaves %r in %r: %s", self._job, name, folder, wait.detail)

    @property
    def is_settled(self) -> bool:
        """Whether the last listing held nothing to take, and nothing to report."""
        return self._settled is not None

    def is_as_listed(self) -> bool:
        """Whether a folder that was settled is still the same. It blocks, and changes nothing."""
        return self._list(self._excluded, None) == self._settled

    def _sighting(self, unit: Unit, now: float) -> Sighting:
        known = self.backlog.get(unit.name)
        if known is not None and known.unit.fingerprint == unit.fingerprint:
            if known.unit.lacks and not unit.lacks:
                return Sighting(unit, now)
            known.unit = unit
            return known
        mark, since = self._earlier.get(unit.name, (None, now))
        if mark and mark == digest(unit.fingerprint):
            return Sighting(unit, min(since, now), objected_since=min(since, now))
        return Sighting(unit, now)

    # A host that runs `drain` from cron must still, one day, give up on a file that never becomes ready.

    def remembered(self, unready: Iterable[str], wall_offset: float) -> UnreadyFiles:
        sightings = map(self.backlog.__getitem__, islice(unready, MAX_REMEMBERED))
        return UnreadyFiles(
            {s.unit.name: (digest(s.unit.fingerprint), math.ceil(s.since + wall_offset)) for s in sightings}
        )

    def remember(self, unready: UnreadyFiles, wall_offset: float) -> None:
        self._earlier = {name: (mark, since - wall_offset) for name, (mark, since) in unready.files.items()}

    def forget(self, sightings: Iterable[Sighting]) -> None:
        for sighting in sightings:
            self.backlog.discard(sighting.unit.name)
