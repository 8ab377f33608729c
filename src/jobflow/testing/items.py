"""Items for calling a handler in a test, with no engine and no store."""

import atexit
import shutil
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import attrs

from jobflow.files.handles import StoredFile
from jobflow.files.systems import LocalFileSystem
from jobflow.model import rules
from jobflow.model.files import Handles
from jobflow.model.item import Item
from jobflow.model.progress import Progress
from jobflow.model.sources import Source, Sources, named_sources, opened
from jobflow.model.workspace import Workspace
from jobflow.protocols.clock import SystemClock
from jobflow.runtime.ids import new_ids
from jobflow.values import checks
from jobflow.values.data import Tag
from jobflow.values.models import is_model


@attrs.frozen
class _Run:
    """An attempt that is never told to stop."""

    now: datetime
    config: Any
    model: type | None
    workspace: Workspace = attrs.Factory(Workspace)
    should_stop = turn_ending = False
    resource = None

    def new_step(self) -> None:
        return None

    def wait_for_stop(self, seconds: float | None) -> bool:
        return False

    def report(self, progress: Progress) -> None:
        """The item keeps it, as `last_progress`."""


def make_item(
    data: Any = None,
    *,
    files: Sources | None = None,
    tags: Mapping[str, Tag] | None = None,
    attempt: int = 1,
    outputs: Mapping[str, Source] | None = None,
    config: Any = None,
    parts: Iterable[Any] = (),
) -> Item:
    """An item to give to a handler in a test.

        item = make_item({"number": 7}, files={"a.xml": b"<invoice/>"})
        assert read_invoice(item) == {"number": 7, "lines": 0}

    To read a file that the handler made, call `item.output(name)` again. Files are temporary copies, which go
    when the process ends. `wait_for_stop` returns at once.

    Settings:
        data: As for `submit`, and it goes through JSON too. An instance of a dataclass or the like comes back
            as one, as in a job with `data=`. Default: None.
        files: As for `submit`. Default: none.
        tags: As for `submit`. Default: none.
        attempt: The number of the attempt. Default: 1.
        outputs: The files that earlier steps made, as a dict by name. Default: none.
        config: What the handler reads as `item.config`. Default: None.
        parts: For the step after a split, the data of each part. They are all done. Default: none.
    """
    run = _Run(SystemClock().now(), config, type(data) if is_model(type(data)) else None)
    atexit.register(run.workspace.remove)
    record = rules.created(new_ids()(), "test", run.now.timestamp(), data, tags=tags)
    record = record._replace(state="running", attempt=checks.count(attempt, "attempt"))

    def copies(folder: str, sources: Sources | None) -> dict[str, StoredFile]:
        made = {}
        for name, source in named_sources(sources).items():
            path = run.workspace.new_path(f"{folder}/{name}")
            with opened(source) as content, path.open("wb") as copy:
                shutil.copyfileobj(content, copy)
            made[name] = StoredFile(LocalFileSystem(), path.as_posix(), name, path.stat().st_size)
        return made

    handles = Handles(list(copies("inputs", files).values()), copies("earlier", outputs))
    done = (rules.created(new_ids()(), "test", record.created, each) for each in parts)
    return Item(record, handles, run, [Item(each._replace(state="done", parent=record.id)) for each in done])
