"""A path on a filesystem."""

import os
import posixpath
from contextlib import suppress
from functools import cached_property
from threading import Thread

import attrs

from jobflow.files.systems import windows
from jobflow.protocols.filesystem import FileSystem
from jobflow.values.errors import ConfigError

_RESOLVE_TIMEOUT = 1


def normalised(path: str) -> str:
    """A `/`-separated path without `.`, doubled or trailing slashes, and with `..` resolved."""
    path = posixpath.normpath(path)
    if os.name != "nt":  # where two slashes start the name of a share
        path = path.replace("//", "/")
    elif path[1:] == ":":  # without its slash, that is the current folder on the drive
        path += "/"
    return "" if path == "." else path


@attrs.frozen(repr=False, eq=False)
class Place:
    """A path on a filesystem. Two places are equal if they lead to the same one, through links or not."""

    filesystem: FileSystem
    path: str = attrs.field(converter=normalised)
    #: What stands before the path in the address, such as `sftp://host`. Nothing for local disk.
    origin: str = ""
    #: What stands for the origin in comparisons, if that alone does not say which server it is.
    server: str = attrs.field(default="", kw_only=True)
    #: Whether a server takes `Done` for `done`. For local disk that is looked up.
    caseless: bool = attrs.field(default=False, kw_only=True)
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
        return attrs.evolve(self, path=path)

    @cached_property
    def _resolved(self) -> tuple[str, bool]:
        """The address with its links resolved, and whether case counts for nothing, as they are at first."""
        if self.origin:
            return (self.server or self.origin) + self.address.removeprefix(self.origin), self.caseless
        # In a thread that can be left behind, since a mount that hangs must not stop the host.
        resolved = [(self.path, False)]
        thread = Thread(target=lambda: resolved.append(_on_disk(self.path)), daemon=True)
        thread.start()
        thread.join(_RESOLVE_TIMEOUT)
        return resolved[-1]

    @property
    def real_address(self) -> str:
        return self._resolved[0]

    @cached_property
    def _prefix(self) -> str:
        return f"{self.real_address.casefold().rstrip('/')}/"

    def compared(self, path: str) -> str:
        """The form in which paths in this place are compared."""
        return path.casefold() if self._resolved[1] else path

    def path_to(self, place: "Place") -> str | None:
        """The path from here down to a place: empty for this one, and None if it is not below."""
        if not place._prefix.startswith(self._prefix):  # as for most pairs, when many jobs are compared
            return None
        ours, theirs = (each.real_address.rstrip("/").split("/") for each in (self, place))
        is_below = self.compared("/".join(ours)) == self.compared("/".join(theirs[: len(ours)]))
        return "/".join(theirs[len(ours) :]) if is_below else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self.path_to(other) == ""

    def __hash__(self) -> int:
        return hash(self.real_address.casefold())

    def __repr__(self) -> str:
        return self.address


def _on_disk(path: str) -> tuple[str, bool]:
    if os.name == "nt":
        return windows.portable(os.path.realpath(windows.extended(path))), True
    real = os.path.realpath(path)
    folder, name = os.path.split(real)
    other = os.path.join(folder, name.swapcase())
    # Not by inode, which shares do not keep: a spelling that is there although it is not listed.
    caseless = False
    with suppress(OSError):
        caseless = os.path.lexists(other) and not {name, name.swapcase()} <= {*os.listdir(folder)}
    return real, caseless
