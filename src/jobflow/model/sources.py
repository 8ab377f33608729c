"""The files that users hand over: to `submit`, in `Found`, or in a `Part`."""

import io
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, TypeAlias

from jobflow.model.files import File, check_file_name
from jobflow.values.errors import ConfigError

#: A path, the content itself, a binary stream that is read from where it stands, or another item's file.
Source: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | File
#: Sources by name, or paths and files that keep their own names.
Sources: TypeAlias = Mapping[str, Source] | Iterable[str | os.PathLike[str] | File]

MAX_FILES = 10_000


def named_sources(files: Sources | None) -> dict[str, Source]:
    if files is None:
        return {}
    if isinstance(files, str | bytes) or not isinstance(files, Iterable) or hasattr(files, "read"):
        raise ConfigError(f"files= is a {type(files).__name__}. Use a list of paths, or a dict by name.")
    pairs = files.items() if isinstance(files, Mapping) else ((_own_name(each), each) for each in files)
    named: dict[str, Source] = {}
    for name, source in pairs:
        if check_file_name(name) in named:
            raise ConfigError(f"files= has two named {name!r}. Give a dict with a name for each.")
        is_readable = hasattr(source, "read") or hasattr(source, "open")
        if not (is_readable or isinstance(source, str | os.PathLike | bytes | bytearray | memoryview)):
            raise ConfigError(f"files[{name!r}] is a {type(source).__name__}. Use a path, bytes or a stream.")
        named[name] = source
        if len(named) > MAX_FILES:
            raise ConfigError(f"files= has over {MAX_FILES:,} files. Make several items of them.")
    folders = {name[:at] for name in named for at, char in enumerate(name) if char == "/"}
    if clash := folders & named.keys():
        raise ConfigError(f"files= has {min(clash)!r} both as a file and as a folder.")
    return named


def _own_name(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return os.path.basename(source)
    if hasattr(source, "relative_path"):
        return str(source.name)
    raise ConfigError(
        f"{reprlib.repr(source)} has no name. Give files= a dict, such as {{'a.pdf': content}}."
    )


@contextmanager
def opened(source: Any) -> Iterator[IO[bytes]]:
    """A user's own stream is left open."""
    if hasattr(source, "read"):
        yield source
    elif isinstance(source, str | os.PathLike):
        with open(source, "rb") as stream:
            yield stream
    else:
        with source.open() if hasattr(source, "open") else io.BytesIO(source) as stream:
            yield stream
