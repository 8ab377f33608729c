"""What a poller gives for each piece of work."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import attrs

from jobflow.values.data import Tag


@attrs.frozen
class Found:
    """Work that a poller found.

    Its `key` is a duplicate while an item with that key is unfinished or failed, or if one finished after
    the slot began. Without a key, it makes a new item each time it is found.
    """

    data: Any = None
    key: object = attrs.field(default=None, kw_only=True)
    tags: Mapping[str, Tag] | None = attrs.field(default=None, kw_only=True)
    priority: int = attrs.field(default=0, kw_only=True)
    at: datetime | None = attrs.field(default=None, kw_only=True)
