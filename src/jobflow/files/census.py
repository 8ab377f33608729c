"""A census of jobs' folders: every file that is there, and what the records say of it. It changes nothing."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple, TypeAlias

import attrs

from jobflow.files.archive import PRIVATE, Try
from jobflow.files.listing import read_text, walk
from jobflow.files.locations import locations
from jobflow.files.names import OURS, job_folder, join, leaf
from jobflow.files.reasons import is_reason
from jobflow.files.sentinel import MARKER
from jobflow.files.settings import FileSettings
from jobflow.files.spool import Unique, is_same_store
from jobflow.files.staging import Pending
from jobflow.files.systems import Place
from jobflow.files.systems.streams import content_hash
from jobflow.files.transfer import PARTIAL
from jobflow.files.view import FolderView, view_of
from jobflow.model.fileset import SHARED_HOME, SPOOLED, ArchiveName, FileRef, FileSet, FileState, home_of
from jobflow.model.job import Job
from jobflow.protocols.filesystem import Entry
from jobflow.protocols.store import Record
from jobflow.state.scopes import KnownFolder
from jobflow.values.data import describe_error
from jobflow.values.errors import FolderUnavailableError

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
    archives: Mapping[ArchiveName, Place]
    view: FolderView | None  # None if files do not arrive in the root, as with mail
    marker_suffix: str | None
    stored_as: str = ""

    @property
    def folder(self) -> str:
        """The name of its spool."""
        return job_folder(self.stored_as or self.job)

    def is_marker(self, name: str) -> bool:
        return self.marker_suffix is not None and name.endswith(self.marker_suffix)


def site_of(job: Job) -> Site | None:
    """None for a job that takes no files, or leaves them in place."""
    if (view := view_of(job)) and view.outputs:
        suffix = getattr(getattr(job.poller, "ready", None), "marker_suffix", None)
        return Site(job.name, view.root, {"done": view.outputs[0], "failed": view.outputs[1]}, view, suffix)
    if isinstance(file_settings := getattr(job.poller, "file_settings", None), FileSettings):
        return Site(
            job.name,
            file_settings.root,
            {"done": file_settings.done, "failed": file_settings.failed},
            None,
            None,
        )
    return None


def places_of(job: Job) -> list[Place]:
    """A job's folder, and its `done` and `failed` if it has them."""
    if job.poller is not None and (site := site_of(job)):
        return [site.root, *site.archives.values()]
    return [view.root] if (view := view_of(job)) else []


@attrs.define
class Spot:
    """A file that was seen."""

    job: str
    state: str | None  # None for what is no input: a marker, a reason, a handler's output or a second copy
    place: Place
    entry: Entry
    digest: str | None
    why_stranded: str = ""
    item_id: str | None = None  # that its private name points to
    is_accounted_for: bool = False

    def may_be_output(self, pruned_to: float | None) -> bool:
        """Only a record tells an output from an input, and those up to `pruned_to` may be gone."""
        is_old = pruned_to is not None and self.entry.modified <= pruned_to
        return is_old and self.state in ("done", "failed") and not self.is_accounted_for


