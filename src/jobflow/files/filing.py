"""The end of a file's life: filing it, and deleting it when its time is up."""

from collections.abc import Mapping

from jobflow.core.data import storable
from jobflow.core.filesystem import Entry
from jobflow.core.history import read_history
from jobflow.core.parcel import Parcel, Piece, Shelf
from jobflow.core.store import Record
from jobflow.core.times import format_instant
from jobflow.files.listing import read_text, unchanged_file, write_text
from jobflow.files.names import OURS, fitted, join, leaf, parent
from jobflow.files.queue import QueueFolder, piece_of, users_files
from jobflow.files.shelves import Delivery, Shelves, is_same

REASON_SUFFIX = ".reason.txt"


class Filer:
    def __init__(self, queue: QueueFolder, shelves: Mapping[Shelf, Shelves]) -> None:
        self._queue = queue
        self.shelves = shelves

    def file_if_alone(self, parcel: Parcel) -> Parcel:
        """The usual end, without a listing: one unchanged file is done, and nothing lies beside it.

        Unless the result has a shelf, `file` must follow, and deals with whatever is left.
        """
        queue, done, piece = self._queue, self.shelves["done"], parcel.pieces[0]
        if len(parcel.pieces) > 1 or "/" in piece.name or not done.takes_by_rename(queue.filesystem):
            return parcel
        if queue.filesystem.remote:  # the saving would be lost among a server's round trips
            return parcel
        delivery = delivery_of(queue, parcel, piece.name, piece.name)
        entry = unchanged_file(queue.filesystem, delivery.path, piece.fingerprint)
        if entry is None:
            return parcel
        filed, _ = done.put(delivery, entry)
        shelf: Shelf | None = "done" if queue.filesystem.remove_folder(delivery.folder) else None
        return parcel._replace(pieces=(as_filed(piece, filed),), shelf=shelf)

    def file(self, record: Record, parcel: Parcel, entries: list[Entry]) -> tuple[Parcel, bool]:
        """Move all that is in the item's folder to its shelf. Also says whether the folder is still there."""
        shelf: Shelf = "done" if record.state == "done" else "failed"
        present = users_files(entries)
        known = {piece.name for piece in parcel.pieces}
        # What a handler wrote beside its input goes along, and markers go last, as their writer sent them.
        pieces = [*parcel.pieces, *(piece_of(e, "extra") for name, e in present.items() if name not in known)]
        pieces.sort(key=lambda piece: piece.role == "marker")
        explained = parcel.inputs if shelf == "failed" else ()
        if present:
            # Before any move, so that a reason which is no longer here has been filed.
            for index, piece in enumerate(explained):
                path = self._queue.path_of(parcel.unique, _reason_draft(index))
                write_text(self._queue.filesystem, path, _reason(record, piece))

        outcomes = [self._file_piece(parcel, shelf, piece, present.get(piece.name)) for piece in pieces]
        outcomes += [
            self._file_reason(record, parcel, index, filed)
            for index, (filed, _) in enumerate(outcomes[: len(explained)])
        ]
        # Notes of a filing in several steps must outlive it, until the store knows where the files went.
        lingers = any(noted for _, noted in outcomes) or any(
            e.name.startswith(f"{OURS}-filing") for e in entries
        )
        if not lingers:
            self._queue.clear_if_empty(parcel.unique, None if explained else _without(entries, present))
        return parcel._replace(pieces=tuple(piece for piece, _ in outcomes), shelf=shelf), lingers

    def _file_piece(
        self, parcel: Parcel, shelf: Shelf, piece: Piece, entry: Entry | None
    ) -> tuple[Piece, bool]:
        delivery = delivery_of(self._queue, parcel, piece.name, piece.name)
        if entry is not None:
            filed, noted = self.shelves[shelf].put(delivery, entry)
            return as_filed(piece, filed), noted
        if piece.filed_as is not None:  # by `file_if_alone`. Its name may be another file's by now
            return piece, False
        return as_filed(piece, self.shelves[shelf].find(delivery, lambda e: is_same(e, piece))), False

    def _file_reason(self, record: Record, parcel: Parcel, index: int, beside: Piece) -> tuple[Piece, bool]:
        shelves, (piece, draft_name) = self.shelves["failed"], reason_for(index, beside)
        delivery = delivery_of(self._queue, parcel, draft_name, piece.name)
        if (draft := delivery.filesystem.stat(delivery.path)) is not None:
            filed, noted = shelves.put(delivery, draft)
            return as_filed(piece, filed), noted

        def is_ours(entry: Entry) -> bool:
            text = _reason(record, beside)
            same_size = entry.size == len(text.encode())
            return same_size and read_text(shelves.filesystem, shelves.path_of(entry.name)) == text

        return as_filed(piece, shelves.find(delivery, is_ours)), False

    def purge(self, parcel: Parcel) -> Parcel:
        assert parcel.shelf is not None
        for piece in parcel.pieces:
            self.shelves[parcel.shelf].delete(piece, parcel.tag)
        return parcel._replace(pieces=tuple(piece._replace(filed_as=None) for piece in parcel.pieces))


def delivery_of(queue: QueueFolder, parcel: Parcel, source: str, name: str) -> Delivery:
    return Delivery(queue.filesystem, queue.path_of(parcel.unique), source, name, parcel.tag)


def reason_for(index: int, beside: Piece) -> tuple[Piece, str]:
    """The reason file for the input at `index`, and the name of its draft in the queue."""
    near = beside.filed_as or beside.name
    name = join(parent(near), fitted(leaf(near), append=REASON_SUFFIX))
    return Piece(name, 0, "", "", "reason"), _reason_draft(index)


def _without(entries: list[Entry], moved: Mapping[str, Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.name not in moved]


def as_filed(piece: Piece, filed: Entry | None) -> Piece:
    if filed is None:
        return piece
    return Piece(piece.name, filed.size, filed.fingerprint, filed.identity, piece.role, filed.name)


def _reason_draft(index: int) -> str:
    return f"{OURS}-reason-{index}"


def _reason(record: Record, piece: Piece) -> str:
    lines = [
        record.error if record.state == "failed" and record.error else "The item was cancelled.",
        "",
        f"File: {piece.name!r}",
        f"Item: {record.id}",
        f"Job:  {record.job}",
    ]
    for happening in read_history(record.history):
        attempt = f", attempt {happening.attempt}" if happening.attempt else ""
        who = happening.by or happening.station
        lines += ["", f"{format_instant(happening.at)}  {happening.job}{attempt}: {happening.what}"]
        lines[-1] += f" ({who})" if who else ""
        lines += filter(None, [(happening.traceback or happening.error or "").rstrip()])
    return storable("\n".join(lines) + "\n")
