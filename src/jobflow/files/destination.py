"""Resolving `done` and `failed` against the folder that they serve."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from jobflow.files.names import OURS
from jobflow.files.systems import Place, locate
from jobflow.values.errors import ConfigError
from jobflow.values.times import from_timestamp

Location: TypeAlias = str | os.PathLike[str]

#: In these URLs the first name is a bucket's, and the storage options say which server has it.
_BUCKETS = ("s3", "s3a", "gs", "gcs", "az")
_DATED = re.compile(
    r"(?i)[^/]*\{(created\b|\w+:%|(id|name|stem|suffix|date|year|month|day)\}|(data|tags)\[).*"
)


@attrs.frozen(repr=False)
class Destination:
    """A `done` or `failed` folder with a filesystem, or storage options, of its own.

    Settings:
        location: A path or a URL.
        filesystem: An fsspec filesystem or a `FileSystem` that it is on. Default: chosen from `location`.
        storage_options: Settings for a URL's filesystem, such as credentials. Default: none.
    """

    location: Location
    filesystem: object = attrs.field(default=None, kw_only=True)
    storage_options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, hash=False)

    def place(self) -> Place:
        return locate(self.location, self.filesystem, self.storage_options)

    def __repr__(self) -> str:
        return f"Destination({self.place().address!r})"


def dated_part(target: object, name: str) -> str:
    """The end of a `done` or `failed`, from the first folder that has a date field."""
    location = target.location if isinstance(target, Destination) else target
    text = os.fspath(location).replace(os.sep, "/") if isinstance(location, str | os.PathLike) else ""
    if (match := _DATED.search(text)) is None:
        return ""
    try:
        if match.start() and ".." not in dated_folder(match[0], 0).split("/"):
            return match[0]
    except (KeyError, IndexError, ValueError, AttributeError):
        pass
    raise ConfigError(
        f"{name}= cannot end in {match[0]!r}. Put the field created below a folder with a plain name, "
        f"as in '{name}/{{created:%Y/%m}}'.",
        setting=name,
    )


def dated_folder(template: str, created: float) -> str:
    return "/".join(filter(None, template.format(created=from_timestamp(created)).split("/")))


def resolve(target: Location | Destination, name: str, source: Destination, root: Place) -> Place:
    """A relative path is below `root`. An absolute one is on the injected filesystem, or else on disk."""
    if not isinstance(target, str | os.PathLike | Destination):
        # Not the value: a list of URLs, or a dict of options, may hold a password.
        raise ConfigError(f"{name}= cannot be a {type(target).__name__}. Use a path, a URL or a Destination.")
    if dated := len(dated_part(target, name)):
        given = target.location if isinstance(target, Destination) else target
        base = type(given)(os.fspath(given)[:-dated])  # type: ignore[call-arg]
        target = attrs.evolve(target, location=base) if isinstance(target, Destination) else base
    place = target.place() if isinstance(target, Destination) else _place(target, source, root)
    if (path := root.path_to(place)) is not None and path.partition("/")[0] in ("", OURS):
        raise ConfigError(
            f"{name}={place.address!r} is the watched folder or its queue. Use another, such as {name!r}."
        )
    return place


def _place(target: Location, source: Destination, root: Place) -> Place:
    text = os.fspath(target)
    if not re.match(r"\w[\w+.-]+://", text):
        if not os.path.isabs(os.path.expanduser(text)):
            return root.joined(text)
        on_root = source.filesystem is not None and isinstance(target, str)
        place = locate(text, source.filesystem if on_root else None)
    elif _server(text) == _server(os.fspath(source.location)):
        place = locate(text, source.filesystem, source.storage_options)
    elif text.partition(":")[0] in _protocols(source.filesystem):
        place = locate(text, source.filesystem)
    else:
        return locate(text)  # the inbox's credentials are not for another server
    if (place.origin, place.server) != (root.origin, root.server):
        return place
    # The same filesystem object, so that filing can be a rename.
    return attrs.evolve(place, filesystem=root.filesystem)


def _server(url: str) -> tuple[str, str]:
    scheme, _, rest = url.partition("://")
    return scheme, "" if scheme in _BUCKETS else rest.partition("/")[0].rpartition("@")[2]


def _protocols(filesystem: object) -> tuple[str, ...]:
    protocol = getattr(filesystem, "protocol", ())
    return (protocol,) if isinstance(protocol, str) else tuple(protocol)
