"""Finding items by the filters that `items`, `count` and the `_all` methods take."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TypedDict, Unpack

import attrs

from jobflow.client.paging import pages
from jobflow.conditions.items import wanted_tags
from jobflow.files.patterns import Patterns
from jobflow.model.fileset import FileState, search_name
from jobflow.model.item import Item, State
from jobflow.model.job import Job
from jobflow.protocols.store import Record, Store, Where
from jobflow.values import calendar, checks
from jobflow.values.data import Tag, encode_key, storable
from jobflow.values.errors import ConfigError, did_you_mean

#: A datetime is good to a microsecond, so an item's `created_at` may be this much later than its record says.
_ROUNDED = 0.6e-6


class Filters(TypedDict, total=False):
    """What `Client.items` describes. None is the same as leaving one out."""

    tags: Mapping[str, Tag | Iterable[Tag]] | None
    key: object
    file: str | None
    error: str | None
    parent: str | Item | None
    since: datetime | str | None
    until: datetime | str | None


@attrs.frozen
class Search:
    """What the store is asked, and what its answers must match besides."""

    where: Where
    file: Patterns | None = None

    @classmethod
    def of(cls, job: Job | str | None, state: str | None, **filters: Unpack[Filters]) -> "Search":
        for name in filters.keys() - Filters.__annotations__.keys():
            raise ConfigError(f"There is no filter {name!r}.{did_you_mean(name, Filters.__annotations__)}")
        key, file = filters.get("key"), filters.get("file")
        error, parent = filters.get("error"), filters.get("parent")
        since, until = filters.get("since"), filters.get("until")
        for name, text in {"file": file, "error": error, "parent": getattr(parent, "id", parent)}.items():
            if text is not None and not (isinstance(text, str) and text):
                raise ConfigError(f"{name}={text!r} is not allowed. Use some text, or leave it out.")
        is_plain = file is not None and set(file).isdisjoint("*?")
        where = Where(
            job=None if job is None else checks.job_name(job),
            states=None if state is None else [str(checks.choice(state, "state", [s.value for s in State]))],
            tags=wanted_tags(filters.get("tags") or {}),
            keys=None if key is None else [encode_key(key)],
            name=search_name(file) if file and is_plain else None,
            file_states=list(FileState) if file and not is_plain else None,
            error_contains=error and storable(error),
            parent=parent.id if isinstance(parent, Item) else parent and storable(parent),
            since=None if since is None else calendar.instant(since, "since").timestamp() - _ROUNDED,
            until=None if until is None else calendar.instant(until, "until").timestamp() - _ROUNDED,
        )
        return cls(where, None if file is None else Patterns((file,)))

    def after(self, item: Item | None, *, newest_first: bool) -> "Search":
        where = self.where._replace(newest_first=checks.flag(newest_first, "newest_first"))
        if not isinstance(item, Item | None):
            raise ConfigError(f"after={item!r} is not an Item. Give the last one of the page before.")
        if item is not None:
            record = item.record
            where = where._replace(after_seq=record.seq, after_created=record.created)
        return attrs.evolve(self, where=where)

    async def pages(self, store: Store, limit: int | None = None) -> AsyncIterator[Sequence[Record]]:
        if self.file is None:
            async for page in pages(store, self.where, limit):
                yield page
            return
        async for page in pages(store, self.where, first=limit):
            yield (found := [record for record in page if self._has_file(record)][:limit])
            if limit is not None and not (limit := limit - len(found)):
                return

    def _has_file(self, record: Record) -> bool:
        names = (name for file in Item(record).files for name in (file.name, file.relative_path))
        return self.file is None or any(map(self.file.matches, names))

    async def count(self, store: Store) -> int:
        if self.file is None:
            return await store.count(self.where)
        return sum([len(page) async for page in self.pages(store)])
