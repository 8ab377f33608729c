"""Which marker vouches for which file. One that came before its file is left over from an earlier one."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jobflow.files.names import spellings
from jobflow.pollers.folder.units import Unit
from jobflow.protocols.filesystem import Entry

#: The seconds by which a marker may seem older than its file, as when times are rounded or set at close.
TIME_SLACK = 2


class _Pair(NamedTuple):
    """A marker as the last listing showed it."""

    marker: Entry
    is_new: bool
    vouches: bool


class Markers:
    """The markers in a folder, by the name of the file or subfolder that each is for.

    The order of two listings says which came first. Only where both appear at once are their times compared,
    since those may be copied from elsewhere.
    """

    def __init__(self) -> None:
        self._pairs: dict[str, _Pair] = {}
        self._versions: dict[str, tuple[str, float]] = {}  # of all that needs a marker

    def update(self, markers: Mapping[str, Entry], units: Iterable[Unit]) -> None:
        versions, pairs = {}, {}
        for unit in units:
            for each in [unit] if unit.is_folder else unit.files:
                versions[each.name] = each.fingerprint, each.modified
        for spelled, marker in markers.items():
            name = next(filter(versions.__contains__, spellings(spelled)), spelled)
            version, old = versions.get(name), self._pairs.get(name) or self._pairs.get(spelled)
            if old and (old.marker.fingerprint, old.marker.modified) != (marker.fingerprint, marker.modified):
                old = None
            if version is not None and version == self._versions.get(name):
                vouches = old is None or old.vouches
            else:
                # A listing is not one instant, so it may show a marker and miss the last write before it.
                slack = TIME_SLACK if old is None else 0
                is_recent = version is not None and marker.modified >= version[1] - slack
                vouches = is_recent and (old is None or old.is_new)
            pairs[name] = _Pair(marker, old is None, vouches)
        self._pairs, self._versions = pairs, versions

    def of(self, unit: Unit) -> list[Entry]:
        """Those that are beside its files, whether they vouch for them or not."""
        return [self._pairs[name].marker for name in unit.marked_names if name in self._pairs]

    def is_stale(self, name: str) -> bool:
        return name in self._pairs and not self._pairs[name].vouches

    def unmarked(self, unit: Unit) -> list[str]:
        return [name for name in unit.marked_names if name not in self._pairs or self.is_stale(name)]
