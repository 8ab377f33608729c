"""One piece of work, as handlers and operators see it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol

from jobflow.display.blocks import Block, Facts, Table, json_text, marked
from jobflow.display.plain import as_json
from jobflow.display.printable import Printable
from jobflow.model.builtin import Step
from jobflow.model.files import DistantFile, File, Handles, check_file_name
from jobflow.model.fileset import FileSet
from jobflow.model.history import History, HistoryEntry, history_blocks, read_history
from jobflow.model.journal import Journal
from jobflow.model.progress import Progress
from jobflow.model.workspace import Workspace
from jobflow.protocols.store import Record
from jobflow.values.data import NO_TAGS, Tag, encode_tags, storable
from jobflow.values.errors import StateError
from jobflow.values.times import from_timestamp
from jobflow.values.typed import read_data

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    # The bound is for lambdas in pyright.
    Data_co = TypeVar("Data_co", covariant=True, bound=Any, default=Any)
else:
    from typing import TypeVar

    Data_co = TypeVar("Data_co", covariant=True)


class State(StrEnum):
    """Where an item is in its life. `held` waits for a person; the last three are endings."""

    WAITING = "waiting"
    RUNNING = "running"
    HELD = "held"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


UNFINISHED = ("waiting", "running", "held")
#: The due time of an item that waits for something other than a time: the year 3000.
NOT_DUE = 32_503_680_000.0


class Run(Protocol):
    """The attempt in progress, as far as its handler may see it."""

    @property
    def now(self) -> datetime: ...

    @property
    def should_stop(self) -> bool: ...

    @property
    def turn_ending(self) -> bool: ...

    @property
    def resource(self) -> Any: ...

    @property
    def config(self) -> Any: ...

    @property
    def model(self) -> type | None:
        """The class of the item's data."""

    @property
    def workspace(self) -> Workspace: ...

    def new_step(self) -> Step | None:
        """None in another process."""

    def wait_for_stop(self, seconds: float | None) -> bool: ...

    def report(self, progress: Progress) -> None: ...


def claimant(record: Record, now: float) -> str | None:
    """The person whose claim on a held item has not lapsed."""
    is_claimed = record.state == "held" and record.waits_for == "clerk" and now < (record.deadline or 0)
    return record.station if is_claimed else None


class Scheduled(NamedTuple):
    """An item's one time of interest. `at` is None if no time is set, as while it is held."""

    at: datetime | None
    meaning: Literal["due", "times out", "held", "confirmed", "failed", "cancelled"]


_UNREAD: Any = object()
#: The most files that are named when one item is printed.
_FILES_NAMED = 10


