"""What a poller gives for each piece of work."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import attrs

from jobflow.model.sources import Source, named_sources
from jobflow.values.data import Tag


@attrs.frozen
class Found:
    """Work that a poller found.

    Settings:
        data: Any JSON value, which the handler reads as `item.data`. Default: None.
        key: It is a duplicate while an item with this key is unfinished or failed, or if one finished after
            the slot began. For a job with no schedule it is one too for as long as every poll has found it,
            with the same data. Default: none, which makes a new item each time it is found.
        files: Its files, as for `submit`. They are not copied for a duplicate. Default: none.
        tags: Named strings, integers or booleans, which conditions can test. Default: none.
        priority: Items with a higher one run first. Default: 0.
        at: An aware datetime before which the item does not run. Default: now.
    """

    data: Any = None
    key: object = attrs.field(default=None, kw_only=True)
    files: Mapping[str, Source] = attrs.field(default=None, kw_only=True, converter=named_sources, hash=False)
    tags: Mapping[str, Tag] | None = attrs.field(default=None, kw_only=True)
    priority: int = attrs.field(default=0, kw_only=True)
    at: datetime | None = attrs.field(default=None, kw_only=True)
