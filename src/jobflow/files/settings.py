"""What a poller tells its `FileStore`."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import attrs

from jobflow.files.readiness import Readiness
from jobflow.files.systems import Place
from jobflow.state.codec import Scope
from jobflow.state.scopes import MailReceipt
from jobflow.values.data import Tag
from jobflow.values.times import Forever


class Receipt(NamedTuple):
    """The note that says that something was received. It is stored with the item, and outlives it."""

    scope: Scope[MailReceipt]
    name: str
    failure: str | None = None  # why the item is to fail at once


@attrs.frozen(kw_only=True)
class FileSettings:
    """Where a poller's files go, and on what terms."""

    root: Place  # holds the spool
    done: Place
    failed: Place
    ready: Readiness
    give_up_after: timedelta
    keep: timedelta | Forever
    priority: int
    tags: Mapping[str, Tag] | None
    deduplicate: bool = False
    #: For `done` and `failed`, the template of the subfolder that an item is filed in.
    dated: Mapping[str, str] = attrs.field(factory=dict)
    is_made: bool = False  # whether `root` is made if it is new, and not a folder that users fill
    #: For a poller that hands over content: the receipt for an item's data.
    receipt_for: Callable[[Any], Receipt] | None = None
