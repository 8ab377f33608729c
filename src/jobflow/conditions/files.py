"""Files in a folder as a condition."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from jobflow.files.destination import Location
from jobflow.files.names import leaf, parent
from jobflow.files.patterns import TEMPORARY, Patterns, split_patterns
from jobflow.files.systems import locate
from jobflow.files.view import FolderView, views_of
from jobflow.model.condition import Condition
from jobflow.model.context import Context
from jobflow.model.fileset import FileSet
from jobflow.protocols.store import Record, Where
from jobflow.values.errors import FolderUnavailableError

_PAGE = 500
#: After a search of more than `_MANY` entries, the next waits `_REST` seconds for each entry that was read.
_REST, _MANY = 0.001, 1000


@attrs.define
class _Search:
    """What the last search for a matching file found, so that the next need not read everything again."""

    witness: str | None = None
    searched_to: int = 0
    repeat_at: float = -math.inf


@attrs.frozen(repr=False)
class FileAvailable(Condition):
    """A condition that holds while a folder has a matching file.

    Temporary files, and those in `done` and `failed`, do not count. If one of the engine's jobs takes such
    files from the folder, it holds while one is taken and waiting for that job instead.

    Settings:
        location: The folder's path or URL.
        pattern: The names that count, such as "*.xml, *.pdf". Default: "*".
        recursive: Look in subfolders too. Default: False.
        ignore_case: Match `pattern` in any letter case. Default: False.
        filesystem: An fsspec filesystem or a `FileSystem` that `location` is on. Default: chosen from
            `location`.
        storage_options: Settings for a URL's filesystem, such as credentials. Default: none.
    """

    location: Location = attrs.field(eq=False)
    pattern: tuple[str, ...] = attrs.field(default=("*",), converter=split_patterns)
    recursive: bool = attrs.field(default=False, kw_only=True)
    ignore_case: bool = attrs.field(default=False, kw_only=True)
    filesystem: object = attrs.field(default=None, kw_only=True, eq=id)
    storage_options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, hash=False)
    view: FolderView = attrs.field(init=False)

    shared = True
    follows_items = True

    @view.default
    def _view(self) -> FolderView:
        root = locate(self.location, self.filesystem, self.storage_options)
        return FolderView(
            root=root,
            patterns=Patterns(self.pattern, self.ignore_case),
            recursive=self.recursive,
            ignore=Patterns(TEMPORARY, ignore_case=True),
            outputs=(root.joined("done"), root.joined("failed")),
        )

    def takers(self, views: Mapping[str, FolderView]) -> dict[str, FolderView]:
        """The jobs that take files which this would see."""
        excluded = self.view.excluded(views.values())
        return {
            job: view
            for job, view in views.items()
            if self.view.reaches(view.root, excluded)
            or view.reaches(self.view.root, view.excluded(views.values()))
            if view.patterns.common_name(self.view.patterns) is not None
        }

    def sees_all_of(self, view: FolderView) -> bool:
        deep_enough = self.recursive or not view.recursive
        return view.root == self.view.root and deep_enough and self.view.patterns.covers(view.patterns)

    async def holds(self, context: Context) -> bool:
        if (self, len(context.jobs)) not in context.memory:
            views = views_of(context.jobs.values())
            context.memory[self, len(context.jobs)] = self.takers(views), self.view.excluded(views.values())
        takers, excluded = context.memory[self, len(context.jobs)]
        for job, view in takers.items():
            if await context.count_ready(job, {}, 1) and (
                self.sees_all_of(view) or await self._is_waiting(job, view, excluded, context)
            ):
                return True
        if any(view.reaches(self.view.root, frozenset()) for view in takers.values()):
            return False
        return await context.run_sync(self._is_listed, takers, excluded, context)

    async def _is_waiting(
        self, job: str, view: FolderView, excluded: frozenset[str], context: Context
    ) -> bool:
        def matches(record: Record) -> bool:
            refs = FileSet.of(record).inputs if record.files and record.origin == job else ()
            return any(
                self.view.patterns.matches(leaf(ref.name))
                and self.view.reaches(view.root, excluded, parent(ref.name))
                for ref in refs
            )

        search: _Search = context.memory.setdefault((self, job), _Search())
        now = context.clock.monotonic()
        # The search resumes after the last seq that it read. An item that returns from a retry delay has an
        # earlier seq, so now and then the search starts over.
        from_start, read = now >= search.repeat_at, 0
        if from_start:
            search.searched_to = 0
        page_size = 1
        try:
            while page := await context.store.find(
                Where(job=job, ready=True, after_seq=search.searched_to), page_size
            ):
                for record in page:
                    if matches(record):
                        return True
                    search.searched_to, read = record.seq, read + 1
                page_size = _PAGE
            return False
        finally:
            if from_start and read > _MANY:
                search.repeat_at = now + read * _REST

    def _is_listed(
        self, takers: Mapping[str, FolderView], excluded: frozenset[str], context: Context
    ) -> bool:
        view, search = self.view, context.memory.setdefault(self, _Search())
        if search.witness and view.root.filesystem.stat(view.root.joined(search.witness).path):
            return True
        if not search.witness and context.clock.monotonic() < search.repeat_at:
            return False
        polled = view.excluded((), (taker.root for taker in takers.values()))
        try:
            entries = list(view.entries(excluded | polled, lambda _folder, _error: None))
        except FileNotFoundError:
            raise FolderUnavailableError(f"The folder {view.root.address!r} does not exist.") from None
        names = (entry.name for entry in entries if entry.kind == "file")
        search.witness = next(
            (n for n in names if view.patterns.matches(leaf(n)) and not view.ignores(leaf(n))), None
        )
        if len(entries) > _MANY and not search.witness:
            search.repeat_at = context.clock.monotonic() + len(entries) * _REST / 10
        return search.witness is not None

    def __str__(self) -> str:
        return f"a file waits as {self.view}"

    def __repr__(self) -> str:
        return f"FileAvailable({self.view.root.address!r}, {str(self.view.patterns)!r})"
