"""The homes of items' files, for code that has no poller: the shared one, and a job's as a client sees it."""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple, TypeVar, TypeVarTuple, cast

from jobflow.files.destination import Destination, Location
from jobflow.files.in_place import InPlaceFiles, WithInputsLeft
from jobflow.files.readiness import Immediately
from jobflow.files.settings import FileSettings
from jobflow.files.store import FileStore
from jobflow.files.systems import Place
from jobflow.model import rules
from jobflow.model.context import Slot
from jobflow.model.fileset import SHARED_HOME, FileSet, home_of
from jobflow.model.filestore import FileContext, ItemFiles
from jobflow.model.found import Found
from jobflow.protocols.clock import Clock
from jobflow.protocols.store import Record, Store
from jobflow.runtime.ids import random_hex
from jobflow.runtime.threads import Threads
from jobflow.values.errors import ConfigError

T = TypeVar("T")
Args = TypeVarTuple("Args")


class _NoJob(NamedTuple):
    """As much of a job as the file code asks for."""

    name: str
    poller: None = None


class Home:
    """As much of a `FileContext` as it takes to read, write, file and sweep, though not to poll."""

    #: The seconds between looks for a folder that is out of reach.
    interval = 2

    def __init__(
        self, name: str, store: Store, clock: Clock, make: Callable[[FileContext], ItemFiles], stored_as: str
    ) -> None:
        self.job = _NoJob(name)
        self.stored_as = stored_as
        self.store = store
        self.clock = clock
        self.slot = Slot(clock.now(), clock.time())
        self._threads = Threads(8, clock, patience=2)
        self.files = make(cast(FileContext, self))

    @cached_property
    def station(self) -> str:
        return random_hex(8)

    async def run_sync(self, function: Callable[[*Args], T], *args: *Args) -> T:
        return await self._threads.run(function, *args)

    def retire(self) -> None:
        self._threads.retire()

    def record_of(self, found: Found, item_id: str, files: FileSet, failure: str | None) -> Record:
        now = self.clock.time()
        return rules.with_files(rules.created(item_id, self.job.name, now), files, now)

    def announce(self, records: Sequence[Record]) -> None:
        """No item ends here that a job has had."""


def shared_place(files: Location | Destination) -> Place:
    try:
        return (files if isinstance(files, Destination) else Destination(files)).place()
    except ConfigError as error:
        raise ConfigError(f"files= is not a folder's path, its URL or a Destination. {error}") from None


def files_at(places: Sequence[Place], context: FileContext) -> ItemFiles:
    """For a folder with its `done` and `failed`, or for one alone whose files are left in place."""
    if len(places) == 1:
        return InPlaceFiles(places[0], context, patience=math.inf, independent=False)
    settings = FileSettings(
        root=places[0],
        done=places[1],
        failed=places[2],
        ready=Immediately(),
        give_up_after=timedelta(0),
        keep="forever",
        priority=0,
        tags=None,
        is_made=context.job.name == SHARED_HOME,
    )
    return FileStore(settings, context)


def shared_places(root: Place) -> list[Place]:
    return [root, root.joined("done"), root.joined("failed")]


def files_of(record: Record, files_in: Callable[[str], ItemFiles]) -> ItemFiles | WithInputsLeft:
    """What looks after an item's files. `files_in` gives that of a home."""
    own = files_in(home_of(record))
    return WithInputsLeft(files_in(record.origin), own) if FileSet.of(record).left else own
