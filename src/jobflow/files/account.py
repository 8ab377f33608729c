"""A census of jobs' folders: every file that is there, and what the records say of it. It changes nothing."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple, TypeAlias

import attrs

from jobflow.core.data import describe_error
from jobflow.core.errors import FolderUnavailableError
from jobflow.core.filesystem import Entry
from jobflow.core.job import Job
from jobflow.core.parcel import Parcel, Piece, Shelf
from jobflow.core.store import Record
from jobflow.files.filing import REASON_SUFFIX
from jobflow.files.keeper import Custody
from jobflow.files.listing import content_hash, read_text, walk
from jobflow.files.marker import MARKER
from jobflow.files.names import OURS, digest, job_folder, join, leaf
from jobflow.files.recovery import item_id_of
from jobflow.files.shelves import is_same
from jobflow.files.systems import Place
from jobflow.files.view import FolderView, view_of

Kind: TypeAlias = Literal["stranded", "missing", "unfiled", "lost", "twice", "unknown"]


@attrs.frozen
class Discrepancy:
    """One line of an audit."""

    kind: Kind
    detail: str
    job: str | None = None
    paths: tuple[str, ...] = ()
    item_id: str | None = None
    digest: str | None = None
    #: The record's version. If it differs in a second look, the item is on the move.
    _version: int | None = attrs.field(default=None, repr=False)


class Site(NamedTuple):
    """The folders of one job."""

    job: str
    root: Place
    shelves: Mapping[Shelf, Place]
    view: FolderView | None  # None if files do not arrive in the root, as with mail
    marker_suffix: str | None

    def in_queue(self, unique: str, name: str) -> str:
        return join(self.root.address, f"{OURS}/{job_folder(self.job)}/{unique}/{name}")

    def is_marker(self, name: str) -> bool:
        return self.marker_suffix is not None and name.endswith(self.marker_suffix)


def site_of(job: Job) -> Site | None:
    """None for a job that takes no files, or leaves them in place."""
    if (view := view_of(job)) and view.outputs:
        suffix = getattr(getattr(job.poller, "ready", None), "marker_suffix", None)
        return Site(job.name, view.root, {"done": view.outputs[0], "failed": view.outputs[1]}, view, suffix)
    if isinstance(custody := getattr(job.poller, "custody", None), Custody):
        return Site(job.name, custody.root, {"done": custody.done, "failed": custody.failed}, None, None)
    return None


@attrs.define
class Spot:
    """A file that was seen."""

    job: str
    state: str | None  # None for what is no input: a marker, a reason, a handler's output or a draft
    entry: Entry
    digest: str | None
    why_stranded: str = ""


class Census:
    """Call `list_folders`, and then `match` with all the records. Both block."""

    def __init__(
        self, sites: Sequence[Site], owner: str, hashes: dict[tuple[str, Entry], str] | None
    ) -> None:
        """With `hashes`, files are read. It keeps their digests for the next census."""
        self._sites = {site.job: site for site in sites}
        self._owner = owner
        self._hashes = hashes
        self._absent: set[Place] = set()
        self._versions: dict[str, int] = {}  # of the records that have a folder in a queue
        self._queued: dict[str, tuple[str | None, str]] = {}  # by address: its item's id, and its folder
        self._open: set[str] = set()  # the folders in which records expect files
        self._queued_ids: set[str | None] = set()
        self._noted: list[Discrepancy] = []
        self.spots: dict[str, Spot] = {}  # by address

    def list_folders(self, known_folders: Mapping[str, str], store_jobs: Collection[str]) -> None:
        """In the order that files travel, so that one which moves on meanwhile is not overlooked."""
        sites = [site for site in self._sites.values() if _is_set_up(site, known_folders.get(site.job))]
        views = [site.view for site in sites if site.view]
        for site in sites:
            if site.view:
                self._list_inbox(site, site.view, views)
        others = {job_folder(job) for job in store_jobs if job not in self._sites}
        for root in dict.fromkeys(site.root for site in sites):
            self._list_queues(root, [site for site in sites if site.root == root], others)
        self._queued_ids = {item_id for item_id, _ in self._queued.values()}
        shelves = {place: (site, shelf) for site in sites for shelf, place in site.shelves.items()}
        apart = {place.address for place in (*shelves, *(site.root for site in sites))}
        for place, (site, shelf) in shelves.items():
            self._list_shelf(site, shelf, place, apart)

    def _list_inbox(self, site: Site, view: FolderView, views: Iterable[FolderView]) -> None:
        with _reaching(site.root):
            for entry in view.entries(view.excluded(views)):
                name = leaf(entry.name)
                if view.patterns.matches(name) and not view.ignores(name) and not site.is_marker(name):
                    self._see(site.job, "inbox", site.root, entry)

    def _list_queues(self, root: Place, sites: Sequence[Site], others: Collection[str]) -> None:
        place, jobs = root.joined(OURS), {job_folder(site.job): site.job for site in sites}

        def is_queue(folder: str) -> bool:
            return "/" in folder or ("." not in folder and folder not in others)

        with _reaching(root), suppress(FileNotFoundError):
            for entry in walk(place.filesystem, place.path, is_queue):
                parts = entry.name.split("/", 2)
                if len(parts) < 3 or parts[2].startswith(OURS):
                    continue
                item_id = item_id_of(parts[1], self._owner)
                if spot := self._see(jobs.get(parts[0], parts[0]), "stranded", place, entry):
                    folder = join(place.address, f"{parts[0]}/{parts[1]}/")
                    self._queued[folder + parts[2]] = item_id, folder
                    spot.why_stranded = "no record accounts for it" if item_id else "another store took it"
                    if parts[0] not in jobs:
                        spot.why_stranded = "this store knows no such job"

    def _list_shelf(self, site: Site, shelf: Shelf, place: Place, apart: Collection[str]) -> None:
        def enter(folder: str) -> bool:
            return leaf(folder) != OURS and join(place.address, folder) not in apart

        with _reaching(place):
            try:
                for entry in walk(place.filesystem, place.path, enter):
                    name = leaf(entry.name)
                    is_reason = place == site.shelves["failed"] and _is_reason(name)
                    is_input = not (is_reason or name.startswith(OURS) or site.is_marker(name))
                    self._see(site.job, shelf if is_input else None, place, entry)
            except FileNotFoundError:
                if not place.address.startswith(f"{site.root.address}/"):  # there, the marker vouches for it
                    self._absent.add(place)

    def _see(self, job: str, state: str | None, place: Place, entry: Entry) -> Spot | None:
        if entry.kind != "file":
            return None
        address, content = join(place.address, entry.name), None
        if self._hashes is not None and (content := self._hashes.get((address, entry))) is None:
            try:
                content = content_hash(place.filesystem, join(place.path, entry.name)).hex()
            except FileNotFoundError:  # it has moved on
                return None
            self._hashes[address, entry] = content
        return self.spots.setdefault(address, Spot(job, state, entry, content))

    def match(self, records: Iterable[Record]) -> None:
        for record in records:
            site, parcel = self._sites.get(record.origin), record.parcel and Parcel.decode(record.parcel)
            if site and parcel and parcel.unique:
                if record.id in self._queued_ids:
                    self._versions[record.id] = record.version
                for piece in parcel.pieces:
                    self._match_piece(site, record, parcel, piece)
                if parcel.shelf is None or parcel.recall_from:
                    self._open.update(site.in_queue(u, "") for u in (parcel.unique, parcel.recall_from) if u)

    def _match_piece(self, site: Site, record: Record, parcel: Parcel, piece: Piece) -> None:
        def note(kind: Kind, detail: str, address: str) -> None:
            line = Discrepancy(kind, detail, site.job, (address,), record.id, None, record.version)
            self._noted.append(line)

        state = "failed" if record.state == "cancelled" else record.state
        filed = parcel.shelf is not None and not parcel.recall_from
        addresses = self._addresses(site, parcel, piece)
        spots = [spot for spot in map(self.spots.get, addresses) if spot]
        # A name on a shelf is shared: once our file has left, a later one may have it.
        spots = [spot for spot in spots if spot.why_stranded or is_same(spot.entry, piece)]
        for spot in spots:
            if spot.state != "inbox":  # one job's `done` may be the next one's inbox
                spot.job, spot.state = site.job, state if piece.role == "input" else None
        if piece.role != "input" or not addresses:
            return
        if record.ended is not None and not filed:
            note("unfiled", f"its item is {record.state}, and a running engine will file it", addresses[0])
        elif not spots and filed and parcel.shelf == "failed":
            note("missing", "it was removed from failed, or changed there", addresses[0])
        elif not spots and state in ("waiting", "held") and not _may_be_elsewhere(parcel):
            note("missing", f"its item is {state}, and it is not in the queue folder", addresses[0])

    def _addresses(self, site: Site, parcel: Parcel, piece: Piece) -> list[str]:
        """Where a record allows a file to be. During a recall, that is anywhere on the way back."""
        addresses = []
        if parcel.shelf is None or parcel.recall_from:
            addresses += [site.in_queue(u, piece.name) for u in (parcel.unique, parcel.recall_from) if u]
        if parcel.shelf is not None and piece.filed_as is not None:
            shelf = site.shelves[parcel.shelf]
            if shelf in self._absent:
                raise FolderUnavailableError(f"The folder {shelf.address!r} does not exist. Is it mounted?")
            addresses.append(join(shelf.address, piece.filed_as))
            if parcel.recall_from:
                tag = parcel._replace(unique=parcel.recall_from).tag
                addresses.append(join(shelf.address, f"{OURS}-{tag}-{digest(piece.filed_as)}"))
        return addresses

    def discrepancies(self) -> Iterator[Discrepancy]:
        for address, (item_id, folder) in self._queued.items():
            if (spot := self.spots[address]).state != "stranded":
                continue
            if folder in self._open:  # a handler wrote it beside its input
                spot.state = None
            else:
                version = self._versions.get(item_id or "")
                yield Discrepancy("stranded", spot.why_stranded, spot.job, (address,), item_id, None, version)
        yield from self._noted


def _may_be_elsewhere(parcel: Parcel) -> bool:
    """An adopter may have come late, and a recall may have met a filing that was never recorded."""
    return parcel.adopted or (parcel.recall_from is not None and parcel.shelf is None)


def _is_reason(name: str) -> bool:
    """If its name was taken, a reason has an item's tag before the extension."""
    stem, _, extension = REASON_SUFFIX.rpartition(".")
    return f"{stem}." in name and name.endswith(f".{extension}")


def _is_set_up(site: Site, note: str | None) -> bool:
    """False for a mail folder that is yet to be made. Raises unless this is the folder the store knows."""
    root, (known_id, places) = site.root, json.loads(note) if note else (None, ())
    if site.view is None and root.address not in places and root.filesystem.stat(root.path) is None:
        return False
    with _reaching(root):
        found = read_text(root.filesystem, join(root.path, MARKER))
    if found is None and root.address in places:
        raise FolderUnavailableError(f"The folder {root.address!r} has no {MARKER}. Is it mounted?")
    if found and root.address in places and found.strip() not in ("", known_id):
        raise FolderUnavailableError(
            f"The folder {root.address!r} is not the one that {site.job!r} worked in: its {MARKER} differs."
        )
    return True


@contextmanager
def _reaching(place: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FolderUnavailableError(
            f"The folder {place.address!r} cannot be audited. {describe_error(error)}"
        ) from error
