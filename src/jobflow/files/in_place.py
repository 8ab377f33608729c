"""Looking after files that are left where they are. Nothing here writes to their folder."""

from collections.abc import Sequence
from contextlib import ExitStack

from jobflow.core.context import Context
from jobflow.core.errors import FolderUnavailableError, JobflowError
from jobflow.core.filesystem import Entry
from jobflow.core.keeper import Finding
from jobflow.core.parcel import Parcel, Piece
from jobflow.core.store import Record
from jobflow.files.handles import StoredFile
from jobflow.files.keeper import are_in_place, parcel_of
from jobflow.files.names import join
from jobflow.files.systems import Place

#: The seconds between looks for a file that is missing from a folder that seems to be empty.
RECHECK = 5
_TAKEN_EARLIER = (
    "its files were taken before done=None was set; give the job its done folder back to finish it"
)


class InPlaceKeeper:
    def __init__(self, root: Place, context: Context, *, patience: float, independent: bool) -> None:
        """With `independent`, the files of one item have their versions one by one, and not together."""
        self._root = root
        self._context = context
        self._patience = patience
        self._independent = independent

    async def connect(self, *, create: bool) -> None:
        await self._context.run_sync(self.require)

    def require(self) -> None:
        """Raise unless the folder is within reach. It blocks."""
        if self._root.filesystem.stat(self._root.path) is None:
            self._listing()  # where folders are only prefixes, an empty one is not missing

    def _listing(self) -> Sequence[Entry]:
        try:
            return self._root.filesystem.list(self._root.path)
        except (FileNotFoundError, NotADirectoryError):
            raise missing_folder(self._root) from None

    def path_of(self, parcel: Parcel, piece: Piece) -> str:
        return join(self._root.path, piece.name)

    def files(self, parcel: Parcel, cleanup: ExitStack | None = None) -> Sequence[StoredFile]:
        return tuple(
            StoredFile(self._root.filesystem, self.path_of(parcel, piece), piece.name, piece.size, cleanup)
            for piece in parcel.inputs
        )

    def is_intact(self, parcel: Parcel) -> bool:
        return not parcel.unique and are_in_place(self._root.filesystem, self._root.path, parcel)

    def before_step(self, record: Record, now: float) -> Finding:
        parcel = parcel_of(record)
        if parcel.unique:
            return Finding("unready", parcel, _TAKEN_EARLIER, 60)
        if record.failed_in is not None:
            return Finding("intact", parcel)
        gone, replaced = self._compare(parcel)
        if gone and not self._listing():
            # With no marker of ours in it, an empty folder may as well be a dropped mount.
            since = now if parcel.unsettled_since is None else parcel.unsettled_since
            if now - since < self._patience:
                reason = f"{gone[0].name!r} is missing, and its folder is empty or not mounted"
                return Finding("unready", parcel._replace(unsettled_since=since), reason, RECHECK)
        parcel = parcel._replace(unsettled_since=None)
        if replaced:
            return self._without(parcel, replaced)
        if gone:
            return Finding("unusable", parcel, f"The file {gone[0].name!r} is no longer in its folder.")
        return Finding("intact", parcel)

    def before_commit(self, record: Record, now: float) -> Finding:
        parcel = parcel_of(record)
        gone, replaced = self._compare(parcel)
        if gone:  # a handler may move its file on, but an outage must not pass for that
            self.require()
        if replaced and record.failed_in is None:
            return self._without(parcel, replaced)
        return Finding("intact", parcel)

    def _compare(self, parcel: Parcel) -> tuple[list[Piece], list[Piece]]:
        """The inputs that are gone, and those that were replaced."""
        gone, replaced = [], []
        for piece in parcel.inputs:
            entry = self._root.filesystem.stat(self.path_of(parcel, piece))
            if entry is None or entry.kind != "file":
                gone.append(piece)
            elif entry.fingerprint != piece.fingerprint:
                replaced.append(piece)
        return gone, replaced

    def _without(self, parcel: Parcel, replaced: Sequence[Piece]) -> Finding:
        reason = f"{replaced[0].name!r} was replaced, and its new version makes an item of its own"
        rest = tuple(piece for piece in parcel.pieces if piece not in replaced)
        if self._independent and rest:  # nothing would ever bring these up again
            return Finding("changed", parcel._replace(pieces=rest), reason)
        return Finding("superseded", parcel, reason)

    def do_chore(self, record: Record, now: float, keep_failed: float | None) -> Record:
        parcel = parcel_of(record)
        if parcel.unique and parcel.shelf is None:
            raise JobflowError(f"Item {record.id}: {_TAKEN_EARLIER}.")
        return record._replace(chore_at=None)


def missing_folder(root: Place) -> FolderUnavailableError:
    return FolderUnavailableError(f"The folder {root.address!r} does not exist.")