class Item(Printable, Generic[Data_co]):
    """One piece of work, as it was when it was read. Read it again with `Client.item` for later changes.

    Handlers are given one, and `submit` and `items` return them. `Item[Invoice]` tells a type checker the
    class of its `data`.

    `output`, `progress`, `should_stop`, `wait_for_stop`, `turn_ending`, `resource`, `config` and `now` are
    only for handlers.

    jobflow makes items, from the store's `record`, handles to the `files`, the `run` of a current attempt,
    the `parts` and the `progress`.
    """

    # Fields are decoded on first use, since most handlers read few of them.
    __slots__ = ("_data", "_files", "_parts", "_progress", "_tags", "record", "run")

    def __init__(
        self,
        record: Record,
        files: Handles | None = None,
        run: Run | None = None,
        parts: Sequence["Item"] = (),
        progress: Progress | None = None,
    ) -> None:
        self.record = record
        self._files = files
        self.run = run
        self._parts = parts
        self._progress = progress
        self._data = _UNREAD
        self._tags: dict[str, Tag] | None = None

    @property
    def id(self) -> str:
        """The same through all attempts and steps, so a receiver can use it to ignore a repeat."""
        return self.record.id

    @property
    def job(self) -> str:
        """The name of the job that the item is in now: its present step."""
        return self.record.job

    @property
    def state(self) -> State:
        """One of waiting, running, held, done, failed and cancelled."""
        return State(self.record.state)

    @property
    def data(self) -> Data_co:
        """Its JSON value or, in the handler of a job with `data=`, an instance of that class.

        To change it, a handler returns the new value.
        """
        if self._data is _UNREAD:
            model = self.run.model if self.run else None
            self._data = json.loads(self.record.data) if model is None else read_data(self.record.data, model)
        return self._data  # type: ignore[no-any-return]

    @property
    def initial_data(self) -> Any:
        """The data that it arrived with."""
        return json.loads(self.record.initial or self.record.data)

    @property
    def tags(self) -> dict[str, Tag]:
        """Named strings, integers or booleans. A handler's changes are saved when its attempt ends."""
        if self._tags is None:
            self._tags = {} if self.record.tags == NO_TAGS else json.loads(self.record.tags)
        return self._tags

    def encoded_tags(self) -> str:
        """Its present tags, as the JSON text that a store keeps."""
        return self.record.tags if self._tags is None else encode_tags(self._tags)

    @property
    def key(self) -> str | None:
        """The key that keeps it from being added twice, as text."""
        return self.record.key

    @property
    def trace(self) -> str | None:
        """The tracing context of whoever submitted it."""
        return self.record.trace

    @property
    def priority(self) -> int:
        """Within a job, items with a higher priority run first."""
        return self.record.priority

    @property
    def attempt(self) -> int:
        """The number, in this step, of the attempt that is running or ran last; 1 before the first."""
        return self.record.attempt or 1

    @property
    def error(self) -> str | None:
        """The last error, as text."""
        return self.record.error

    @property
    def reason(self) -> str | None:
        """Why it is held or delayed, or ended without running."""
        return self.record.reason

    @property
    def claimed_by(self) -> str | None:
        """Who claimed it last while it is held, unless they gave it back. The claim may have lapsed."""
        return claimant(self.record, 0)

    @property
    def claimed_until(self) -> datetime | None:
        """When that claim lapses."""
        return from_timestamp(self.record.deadline) if self.claimed_by else None

    @property
    def last_progress(self) -> Progress | None:
        """What its running attempt last gave to `progress`."""
        return self._progress

    def progress(self, done: float, of: float | None = None, note: str | None = None) -> None:
        """In a handler, say that `done` units `of` so many are done, with a `note`. Call it at will."""
        if self.run is None:
            raise StateError(f"Item {self.id} is a snapshot. To read its progress, use last_progress.")
        self._progress = Progress.checked(done, of, note)
        self.run.report(self._progress)

    @property
    def created_at(self) -> datetime:
        """When it was added."""
        return from_timestamp(self.record.created)

    @property
    def due_at(self) -> datetime:
        """The earliest time at which it may run."""
        return from_timestamp(self.record.due)

    @property
    def ended_at(self) -> datetime | None:
        """When it became done, failed or cancelled."""
        return from_timestamp(self.record.ended)

    @property
    def slot(self) -> datetime | None:
        """The time of the schedule's slot, or of the event, that made it."""
        return from_timestamp(self.record.slot)

    @property
    def scheduled(self) -> Scheduled:
        """The one time that matters in its present state, and what that time means."""
        match self.state:
            case State.WAITING:
                return Scheduled(None if self.record.due == NOT_DUE else self.due_at, "due")
            case State.RUNNING:
                return Scheduled(from_timestamp(self.record.deadline), "times out")
            case State.HELD:
                return Scheduled(None, "held")
            case State.DONE:
                return Scheduled(self.ended_at, "confirmed")
            case State.FAILED:
                return Scheduled(self.ended_at, "failed")
            case State.CANCELLED:
                return Scheduled(self.ended_at, "cancelled")

    @property
    def history(self) -> History:
        """Its attempts, and what people and engines did to it, oldest first."""
        return read_history(self.record.history)

    @property
    def attempts(self) -> Sequence[HistoryEntry]:
        """The attempts that have ended, over all steps."""
        return History(entry for entry in self.history if entry.attempt is not None)

    def _handles(self) -> Handles:
        if self._files is None:
            files = FileSet.of(self.record) if self.record.files else FileSet("", ())
            self._files = Handles(
                tuple(DistantFile(ref.name, ref.size) for ref in (*files.left, *files.inputs)),
                {name: DistantFile(name, ref.size) for name, ref in files.outputs.items()},
            )
        return self._files

    @property
    def files(self) -> Sequence[File]:
        """Its input files."""
        return self._handles().inputs

    @property
    def outputs(self) -> Mapping[str, File]:
        """The files that its earlier steps made, by name."""
        return self._handles().outputs

    def output(self, name: str, *, keep: bool = True) -> Path:
        """In a handler, the path at which to write a file that this step makes.

        It is committed with the step, and replaces any earlier output of that `name`. With `keep=False` it is
        dropped when the item ends done, and otherwise it is filed with the inputs.
        """
        if self.run is None:
            raise StateError(f"Item {self.id} is a snapshot. Only a handler can give it an output.")
        return self.run.workspace.output(check_file_name(name), keep)

    @property
    def parent(self) -> str | None:
        """The id of the item that this is a part of."""
        return self.record.parent

    @property
    def parts(self) -> Sequence["Item"]:
        """The parts that it was last split into, in order."""
        return self._parts

    @property
    def file(self) -> File:
        """The first of `files`. Raises `StateError` for an item that has none."""
        if not self.files:
            raise StateError(f"Item {self.id} of {self.job!r} has no file. Check item.files first.")
        return self.files[0]

    @property
    def now(self) -> datetime:
        """In a handler, the time by the engine's clock."""
        if self.run is None:
            raise StateError(f"Item {self.id} is a snapshot. Only the item that a handler gets has a clock.")
        return self.run.now

    @property
    def should_stop(self) -> bool:
        """True once the attempt has timed out, been cancelled or lost its lease, or the engine is leaving."""
        return self.run is not None and self.run.should_stop

    def wait_for_stop(self, seconds: float | None = None) -> bool:
        """In a plain handler, sleep until `should_stop` or for `seconds`, and return `should_stop`."""
        return self.run is not None and self.run.wait_for_stop(seconds)

    @property
    def turn_ending(self) -> bool:
        """True when a stop condition holds, or a higher job of the lane is waiting to run."""
        return self.run is not None and self.run.turn_ending

    @property
    def resource(self) -> Any:
        """What the job's `turn` context manager gave."""
        return self.run and self.run.resource

    @property
    def config(self) -> Any:
        """The job's configuration."""
        return self.run and self.run.config

    def to_record(self) -> dict[str, Any]:
        """Its fields as a plain dict."""
        return _item_record(self)

    def to_json(self) -> str:
        """All that it shows, with its history and its parts, as JSON."""
        return as_json(self)

    def _plain(self) -> dict[str, Any]:
        def described(name: str, file: File) -> dict[str, Any]:
            return {"name": name, "size": file.size}

        names = "initial_data parent parts slot scheduled claimed_by claimed_until last_progress history"
        return _item_record(self) | {
            "data": json.loads(self.record.data),
            "files": [described(file.relative_path, file) for file in self.files],
            "outputs": [described(*each) for each in self.outputs.items()],
            **{name: getattr(self, name) for name in names.split()},
        }

    def _blocks(self) -> Iterator[Block]:
        return _item_blocks(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Item) and self.record == other.record

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        files = f" {self.file.relative_path!r}" if self.files else ""
        return f"<Item {self.id} of {self.job!r}{files}: {self.state}>"


