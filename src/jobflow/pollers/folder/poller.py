"""The `Folder` value: its settings, checked."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import attrs

from jobflow.files.destination import Destination, Location, dated_part, resolve
from jobflow.files.in_place import InPlaceFiles
from jobflow.files.names import join
from jobflow.files.patterns import TEMPORARY, Patterns, PatternText, split_patterns
from jobflow.files.readiness import Quiet, Readiness, readiness
from jobflow.files.sentinel import MARKER
from jobflow.files.settings import FileSettings
from jobflow.files.store import FileStore
from jobflow.files.systems import Place
from jobflow.files.view import FolderView
from jobflow.model.context import Context
from jobflow.model.filestore import FileContext, FilePoller
from jobflow.model.found import Found
from jobflow.pollers.folder.backlog import ORDERS
from jobflow.pollers.folder.inbox import Inbox, Policy
from jobflow.pollers.folder.takers import InPlaceTaker, SpoolTaker, Taker
from jobflow.pollers.folder.units import Batch, Companions, Subfolders
from jobflow.pollers.folder.watching import Listener, listen
from jobflow.protocols.clock import SystemClock
from jobflow.values import checks
from jobflow.values.data import Tag, check_priority, encode_tags
from jobflow.values.errors import ConfigError, missing_extra
from jobflow.values.times import Duration, Forever, duration, retention

REMOTE_INTERVAL = 5
#: The most subfolders of one job that give events. The system limits watches, and the host needs some too.
MAX_WATCHED = 100


def _ignore(value: PatternText) -> tuple[str, ...]:
    return split_patterns(value, "ignore") if value else ()


def _order(value: str) -> str:
    spelled = "_".join(value.lower().replace("-", " ").split()) if isinstance(value, str) else value
    return checks.choice({"name_desc": "name_descending"}.get(spelled, spelled), "order", ORDERS)


def _keep(value: Duration) -> timedelta | Forever:
    return retention(value, "keep")


def _give_up_after(value: Duration) -> timedelta:
    return duration(value, "give_up_after")


@attrs.frozen(eq=False, repr=False)
class Folder(FilePoller):
    """Makes an item of each file that arrives in a folder, and moves it to `done` or `failed` when the item
    ends.

        Job("invoices", read_invoice, poller=Folder("inbox", "*.pdf"))

    Which files it takes:
        location: A path, or a URL such as "sftp://host/inbox" or "s3://bucket/inbox".
        pattern: The names to take, such as "*.xml, *.pdf" or a list. Only * and ? are special. Default: "*".
        recursive: Take files from subfolders too. They keep their subfolders in `done` and `failed`. Default:
            False.
        ignore_case: Match `pattern` in any letter case. Default: False.
        ignore: Patterns for files and subfolders that are never taken, in any letter case. Default:
            `TEMPORARY`, which lists hidden and temporary names.
        filesystem: An fsspec filesystem or a `FileSystem` that `location` is on. Default: chosen from
            `location`.
        storage_options: Settings for a URL's filesystem, such as credentials. Default: none.

    When it takes them:
        ready: When a file counts as completely written: `Quiet`, `Marker`, `Immediately`, or a function of
            the file. Default: `Quiet("5s")`.
        give_up_after: A file that stays unchanged and not ready for this long goes to `failed`. Default:
            "1h".
        order: "oldest" (the default), "newest", "name" or "name_descending". Files with equal times go by
            name.
        max_per_poll: The most items from one poll, counted after sorting. The job's setting overrides it.
            Default: no limit.
        watch: Whether file events bring the next poll forward. Default: None, which uses them if they are
            available.

    The items that it makes:
        batch: Puts several files in one item: a number, `Companions` or `Subfolders`. Default: one file each.
        deduplicate: A file with the content of an earlier one goes to `done` without being handled. Default:
            False.
        priority: The priority of each item. Default: 0.
        tags: The tags of each item. Default: none.

    Where files go afterwards:
        done: The folder for the files of done items: a path (a relative one is below `location`), a URL or a
            `Destination`. It may end in date fields: "done/{created:%Y/%m}". None leaves all files in place,
            and handles each version once. Default: "done".
        failed: The folder for the files of failed and cancelled items. Default: "failed".
        keep: How long files stay in `done`. If you change `done`, files in the old folder are not deleted.
            Default: "forever".
        unique_names: Declares that no sender ever uses a name twice, so that files may be taken where a move
            could lose a second upload under the same name. Default: False.
    """

    location: Location
    pattern: tuple[str, ...] = attrs.field(default=("*",), converter=split_patterns)
    recursive: bool = attrs.field(default=False, kw_only=True)
    ignore_case: bool = attrs.field(default=False, kw_only=True)
    ignore: tuple[str, ...] = attrs.field(default=TEMPORARY, kw_only=True, converter=_ignore)
    order: str = attrs.field(default="oldest", kw_only=True, converter=_order)
    max_per_poll: int | None = attrs.field(default=None, kw_only=True)
    ready: Readiness = attrs.field(default=Quiet(), kw_only=True, converter=readiness)
    give_up_after: timedelta = attrs.field(default=timedelta(hours=1), kw_only=True, converter=_give_up_after)
    done: Location | Destination | None = attrs.field(default="done", kw_only=True)
    failed: Location | Destination | None = attrs.field(default="failed", kw_only=True)
    keep: timedelta | Forever = attrs.field(default="forever", kw_only=True, converter=_keep)
    unique_names: bool = attrs.field(default=False, kw_only=True)
    batch: Batch | None = attrs.field(default=None, kw_only=True)
    deduplicate: bool = attrs.field(default=False, kw_only=True)
    events: bool | None = attrs.field(default=None, kw_only=True, alias="watch")  # `watch` is the method
    priority: int = attrs.field(default=0, kw_only=True)
    tags: Mapping[str, Tag] | None = attrs.field(default=None, kw_only=True)
    filesystem: object = attrs.field(default=None, kw_only=True)
    storage_options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)

    view: FolderView = attrs.field(init=False)

    @view.default
    def _view(self) -> FolderView:
        source = Destination(self.location, filesystem=self.filesystem, storage_options=self.storage_options)
        root = source.place()
        return FolderView(
            root=root,
            patterns=Patterns(self.pattern, self.ignore_case),
            recursive=isinstance(self.batch, Subfolders) or self.recursive,
            ignore=Patterns(self.ignore, ignore_case=True),
            outputs=self._outputs(source, root),
        )

    def _outputs(self, source: Destination, root: Place) -> tuple[Place, ...]:
        if self.done is None:
            if self.failed not in (None, "failed") or self.keep != "forever":
                raise ConfigError("With done=None no file is moved or deleted. Leave out failed= and keep=.")
            return ()
        if self.failed is None:
            raise ConfigError("failed=None is not a folder. To leave all files in place, use done=None.")
        return resolve(self.done, "done", source, root), resolve(self.failed, "failed", source, root)

    def __attrs_post_init__(self) -> None:
        checks.optional_count(self.max_per_poll, "max_per_poll")
        checks.flag(self.unique_names, "unique_names")
        check_priority(self.priority)
        encode_tags(self.tags)
        if not isinstance(self.batch, Companions | Subfolders):
            checks.optional_count(self.batch, "batch")
        if checks.flag(self.deduplicate, "deduplicate") and isinstance(self.batch, int) and self.batch > 1:
            raise ConfigError(
                f"deduplicate=True compares whole items, and batch={self.batch} groups files by chance. "
                "Leave out one of the two."
            )
        if self.events is not None and checks.flag(self.events, "watch"):
            if self._local_root is None:
                raise ConfigError(
                    f"watch=True needs a local folder, and {self.view.root} is none. Leave it out."
                )
            if find_spec("watchfiles") is None:
                raise missing_extra("watch", "watch=True")
        for glob in self.pattern:
            if self.view.ignores(glob):
                if re.fullmatch(r"\.\w{1,5}", glob):
                    raise ConfigError(
                        f"pattern={glob!r} matches only a file of that very name. Did you mean '*{glob}'?"
                    )
                raise ConfigError(
                    f"pattern={glob!r} matches only names that are ignored as hidden or temporary. "
                    "To take them, give ignore= a list without that entry."
                )
        for suffix in self.batch.suffixes if isinstance(self.batch, Companions) else ():
            if Patterns((f"*{suffix}",), ignore_case=True).common_name(self.view.patterns) is None:
                raise ConfigError(
                    f"The companion {suffix!r} never matches pattern='{self.view.patterns}'. Add it."
                )

    @property
    def default_interval(self) -> float | None:
        return REMOTE_INTERVAL if self.view.root.filesystem.remote else None

    @property
    def _local_root(self) -> Path | None:
        return self.view.root.filesystem.local_path(self.view.root.path)

    def item_files(self, context: FileContext) -> FileStore | InPlaceFiles:
        if self.done is None:
            patience, independent = self.give_up_after.total_seconds(), isinstance(self.batch, int)
            return InPlaceFiles(self.view.root, context, patience=patience, independent=independent)
        done, failed = self.view.outputs
        file_settings = FileSettings(
            root=self.view.root,
            done=done,
            failed=failed,
            ready=self.ready,
            give_up_after=self.give_up_after,
            keep=self.keep,
            priority=self.priority,
            tags=self.tags,
            deduplicate=self.deduplicate,
            dated={"done": dated_part(self.done, "done"), "failed": dated_part(self.failed, "failed")},
        )
        return FileStore(file_settings, context)

    async def poll(self, context: Context) -> Iterable[Found]:
        if Inbox not in context.memory:
            context = cast(FileContext, context)
            await self._require_safe_moves(context)
            policy = Policy(
                order=self.order,
                limit=context.job.max_per_poll or self.max_per_poll,
                ready=self.ready,
                give_up_after=math.inf if self.done is None else self.give_up_after.total_seconds(),
                batch=self.batch,
            )
            context.memory[Inbox] = Inbox(self.view, policy, self._taker(context), context)
        await context.memory[Inbox].look()
        return ()

    async def _require_safe_moves(self, context: FileContext) -> None:
        root = self.view.root
        ask = getattr(root.filesystem, "why_moves_are_unsafe", None)
        if ask and self.done is not None and not self.unique_names:
            scratch = join(root.path, MARKER)  # a sweep removes this file's drafts, if a kill leaves one
            if why := await context.run_sync(ask, scratch):
                raise ConfigError(
                    f"Nothing is taken from {root.address!r}, since {why}. An upload that replaced a file "
                    "during its move would be lost. Use done=None or, if no name is ever used twice, "
                    "unique_names=True."
                )

    def _taker(self, context: FileContext) -> Taker:
        if isinstance(context.files, FileStore):
            return SpoolTaker(context.files, context)
        assert isinstance(context.files, InPlaceFiles)
        return InPlaceTaker(context.files, context, self.priority, self.tags, deduplicate=self.deduplicate)

    async def watch(self, context: Context, changed: Callable[[], None]) -> None:
        root, suffix = self._local_root, self.ready.marker_suffix
        # Events come in real time, and would make a test on another clock depend on luck.
        if root is None or self.events is False or not isinstance(context.clock, SystemClock):
            return
        if find_spec("watchfiles") is None:
            return

        def folders() -> list[str]:
            inbox = context.memory.get(Inbox)
            return [str(root / name) for name in ["", *(inbox.subfolders[:MAX_WATCHED] if inbox else ())]]

        def wants(name: str) -> bool:
            if suffix and name.endswith(suffix):
                return True
            return not self.view.ignores(name) and (self.view.recursive or self.view.patterns.matches(name))

        await listen(Listener(folders, wants, changed))

    def __str__(self) -> str:
        return str(self.view)

    def __repr__(self) -> str:
        return f"Folder({self.view.root.address!r}, {str(self.view.patterns)!r})"
