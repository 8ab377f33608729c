"""Whether this station can reach the folders that its items' files are in."""

from collections import defaultdict
from collections.abc import Callable

from jobflow.engine.shared.context import JobContext
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.runtime import Station
from jobflow.model.reports import Wait
from jobflow.protocols.clock import Bell
from jobflow.protocols.store import Record
from jobflow.values.data import describe_error
from jobflow.values.errors import FolderUnavailableError, StoreUnavailableError

_REASON = "unreachable"


class Mounts:
    def __init__(self, station: Station, loader: JobLoader, changed: Callable[[], None]) -> None:
        self._station = station
        self._loader = loader
        self._changed = changed
        self._sources: dict[str, set[str]] = defaultdict(set)  # for each job, whose files its items have
        self._doubted: dict[str, str] = {}  # origins that are not known to be reachable, and why
        self._bells: dict[str, Bell] = {}
        self.checking: set[str] = set()
        self.served: set[str] = set()  # the origins whose files this station has to do with

    def review(self) -> None:
        """Follow each folder's items along `then`, and check the folders that lead to a job run here."""
        station = self._station
        for origin in [job.name for job in station.jobs.values() if job.poller]:
            if self._loader.files_context(origin) is None:
                continue
            step: str | None = origin
            while step in station.jobs and origin not in self._sources[step]:
                self._sources[step].add(origin)
                if station.runs(step):
                    self.doubt(origin)
                step = station.jobs[step].then
            if station.polls(origin):
                self.served.add(origin)

    def context_for(self, record: Record) -> JobContext:
        context = self._loader.files_context(record.origin)
        if context is None:
            message = (
                f"An item of {record.job!r} has files in the folder of {record.origin!r}, a job that this "
                "engine lacks. List that job too; run= and poll= keep the engine from working on it."
            )
            self._station.report_problem(record.job, f"folder of {record.origin}", message)
            raise FolderUnavailableError(message)
        self.served.add(record.origin)
        return context

    def is_doubted(self, origin: str) -> bool:
        return origin in self._doubted

    def doubt(self, origin: str, job: str | None = None) -> None:
        """Claim no items that need this folder until it has been seen again."""
        if job is not None and self._loader.files_context(origin) is not None:
            self._sources[job].add(origin)
        if origin not in self._doubted and (context := self._loader.files_context(origin)):
            self.served.add(origin)
            self._doubted[origin], self._bells[origin] = "its folder is being checked", Bell()
            self.checking.add(origin)
            self._station.tasks.start_soon(self._await_folder, context)
        self._pause_jobs()

    def recheck(self) -> None:
        for origin, bell in self._bells.items():
            self.checking.add(origin)
            bell.ring()

    async def _await_folder(self, context: JobContext) -> None:
        station, origin = self._station, context.job.name
        assert context.files is not None
        while self._loader.files_context(origin) is context:
            try:
                await context.files.connect(create=False)
                break
            except StoreUnavailableError:
                pass
            except Exception as error:
                cause = str(error) if isinstance(error, FolderUnavailableError) else describe_error(error)
                self._doubted[origin] = (
                    f"{station.settings.host} cannot reach the folder of {origin!r}. {cause}"
                )
                station.report_problem(origin, "folder", self._doubted[origin])
                self.checking.discard(origin)
                self._pause_jobs()
                station.progress()
            await station.clock.wait(context.interval, self._bells[origin], pace="routine")
        del self._doubted[origin], self._bells[origin]
        self.checking.discard(origin)
        station.resolve(origin, "folder")
        self._pause_jobs()
        self._changed()

    def _pause_jobs(self) -> None:
        """A job with several sources goes on while any can be reached; the others' items are put back."""
        paused = self._station.paused
        for job, origins in self._sources.items():
            if job in paused and paused[job].reason != _REASON:
                continue
            if origins and origins <= self._doubted.keys():
                paused[job] = Wait(_REASON, self._doubted[min(origins)], blocker=min(origins))
            else:
                paused.pop(job, None)