class Census:
    """Call `list_folders`, and then `match` with all the records. Both block."""

    def __init__(
        self, sites: Sequence[Site], owner: str, hashes: dict[tuple[str, str], str] | None, now: float
    ) -> None:
        """With `hashes`, files are read. It keeps their digests for the next census."""
        self._now = now
        self._pending: dict[str, Pending] = {}  # by address, for files that are written ahead of a commit
        self._sites = {site.job: site for site in sites}
        self._owner = owner
        self._hashes = hashes
        self._absent: set[Place] = set()
        self._versions: dict[str | None, int | None] = {}  # of the records that private names point to
        self._spooled: dict[str, str] = {}  # by address: its item's folder
        self._open: set[str] = set()  # the folders in which records expect files
        self._noted: list[Discrepancy] = []
        self._changed: list[Discrepancy] = []
        self.spots: dict[str, Spot] = {}  # by real address

    def list_folders(self, known_folders: Mapping[str, KnownFolder], store_jobs: Collection[str]) -> None:
        """In the order that files travel, so that one which moves on meanwhile is not overlooked."""
        sites = [
            site
            for site in self._sites.values()
            if _is_set_up(site, known_folders.get(site.stored_as or site.job))
        ]
        views = [site.view for site in sites if site.view]
        for site in sites:
            if site.view:
                self._list_inbox(site, site.view, views, [s.root for s in sites if s.job == SHARED_HOME])
        others = {job_folder(job) for job in store_jobs} - {site.folder for site in self._sites.values()}
        for root in dict.fromkeys(site.root for site in sites):
            self._list_spools(root, [site for site in sites if site.root == root], others)
        archives = {place: (site, name) for site in sites for name, place in site.archives.items()}
        apart = {place.real_address for place in (*archives, *(site.root for site in sites))}
        for place, (site, name) in archives.items():
            self._list_archive(site, name, place, apart)
        self._versions = dict.fromkeys(spot.item_id for spot in self.spots.values())

    def _list_inbox(
        self, site: Site, view: FolderView, views: Iterable[FolderView], ours: Iterable[Place]
    ) -> None:
        with reaching(site.root):
            for entry in view.entries(view.excluded(views, ours)):
                name = leaf(entry.name)
                if view.patterns.matches(name) and not view.ignores(name) and not site.is_marker(name):
                    self._see(site.job, "inbox", site.root, entry)

    def _list_spools(self, root: Place, sites: Sequence[Site], others: Collection[str]) -> None:
        jobs = {site.folder: site.job for site in sites}

        def is_spool(folder: str) -> bool:
            return "/" in folder or ("." not in folder and folder not in others)

        with reaching(root), suppress(FileNotFoundError):
            for entry in walk(root.filesystem, join(root.path, OURS), is_spool):
                parts = entry.name.split("/", 2)
                if len(parts) < 3:
                    continue
                (job, folder, name), entry = parts, entry._replace(name=f"{OURS}/{entry.name}")
                state = None if name.startswith(OURS) else "stranded"
                if spot := self._see(jobs.get(job, job), state, root, entry):
                    self._spooled[join(root.real_address, entry.name)] = f"{job}/{folder}"
                    is_ours = is_same_store((unique := Unique.parse(folder)).owner, self._owner)
                    spot.item_id = unique.item if is_ours else None
                    if is_ours and (pending := Pending.of(unique)):
                        self._pending[join(root.real_address, entry.name)] = pending
                    spot.why_stranded = "no record accounts for it" if is_ours else "another store took it"
                    if job not in jobs:
                        spot.why_stranded = "this store knows no such job"

    def _list_archive(self, site: Site, archive: ArchiveName, place: Place, apart: Collection[str]) -> None:
        def enter(folder: str) -> bool:
            return leaf(folder) != OURS and join(place.real_address, folder) not in apart

        with reaching(place):
            try:
                for entry in walk(place.filesystem, place.path, enter):
                    name = leaf(entry.name)
                    if entry.name.startswith(OURS):
                        self._see_private(site, place, entry)
                    else:
                        explains = place == site.archives["failed"] and is_reason(name)
                        self._see(
                            site.job, None if explains or site.is_marker(name) else archive, place, entry
                        )
            except FileNotFoundError:
                if site.root.path_to(place) is None:  # below the root, its marker vouches for it
                    self._absent.add(place)

    def _see_private(self, site: Site, place: Place, entry: Entry) -> None:
        if spot := self._see(site.job, None if leaf(entry.name) == PARTIAL else "stranded", place, entry):
            attempt = Try.parse(entry.name.removeprefix(f"{PRIVATE}/").partition("/")[0])
            spot.item_id = attempt.item if attempt else None
            spot.why_stranded = "it was left under a private name"

    def _see(self, job: str, state: str | None, place: Place, entry: Entry) -> Spot | None:
        if entry.kind != "file":
            return None
        address, content = join(place.real_address, entry.name), None
        if self._hashes is not None and (content := self._hashes.get((address, entry.fingerprint))) is None:
            try:
                content = content_hash(place.filesystem, join(place.path, entry.name)).hex()
            except FileNotFoundError:  # it has moved on
                return None
            self._hashes[address, entry.fingerprint] = content
        return self.spots.setdefault(address, Spot(job, state, place, entry, content))

    def match(self, records: Iterable[Record]) -> None:
        for record in records:
            if site := self._sites.get(home_of(record)):
                files = FileSet.of(record)
                if record.id in self._versions:
                    self._versions[record.id] = record.version
                for ref in files.refs:
                    self._match_file(site, record, files, ref)
                if record.file_state in SPOOLED:
                    self._open.update(f"{site.folder}/{u}" for u in (files.unique, files.previous))

    def _match_file(self, site: Site, record: Record, files: FileSet, ref: FileRef) -> None:
        def line(kind: Kind, detail: str) -> Discrepancy:
            return Discrepancy(kind, detail, site.job, (address,), record.id, None, record.version)

        archive, state = site.archives[files.archive or "failed"], record.state
        if ref.filed_as is not None and archive in self._absent:
            raise FolderUnavailableError(f"The folder {archive.address!r} does not exist. Is it mounted?")
        spool = join(site.root.real_address, f"{OURS}/{site.folder}")
        places = {
            join(archive.real_address if in_archive else spool, path): is_shared
            for in_archive, path, is_shared in locations(record.file_state, files, ref)
        }
        seen = [
            (self.spots[address], is_shared) for address, is_shared in places.items() if address in self.spots
        ]
        ours = [spot for spot, is_shared in seen if not is_shared or _holds(spot, ref)]
        for spot in ours:
            spot.is_accounted_for = True
            if record.parent is not None:  # it was made here, and did not arrive
                spot.digest = None
            if spot.state != "inbox":  # one job's `done` may be the next one's inbox
                counts = ref.role == "input" and spot is ours[0]
                spot.job = site.job
                spot.state = ("failed" if state == "cancelled" else state) if counts else None

        if ref.role != "input" or record.file_state in (
            FileState.EXPIRING,
            FileState.DELETING,
            FileState.DISCARDING,
            FileState.DELETED,
        ):
            return
        address = next(iter(places), join(archive.real_address, ref.name))
        if record.ended is not None and record.file_state != FileState.FILED:
            self._noted.append(line("unfiled", f"its item is {state}, and a running engine will file it"))
        elif ours or state == "running" or record.file_state == FileState.UPGRADING:
            return
        elif files.archive == "failed":
            self._noted.append(line("missing", "it was removed from failed, or changed there"))
        elif files.archive is None:
            self._noted.append(line("missing", f"its item is {state}, and it is not in the queue folder"))
        elif seen:  # a consumer may empty `done`, but what is still there must be what was filed
            self._changed.append(line("missing", "it was changed after it was filed in done"))

    @property
    def makers(self) -> set[str]:
        """The items whose attempts may be writing files."""
        return {pending.maker for pending in self._pending.values() if pending.maker}

    def discrepancies(self, makers: Mapping[str, Record]) -> Iterator[Discrepancy]:
        for address, spot in self.spots.items():
            if spot.state != "stranded":
                continue
            pending = self._pending.get(address)
            is_on_its_way = pending and pending.may_commit(makers.get(pending.maker or ""), self._now)
            if is_on_its_way or self._spooled.get(address) in self._open:  # or it lies beside an input
                spot.state = None
            else:
                version = self._versions.get(spot.item_id)
                yield Discrepancy(
                    "stranded", spot.why_stranded, spot.job, (address,), spot.item_id, None, version
                )
        yield from self._noted
        # A name that a later item's file has is no longer the earlier one's.
        spots = ((line, self.spots.get(line.paths[0])) for line in self._changed)
        yield from (
            line for line, spot in spots if spot and not spot.is_accounted_for and spot.state != "inbox"
        )


