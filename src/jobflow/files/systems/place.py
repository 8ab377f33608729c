"""A path on a filesystem."""

import os
import posixpath
from functools import cached_property
from threading import Thread

import attrs

from jobflow.protocols.filesystem import FileSystem
from jobflow.values.errors import ConfigError

_RESOLVE_TIMEOUT = 1


def normalised(path: str) -> str:
    """A `/`-separated path without `.`, doubled or trailing slashes, and with `..` resolved."""
    path = posixpath.normpath(path)
    if os.name != "nt":  # where two slashes start the name of a share
        path = path.replace("//", "/")
    return "" if path == "." else path


@attrs.frozen(repr=False, eq=False)
class Place:
    """A path on a filesystem. Two places are equal if they lead to the same one, through links or not."""

    filesystem: FileSystem
    path: str = attrs.field(converter=normalised)
    #: What stands before the path in the address, such as `sftp://host`. Nothing for local disk.
    origin: str = ""
    #: Names the place in messages and records. It holds no password or key.
    address: str = attrs.field(init=False)

    @address.default
    def _address(self) -> str:
        return self.origin if self.origin and self.path == "/" else self.origin + self.path

    def joined(self, relative_path: str | os.PathLike[str]) -> "Place":
        """The place at a path from here, on the same filesystem object."""
        step = os.fspath(relative_path).replace(os.sep, "/")
        path = posixpath.join(self.path, step)
        if self.origin and normalised(path.lstrip("/")).partition("/")[0] == "..":
            raise ConfigError(f"{step!r} leads from {self} out of its filesystem. Use fewer '..'.")
        return Place(self.filesystem, path, self.origin)

    @cached_property
    def real_address(self) -> str:
        """The address with its links resolved, as they are when it is first asked for."""
        if self.origin:
            return self.address
        # In a thread that can be left behind, since a mount that hangs must not stop the host.
        resolved = [self.path]
        thread = Thread(target=lambda: resolved.append(os.path.realpath(self.path)), daemon=True)
        thread.start()
        thread.join(_RESOLVE_TIMEOUT)
        return resolved[-1].replace(os.sep, "/")

    def path_to(self, place: "Place") -> str | None:
        """The path from here down to a place: empty for this one, and None if it is not below."""
        prefix, theirs = f"{self.real_address.rstrip('/')}/", f"{place.real_address.rstrip('/')}/"
        return theirs[len(prefix) : -1] if theirs.startswith(prefix) else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self.real_address == other.real_address

    def __hash__(self) -> int:
        return hash(self.real_address)

    def __repr__(self) -> str:
        return self.address