def files_text(item: Item, most: int) -> str | None:
    rest = len(item.files) - most
    names = ", ".join(file.relative_path for file in item.files[:most])
    return f"{names} and {rest:,} more" if rest > 0 else names or None


def tags_text(item: Item) -> str | None:
    return ", ".join(f"{name}={value}" for name, value in item.tags.items()) or None


def _item_blocks(item: Item) -> Iterator[Block]:
    when = item.scheduled
    yield Facts(
        {
            "item": item.id,
            "job": item.job,
            "state": marked(item.state),
            "file" if len(item.files) == 1 else "files": files_text(item, _FILES_NAMED),
            "outputs": ", ".join(list(item.outputs)[:_FILES_NAMED]) or None,
            "part of": item.parent,
            "parts": Journal.of(item.record).parts,
            "data": json_text(json.loads(item.record.data)),
            "tags": tags_text(item),
            "key": item.key,
            "priority": item.priority or None,
            "attempt": item.record.attempt or None,
            "station": item.record.station if item.state == "running" else None,
            "progress": item.last_progress and str(item.last_progress),
            "claimed by": item.claimed_by,
            "slot": item.slot,
            "created": item.created_at,
            "ended" if item.ended_at else when.meaning: when.at,
            "reason": item.reason,
            "error": item.error,
        }
    )
    yield Table(
        item.parts,
        {
            "id": lambda part: part.id,
            "job": lambda part: part.job,
            "state": lambda part: marked(part.state),
            "file": lambda part: files_text(part, 1),
            "parts": lambda part: len(part.parts) or None,
            "note": lambda part: part.reason or part.error,
        },
        "Parts",
    )
    yield from history_blocks(item.history, "History")


def _item_record(item: Item) -> dict[str, Any]:
    return {
        "id": item.id,
        "job": item.job,
        "state": item.state.value,
        # Arrow, which holds text for pandas, refuses the surrogates of an undecodable name.
        "file": storable(item.file.relative_path) if item.files else None,
        "files": len(item.files),
        "data": item.data,
        "tags": dict(item.tags),
        "key": item.key,
        "priority": item.priority,
        "attempt": item.attempt,
        "error": item.error,
        "reason": item.reason,
        "created_at": item.created_at,
        "due_at": item.due_at,
        "ended_at": item.ended_at,
    }
