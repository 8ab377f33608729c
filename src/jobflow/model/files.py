"""An item's files, as handlers and operators see them."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, NoReturn, Protocol

import attrs

from jobflow.values.errors import ConfigError, JobflowError
from jobflow.values.passwords import short_repr


class File(Protocol):
    """One of an item's files, wherever it is stored. Handlers read it and must not write to it."""

    @property
    def name(self) -> str:
        """The file's name as it arrived."""

    @property
    def relative_path(self) -> str:
        """`name`, with the subfolders that it arrived in."""

    @property
    def size(self) -> int: ...

    def open(self) -> BinaryIO: ...

    def read_bytes(self) -> bytes: ...

    def local_path(self) -> Path:
        """A path on this machine. For a remote file it is a copy, removed when the attempt ends."""


@attrs.frozen
class DistantFile:
    """A file whose name is known, but not how this host reaches its folder."""

    relative_path: str
    size: int

    @property
    def name(self) -> str:
        return self.relative_path.rpartition("/")[2]

    def open(self) -> NoReturn:
        raise JobflowError(
            f"{self.name!r} can only be read with the job that took it, or the folder that it is in. "
            "Give the Client jobs= or files=."
        )

    read_bytes = local_path = open


class Handles(NamedTuple):
    """An item's inputs, and its outputs by name."""

    inputs: Sequence[File] = ()
    outputs: Mapping[str, File] = {}


NO_FILES = Handles()
_NO_NAME = re.compile(r"\0|(^|/)(\.{0,2}(/|\Z)|\.jobflow|\.output-)|(^|[/\\])\.\.\\|\\\.\.|^\w:\\|^\\", re.I)


def check_file_name(name: str) -> str:
    """A name for an item's file may have subfolders, and must stay below its folder on any system."""
    is_path = isinstance(name, str) and not _NO_NAME.search(name) and len(name) <= 1024
    if not is_path or any(len(part.encode(errors="replace")) > 255 for part in name.split("/")):
        raise ConfigError(
            f"{short_repr(name)} cannot name a file. Use one such as 'a.pdf' or 'pages/1.png', of up to "
            "255 bytes, with no '..' and no leading '/'."
        )
    if os.name == "nt" and re.search(r'[\\:*?"<>|]', name):
        raise ConfigError(f'{name!r} cannot name a file on Windows. Leave out any of \\ : * ? " < > |.')
    return name
