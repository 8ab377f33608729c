"""Looking after files that are left where they are. Nothing here writes to their folder."""

from collections.abc import Sequence
from contextlib import ExitStack

from jobflow.files.duplicates import Duplicates
from jobflow.files.handles import StoredFile
from jobflow.files.names import join
from jobflow.files.steps import StepResult, commit_steps
from jobflow.files.systems import Place
from jobflow.model.files import Handles
from jobflow.model.fileset import FileRef, FileSet, FileState
from jobflow.model.filestore import FileCheck, FileContext, ItemFiles, LifetimesOf
from jobflow.protocols.filesystem import Entry
from jobflow.protocols.store import Record, Transition
from jobflow.values.errors import FolderUnavailableError, JobflowError

#: The seconds between looks for a file that is missing from a folder that seems to be empty.
RECHECK = 5
_TAKEN_EARLIER = (
    "its files were taken before done=None was set; give the job its done folder back to finish it"
)


class InPlaceFiles:
    """The `ItemFiles` of a job with `done=None`."""

    keep = None

    def __init__(self, root: Place, context: FileContext, *, patience: float, independent: bool) -> None:
        """With `independent`, the files of one item have their versions one by one, and not together."""
        self._root = root
        self.filesystem = root.filesystem
        self._context = context
        self._patience = patience
        self._independent = independent
        self.duplicates = Duplicates(context, root.filesystem, self._path_of)

    async def connect(self, *, create: bool) -> None:
        await self._context.run_sync(self.require)

    def require(self) -> None:
        """Raise unless the folder is within reach. It blocks."""
        if self.filesystem.stat(self._root.path) is None:
            self._listing()  # where folders are only prefixes, an empty one is not missing

    def _listing(self) -> Sequence[Entry]:
        try:
            return self.filesystem.list(self._root.path)
        except (FileNotFoundError, NotADirectoryError):
            raise missing_folder(self._root) from None

    def _path_of(self, files: FileSet, ref: FileRef) -> str:
        return join(self._root.path, ref.name)

    def handles(self, record: Record, copies: ExitStack | None, *, is_held: bool = False) -> Handles:
        files = FileSet.of(record)
        return Handles(
            [
                StoredFile(self.filesystem, self._path_of(files, r), r.name, r.size, copies)
                for r in files.inputs
            ]
        )

    def before_step(self, record: Record, now: float) -> FileCheck:
        files = FileSet.of(record)
        if files.unique:
            return FileCheck("unready", files, _TAKEN_EARLIER, 60)
        if record.failed_in is not None:
            return FileCheck("intact", files)
        gone, replaced = self._compare(files)
        if gone and self._listing():  # a mount may have been away for the first look, and be back by now
            gone, replaced = self._compare(files)
        elif gone:
            # With no marker of ours in it, an empty folder may as well be a dropped mount.
            since = now if files.unsettled_since is None else files.unsettled_since
            if now - since < self._patience:
                reason = f"{gone[0].name!r} is missing, and its folder is empty or not mounted"
                return FileCheck("unready", files._replace(unsettled_since=since), reason, RECHECK)
        files = files._replace(unsettled_since=None)
        if replaced:
            return self._without(files, replaced)
        if gone:
            return FileCheck("unusable", files, f"The file {gone[0].name!r} is no longer in its folder.")
        return FileCheck("intact", files)

    def before_commit(self, record: Record, now: float) -> FileCheck:
        files = FileSet.of(record)
        gone, replaced = self._compare(files)
        if gone:  # a handler may move its file on, but an outage must not pass for that
            self.require()
        if replaced and record.failed_in is None:
            return self._without(files, replaced)
        return FileCheck("intact", files)

    def _compare(self, files: FileSet) -> tuple[list[FileRef], list[FileRef]]:
        """The inputs that are gone, and those that were replaced."""
        gone, replaced = [], []
        for ref in files.inputs:
            entry = self.filesystem.stat(self._path_of(files, ref))
            if entry is None or entry.kind != "file":
                gone.append(ref)
            elif entry.fingerprint != ref.fingerprint:
                replaced.append(ref)
        return gone, replaced

    def _without(self, files: FileSet, replaced: Sequence[FileRef]) -> FileCheck:
        reason = f"{replaced[0].name!r} was replaced, and its new version makes an item of its own"
        rest = tuple(ref for ref in files.refs if ref not in replaced)
        if self._independent and rest:  # nothing would ever bring these up again
            return FileCheck("changed", files._replace(refs=rest), reason)
        return FileCheck("superseded", files, reason)

    async def finalize(
        self, records: Sequence[Record], lifetimes: LifetimesOf
    ) -> Sequence[Record | Exception | None]:
        duplicates = [record for record in records if record.file_state == FileState.IN_PLACE]
        reviewed = iter(await self.duplicates.review(duplicates))
        steps: list[StepResult] = []
        for record in records:
            if record.file_state == FileState.IN_PLACE:
                steps.append(next(reviewed))
            elif record.file_state == FileState.FILED:  # with no archive to look in, nothing is deleted
                steps.append(Transition(record._replace(finalize_at=None)))
            elif record.file_state == FileState.UPGRADING and record.ended and FileSet.of(record).archive:
                steps.append(Transition(record._replace(finalize_at=None)))  # until a retry asks for them
            else:
                steps.append(JobflowError(f"Item {record.id}: {_TAKEN_EARLIER}."))
        return await commit_steps(self._context, steps)


class WithInputsLeft:
    """The files of an item whose inputs are left in place, and whose outputs are in the shared home."""

    def __init__(self, inputs: ItemFiles, outputs: ItemFiles) -> None:
        self._inputs = inputs
        self._outputs = outputs

    def handles(self, record: Record, copies: ExitStack | None, *, is_held: bool = False) -> Handles:
        inputs = self._inputs.handles(_inputs_alone(record), copies).inputs
        return Handles(inputs, self._outputs.handles(record, copies, is_held=is_held).outputs)

    def before_step(self, record: Record, now: float) -> FileCheck:
        check = _with_outputs(record, self._inputs.before_step(_inputs_alone(record), now))
        return self._outputs.before_step(record, now) if check.result == "intact" else check

    def before_commit(self, record: Record, now: float) -> FileCheck:
        return _with_outputs(record, self._inputs.before_commit(_inputs_alone(record), now))


def _inputs_alone(record: Record) -> Record:
    files = FileSet.of(record)
    return record._replace(files=FileSet("", files.left, unsettled_since=files.unsettled_since).encode())


def _with_outputs(record: Record, check: FileCheck) -> FileCheck:
    files = FileSet.of(record)._replace(left=check.files.refs, unsettled_since=check.files.unsettled_since)
    return check._replace(files=files)


def missing_folder(root: Place) -> FolderUnavailableError:
    return FolderUnavailableError(f"The folder {root.address!r} does not exist.")
