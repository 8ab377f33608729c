"""Whether this station can reach the folders that its items' files are in."""

from collections import defaultdict
from collections.abc import Collection

from jobflow.engine.shared.loader import FilesContext, JobLoader
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.model.fileset import SHARED_HOME
from jobflow.model.filestore import ItemFiles
from jobflow.model.reports import Wait
from jobflow.protocols.clock import Bell
from jobflow.values.data import describe_error
from jobflow.values.errors import FolderUnavailableError, StoreUnavailableError

_REASON = "unreachable"


class Mounts(Service):
    """Pauses the jobs whose folders are out of reach, and looks for those until they are back."""

    name = "check of folders"

    def __init__(self, runtime: Runtime, loader: JobLoader) -> None:
        self._runtime = runtime
        self._loader = loader
        self._sources: dict[str, set[str]] = defaultdict(set)  # for each job, whose files its items have
        self._unreachable: dict[str, str] = {}  # homes that are not known to be reachable, and why
        self._bells: dict[str, Bell] = {}
        self._checking: set[str] = set()
        self.served: set[str] = set()  # the homes whose files this station has to do with
        runtime.topics.jobs_changed.subscribe(self._jobs_changed)
        runtime.topics.drain_began.subscribe(self._recheck)

    @property
    def idle(self) -> bool:
        return not self._checking

    def _jobs_changed(self, names: Collection[str], redefined: Collection[str]) -> None:
        if redefined:
            self.start()

    def start(self) -> None:
        """Follow each folder's items along `then`, and check the folders that lead to a job run here."""
        runtime = self._runtime
        for home in [job.name for job in runtime.jobs.values() if job.poller]:
            if self._loader.files_context(home) is None:
                continue
            step: str | None = home
            while step is not None and step in runtime.jobs and home not in self._sources[step]:
                self._sources[step].add(home)
                if runtime.jobs.runs(step):
                    self.check_again(home)
                step = runtime.jobs[step].then
            if runtime.jobs.polls(home):
                self.served.add(home)

    def files_in(self, home: str, job: str) -> ItemFiles:
        """For an item of `job`."""
        try:
            files = self._loader.files_in(home)
        except FolderUnavailableError as error:
            message = f"An item of {job!r} cannot be run here. {error}"
            self._runtime.health.report_problem(job, f"folder of {home}", message)
            raise
        self._runtime.health.resolve(job, f"folder of {home}")
        self.served.add(home)
        return files

    def is_unreachable(self, home: str) -> bool:
        return home in self._unreachable

    def check_again(self, home: str, job: str | None = None) -> None:
        """Claim no items that need this folder until it has been seen again."""
        # A job whose items may have no files at all must not be paused for the shared home.
        if job is not None and home != SHARED_HOME and self._loader.files_context(home) is not None:
            self._sources[job].add(home)
        if home not in self._unreachable and (context := self._loader.files_context(home)):
            self.served.add(home)
            self._unreachable[home], self._bells[home] = "its folder is being checked", Bell()
            self._checking.add(home)
            self._runtime.tasks.start_soon(self._await_folder, context)
        self._pause_jobs(home)

    def _recheck(self) -> None:
        for home in self._bells:
            self.check_now(home)

    def check_now(self, home: str) -> None:
        """If a folder is out of reach, do not wait for its next check."""
        if bell := self._bells.get(home):
            self._checking.add(home)
            bell.ring()

    async def _await_folder(self, context: FilesContext) -> None:
        runtime, home = self._runtime, context.job.name
        assert context.files is not None
        while self._loader.files_context(home) is context:
            try:
                await context.files.connect(create=False)
                break
            except StoreUnavailableError:
                pass
            except Exception as error:
                cause = str(error) if isinstance(error, FolderUnavailableError) else describe_error(error)
                self._unreachable[home] = (
                    f"{runtime.settings.host} cannot reach the folder of {home!r}. {cause}"
                )
                runtime.health.report_problem(home, "folder", self._unreachable[home])
                self._checking.discard(home)
                self._pause_jobs(home)
                runtime.activity.changed()
            await runtime.clock.wait(context.interval, self._bells[home], pace="routine")
        del self._unreachable[home], self._bells[home]
        self._checking.discard(home)
        runtime.health.resolve(home, "folder")
        self._pause_jobs(home)
        runtime.topics.folder_returned.publish()
        runtime.activity.changed()

    def _pause_jobs(self, home: str) -> None:
        """A job with several sources goes on while any can be reached; the others' items are put back."""
        eligibility = self._runtime.eligibility
        for job, homes in self._sources.items():
            if home not in homes:
                continue
            if homes <= self._unreachable.keys():
                eligibility.pause(job, Wait(_REASON, self._unreachable[min(homes)], blocker=min(homes)))
            else:
                eligibility.resume(job, _REASON)