def _holds(spot: Spot, ref: FileRef) -> bool:
    """Whether a file with a shared name is the one that was filed."""
    if spot.entry.fingerprint == ref.fingerprint:
        return True
    if ref.digest is not None and spot.entry.size == ref.size:
        with suppress(FileNotFoundError):
            return (
                content_hash(spot.place.filesystem, join(spot.place.path, spot.entry.name)).hex()
                == ref.digest
            )
    return False


def _is_set_up(site: Site, known: KnownFolder | None) -> bool:
    """False for a mail folder that is yet to be made. Raises unless this is the folder the store knows."""
    root, (known_id, places) = site.root, known or KnownFolder()
    places = places if known_id else ()
    if site.view is None and root.address not in places and root.filesystem.stat(root.path) is None:
        return False
    with reaching(root):
        found = read_text(root.filesystem, join(root.path, MARKER))
    if found is None and root.address in places:
        raise FolderUnavailableError(f"The folder {root.address!r} has no {MARKER}. Is it mounted?")
    if found and root.address in places and found.strip() not in ("", known_id):
        raise FolderUnavailableError(
            f"The folder {root.address!r} is not the one that {site.job!r} worked in: its {MARKER} differs."
        )
    return True


@contextmanager
def reaching(place: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FolderUnavailableError(
            f"The folder {place.address!r} cannot be audited. {describe_error(error)}"
        ) from error
