"""A path on a filesystem."""

import os
import posixpath

import attrs

from jobflow.core.errors import ConfigError
from jobflow.core.filesystem import FileSystem


def normalised(path: str) -> str:
    """A `/`-separated path without `.`, doubled or trailing slashes, and with `..` resolved."""
    path = posixpath.normpath(path)
    if os.name != "nt":  # where two slashes start the name of a share
        path = path.replace("//", "/")
    return "" if path == "." else path


@attrs.frozen(repr=False)
class Place:
    """A path on a filesystem. Two places are equal if their addresses are."""

    filesystem: FileSystem = attrs.field(eq=False)
    path: str = attrs.field(converter=normalised, eq=False)
    #: What stands before the path in the address, such as `sftp://host`. Nothing for local disk.
    origin: str = attrs.field(default="", eq=False)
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

    def __repr__(self) -> str:
        return self.address
