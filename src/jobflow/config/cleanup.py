"""The built-in `cleanup` kind, which deletes old files."""

import logging
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import attrs

from jobflow.config.registry import Kind
from jobflow.files.destination import Location
from jobflow.files.listing import unchanged_file, walk
from jobflow.files.names import OURS, join, leaf
from jobflow.files.patterns import Patterns, split_patterns
from jobflow.files.systems import Place, locate
from jobflow.model.item import Item
from jobflow.values import checks
from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError, FolderUnavailableError
from jobflow.values.times import Duration, duration

_log = logging.getLogger(__name__)

_MOST_ERRORS_KEPT = 10


def _max_age(value: Duration) -> timedelta:
    return duration(value, "max_age", positive=True)


def _is_ours(path: str) -> bool:
    # In any case, since a disk may not tell `.JOBFLOW` from `.jobflow`.
    return any(name.lower().startswith(OURS) for name in path.replace(os.sep, "/").split("/"))


@attrs.frozen
class Cleanup:
    """The configuration of a `cleanup` job."""

    folder: Location = attrs.field(repr=False)
    max_age: timedelta = attrs.field(converter=_max_age)
    pattern: tuple[str, ...] = attrs.field(default=("*",), kw_only=True, converter=split_patterns)
    recursive: bool = attrs.field(default=False, kw_only=True)
    ignore_case: bool = attrs.field(default=False, kw_only=True)
    storage_options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, repr=False)
    root: Place = attrs.field(init=False)

    @root.default
    def _root(self) -> Place:
        return locate(self.folder, None, self.storage_options)

    def __attrs_post_init__(self) -> None:
        checks.flag(self.recursive, "recursive")
        checks.flag(self.ignore_case, "ignore_case")
        self._refuse_queue(self.root.path)

    def _refuse_queue(self, path: str) -> None:
        if _is_ours(path):
            raise ConfigError(
                f"folder={self.root.address!r} is in {OURS}, which holds unfinished work.", setting="folder"
            )

    def check_links(self) -> None:
        """The folder itself may be reached through a link, but not one that leads into a queue."""
        if local := self.root.filesystem.local_path(self.root.path):
            self._refuse_queue(os.path.realpath(local))


def cleanup(item: Item) -> dict[str, Any]:
    """Delete the matching files that were last changed more than `max_age` ago, and count them."""
    config: Cleanup = item.config
    config.check_links()
    filesystem, patterns = config.root.filesystem, Patterns(config.pattern, config.ignore_case)
    cutoff = item.now.timestamp() - config.max_age.total_seconds()
    result: dict[str, Any] = {"deleted": 0, "bytes": 0, "kept": 0, "failed": 0, "errors": []}

    def failed(name: str, error: OSError) -> None:
        result["failed"] += 1
        if len(result["errors"]) < _MOST_ERRORS_KEPT:
            result["errors"].append(f"{name}: {describe_error(error)}")

    entries = walk(filesystem, config.root.path, lambda path: config.recursive and not _is_ours(path), failed)
    try:
        for entry in entries:
            if item.should_stop:
                break
            if entry.kind != "file" or _is_ours(entry.name) or not patterns.matches(leaf(entry.name)):
                continue
            path = join(config.root.path, entry.name)
            try:
                # A time of 0 is one that the filesystem does not know. A long listing may be out of date.
                if not (0 < entry.modified < cutoff and unchanged_file(filesystem, path, entry.fingerprint)):
                    result["kept"] += 1
                    continue
                filesystem.remove(path)
            except OSError as error:
                failed(entry.name, error)
            else:
                result["deleted"] += 1
                result["bytes"] += entry.size
    except FileNotFoundError:
        raise FolderUnavailableError(f"The folder {config.root.address!r} does not exist.") from None
    if result["failed"]:
        _log.warning(
            "%r could not clean up %d entries, such as %r", item.job, result["failed"], result["errors"][0]
        )
    return result


CLEANUP = Kind(cleanup, config=Cleanup)
