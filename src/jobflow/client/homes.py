"""How one client or engine reaches the files of items, wherever they are."""

from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import attrs

from jobflow.client.catalog import Catalog
from jobflow.files.homes import Home, files_at, shared_places
from jobflow.files.sentinel import MountSentinel
from jobflow.files.staging import Pending, Staging
from jobflow.files.store import FileStore
from jobflow.files.systems import Place, locate
from jobflow.model import rules
from jobflow.model.fileset import SHARED_HOME, FileSet
from jobflow.model.filestore import FilePoller, ItemFiles
from jobflow.model.job import Job
from jobflow.model.sources import Source
from jobflow.protocols.clock import Clock
from jobflow.protocols.store import Record, Store
from jobflow.runtime.threads import Threads
from jobflow.state.scopes import FOLDERS, KnownFolder
from jobflow.values.errors import ConfigError, StoreUnavailableError


class Homes:
    """Finds items' folders from the given jobs and `files=`, or else from the store's addresses."""

    def __init__(self, store: Store, clock: Clock, catalog: Catalog, threads: Threads) -> None:
        self._store = store
        self._clock = clock
        self._catalog = catalog
        self._threads = threads
        self._is_settled = False
        self._homes: dict[object, Home] = {}
        self.jobs: Mapping[str, Job] = {}
        self.place: Place | None = None  # of the shared home

    @property
    def shared(self) -> Home | None:
        if self.place is not None and SHARED_HOME not in self._homes:
            make = partial(files_at, shared_places(self.place))
            self._homes[SHARED_HOME] = Home(SHARED_HOME, self._store, self._clock, make, SHARED_HOME)
        return self._homes.get(SHARED_HOME)

    def settle(self, place: Place | None, default: Place | None) -> None:
        """`place` is the `files=` that was given, and `default` the store's own."""
        self.place, self._is_settled = place or default, place is not None

    async def find(self) -> Place | None:
        """The shared home's place. If none was given and the default is unused, one that the store knows."""
        if not self._is_settled and (known := (await FOLDERS.get(self._store, SHARED_HOME)).value).addresses:
            found, is_usable = await self._threads.run(_best_place, self.place, known)
            if found is not None and not self._is_settled:
                if found is not self.place and (unused := self._homes.pop(SHARED_HOME, None)):
                    unused.retire()
                self.place, self._is_settled = found, is_usable
        return self.place

    async def require_shared(self) -> Home:
        await self.find()
        if (home := self.shared) is None:
            raise ConfigError(
                "These files belong to no job's folder, and this store has no default place for them. "
                "Give the Engine or the Client files=, a folder or a URL that all hosts share."
            )
        return home

    async def shared_if_used(self) -> Home | None:
        """The shared home, if the store knows it or it has a marker, which outlasts a restore."""
        await self.find()
        if (home := self.shared) is None:
            return None
        known = (await FOLDERS.get(self._store, SHARED_HOME)).value
        assert isinstance(home.files, FileStore)
        return home if known.id or await home.run_sync(home.files.sentinel.read) else None

    def files_in(self, name: str) -> ItemFiles:
        if name == SHARED_HOME and (shared := self.shared):
            return shared.files
        job, entry = self.jobs.get(name), self._catalog.entries.get(name) or self._catalog.removed.get(name)
        folders, stored_as = entry.folders if entry else (), self._catalog.stored_as(name)
        if (home := self._homes.get((name, folders, stored_as))) is None:
            if job is not None and isinstance(job.poller, FilePoller):
                home = Home(name, self._store, self._clock, job.poller.item_files, stored_as)
            elif folders:
                home = Home(name, self._store, self._clock, partial(files_at, _places(folders)), stored_as)
            else:
                raise ConfigError(f"The folders of {name!r} are not known.")
            self._homes[name, folders, stored_as] = home
        return home.files

    async def receive(
        self, arrivals: Sequence[tuple[Record, Mapping[str, Source]]], *, host_commits: bool = False
    ) -> "Received":
        """Copy the files of new records into the shared home."""
        home, now = await self.require_shared(), self._clock.time()
        assert isinstance(home.files, FileStore)
        try:
            await home.files.connect(create=True)
        except StoreUnavailableError:
            # The store cannot hear of a new folder while the host's own transaction has SQLite's write lock.
            # The first engine that finds the folder's marker tells it.
            if not (host_commits and await home.run_sync(home.files.sentinel.accept_if_new)):
                raise
        staging = await home.files.staging(Pending(began=int(now)))

        def write() -> list[Record]:
            try:
                records = [rules.with_files(r, staging.new_item(r.id, files), now) for r, files in arrivals]
                staging.sync()
            except BaseException:
                staging.discard()
                raise
            return records

        return Received(await home.run_sync(write), staging, home, host_commits)

    def retire(self) -> None:
        for home in self._homes.values():
            home.retire()


def _places(addresses: Iterable[str]) -> list[Place]:
    """Those of one disk or server share a filesystem, or their archives would be marked as needing copies."""
    root, *others = map(locate, addresses)
    here = root.origin, root.server
    shared = (
        attrs.evolve(p, filesystem=root.filesystem) if (p.origin, p.server) == here else p for p in others
    )
    return [root, *shared]


def _best_place(current: Place | None, known: KnownFolder) -> tuple[Place | None, bool]:
    """A path that exists here and was not replaced by another folder, or else a URL.

    Failing both, a path that cannot be read, so that errors name it. The flag is false for that one.
    """
    unreadable: list[Place] = []

    def is_usable(place: Place) -> bool:
        try:
            if place.filesystem.stat(place.path) is None:
                return False
            return known.id is None or MountSentinel(place).read() in (None, "", known.id)
        except OSError:
            unreadable.append(place)
            return False

    places = [current] if current else []
    for address in known.addresses:
        with suppress(ConfigError):  # as for want of an extra
            places.append(locate(address))
    urls = [place for place in places if "://" in place.address]
    present = (place for place in places if place not in urls and is_usable(place))
    usable = next(chain(present, urls), None)
    return usable or next(iter(unreadable), None), usable is not None


class Received:
    """New records whose files are on disk, and which are yet to be added."""

    def __init__(self, records: Sequence[Record], staging: Staging, home: Home, host_commits: bool) -> None:
        self.records = records
        self._staging = staging
        self._home = home
        self._host_commits = host_commits

    async def keep_only(self, stored: Iterable[str]) -> None:
        """Keep the files of these ids, and delete the others, whose keys were taken."""
        ids = set(stored)
        if spare := [FileSet.of(record).unique for record in self.records if record.id not in ids]:
            await self._home.run_sync(self._staging.discard, spare)
        if not self._host_commits:  # or it may yet roll back
            await self._confirm(ids)

    async def confirm_stored(self) -> None:
        """Call it once the host has committed, which it may have done without the records."""
        await self._confirm(await self._home.store.get([record.id for record in self.records]))

    async def _confirm(self, ids: Container[str]) -> None:
        uniques = [FileSet.of(record).unique for record in self.records if record.id in ids]
        await self._home.run_sync(self._staging.confirm, uniques)
