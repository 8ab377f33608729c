"""Fetching an ended item's files back for an operator's retry, from wherever their filing had got to."""

import errno
import json
from collections.abc import Callable
from contextlib import suppress

from jobflow.core.data import to_json
from jobflow.core.filesystem import Entry
from jobflow.core.ids import random_hex
from jobflow.core.parcel import Parcel, Piece
from jobflow.files.filing import as_filed, delivery_of, reason_for
from jobflow.files.listing import make_durable, make_folders, read_text, same_content, write_text
from jobflow.files.names import OURS, parent
from jobflow.files.queue import QueueFolder, piece_of
from jobflow.files.shelves import Delivery, Shelves, is_same


class Recall:
    """Every step is safe to repeat: the store hears of a recall only with the outcome of the next attempt."""

    def __init__(self, queue: QueueFolder, failed: Shelves, parcel: Parcel) -> None:
        assert parcel.recall_from is not None
        self._queue = queue
        self._filesystem = queue.filesystem
        self._failed = failed
        self._parcel = parcel
        self._earlier = parcel._replace(unique=parcel.recall_from)

    def run(self, now: float) -> Parcel:
        queue, parcel = self._queue, self._parcel._replace(shelf=None, recall_from=None)
        queue.make(parcel.unique)
        known = {piece.name for piece in parcel.pieces}
        extras = (e for name, e in queue.contents(self._earlier.unique).items() if name not in known)
        pieces = []
        for index, piece in enumerate([*parcel.pieces, *(piece_of(entry, "extra") for entry in extras)]):
            if piece.role == "reason":
                self._failed.delete(piece, self._earlier.tag)
                continue
            target = queue.path_of(parcel.unique, piece.name)
            make_folders(self._filesystem, queue.path_of(parcel.unique), parent(piece.name))
            self._fetch(piece if self._earlier.shelf else self._intercept(index, piece, target), target)
            entry = self._filesystem.stat(target)
            if entry is not None and entry.fingerprint != piece.fingerprint:
                parcel = parcel._replace(unsettled_since=now)  # a copy, or its writer was not finished
            piece = piece._replace(filed_as=None)
            pieces.append(piece if entry is None else piece_of(entry._replace(name=piece.name), piece.role))
        queue.clear_if_empty(self._earlier.unique)
        return parcel._replace(pieces=tuple(pieces))

    def _intercept(self, index: int, piece: Piece, target: str) -> Piece:
        """Stop a filing that was never recorded. Gives the piece as it lies in `failed`, if it got there."""
        delivery = delivery_of(self._queue, self._earlier, piece.name, piece.name)
        with suppress(FileNotFoundError):
            self._filesystem.move(delivery.path, target)
        filed = self._trace(f"{index}", piece, delivery, lambda entry: is_same(entry, piece))
        if piece.role == "input":
            self._drop_reason(filed)
        return filed

    def _drop_reason(self, beside: Piece) -> None:
        index = [piece.name for piece in self._earlier.inputs].index(beside.name)
        reason, draft = reason_for(index, beside)
        delivery = delivery_of(self._queue, self._earlier, draft, reason.name)
        signature = f"\nItem: {self._earlier.tag.partition('.')[0]}\n".encode()

        def is_ours(entry: Entry) -> bool:
            if entry.kind != "file":
                return False
            with self._failed.filesystem.open(self._failed.path_of(entry.name)) as text:
                return signature in text.read(64 * 1024)

        self._filesystem.remove(delivery.path)  # or a filing that is under way would still deliver it
        self._failed.delete(self._trace(f"reason-{index}", reason, delivery, is_ours), self._earlier.tag)

    def _trace(self, label: str, piece: Piece, delivery: Delivery, is_ours: Callable[[Entry], bool]) -> Piece:
        """Find a file in `failed`, and note where: once it is withdrawn, nothing else would tell a repeat."""
        self._failed.call_off(delivery)
        note = self._queue.path_of(self._earlier.unique, f"{OURS}-found-{label}")
        with suppress(ValueError):  # absent, or cut off before the withdrawal that it announces
            return Piece(*json.loads(read_text(self._filesystem, note) or ""))
        # A late filer tidies such notes away, so a withdrawal must also be found without one.
        entry = self._failed.find(delivery, is_ours) or self._failed.find_withdrawn(delivery, piece)
        filed = as_filed(piece, entry)
        if filed.filed_as is not None:
            self._queue.make(self._earlier.unique)
            write_text(self._filesystem, note, to_json(filed))
        return filed

    def _fetch(self, piece: Piece, target: str) -> None:
        failed, tag = self._failed, self._earlier.tag
        if piece.filed_as is None:
            return
        if self._filesystem.stat(target) is not None:
            # What is left in `failed` is a second copy or link, unless it only looks like one.
            with suppress(FileNotFoundError):
                shared = failed.path_of(piece.filed_as)
                if not same_content(self._filesystem, target, failed.filesystem, shared):
                    return
            if (private := failed.withdraw(piece, tag)) is None:
                return
            if self._filesystem.stat(target) is None:  # we were paused, and this is the retry's new filing
                failed.put_back(private, piece, tag)
            else:
                failed.filesystem.remove(private)
        elif (private := failed.withdraw(piece, tag)) is not None:
            try:
                self._bring(private, target)
            except FileNotFoundError:
                # We were paused, and the retry is long over. What we withdrew is its new filing.
                if failed.filesystem.stat(private) is not None:
                    failed.put_back(private, piece, tag)
                raise

    def _bring(self, private: str, target: str) -> None:
        theirs = self._failed.filesystem
        if theirs is self._filesystem:
            try:
                return theirs.move(private, target)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
        draft = self._queue.path_of(self._parcel.unique, f"{OURS}-{random_hex(12)}")
        with theirs.open(private) as content:
            self._filesystem.write(draft, content)
        self._filesystem.move(draft, target)
        make_durable(self._filesystem, parent(target), self._queue.path)
        return theirs.remove(private)
