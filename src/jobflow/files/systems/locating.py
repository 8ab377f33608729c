"""From a path or URL to a `Place`. Each backend is imported only when a location needs it."""

import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from jobflow.files.systems import windows
from jobflow.files.systems.local import LocalFileSystem
from jobflow.files.systems.options import check_names, split_url
from jobflow.files.systems.place import Place
from jobflow.protocols.filesystem import FileSystem
from jobflow.values.errors import ConfigError, missing_extra

_URL = re.compile(r"\s*([a-z][\w+.-]+)://(.*)", re.I | re.S)  # one letter would be a Windows drive
_CHAINED_URL = re.compile(r"\s*(\w+::)+\w+://")
_FLATTENED_URL = re.compile(r"(s3a?|sftp|ssh|ftps?|smb|memory):[/\\]", re.I)
_MEMBERS = [name for name in vars(FileSystem) if not name.startswith("_")]


def locate(
    location: str | os.PathLike[str],
    filesystem: object = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Place:
    """Resolve a path or URL, without touching a disk or a server.

    `filesystem` is an fsspec filesystem or a `FileSystem` on which the location lies.
    """
    text = _text(location, may_be_empty=filesystem is not None)
    if not isinstance(storage_options, Mapping | None):
        raise ConfigError("storage_options is not a mapping. Use one such as {'timeout': 10}.")
    options = dict(storage_options or {})
    url = _URL.fullmatch(text)
    if filesystem is None:
        return _at_url(url[1].lower(), url[2], options) if url else _on_disk(text, options)
    if isinstance(filesystem, LocalFileSystem):
        place = _on_disk(text, options)
        return Place(filesystem, place.path)
    _check_complete(filesystem)
    if isinstance(filesystem, FileSystem) and not isinstance(filesystem, type):
        check_names(options, (), "A FileSystem of your own")
        if url:
            raise ConfigError("A location on a FileSystem of your own is not a URL. Use a bare path.")
        return Place(filesystem, text, f"{type(filesystem).__name__}:")

    from jobflow.files.systems.injected import on_fsspec

    return on_fsspec(filesystem, text, options)


def _check_complete(filesystem: object) -> None:
    """Refuse an object that has most of a `FileSystem`, and so is meant as one, but not all."""
    missing = [name for name in _MEMBERS if not hasattr(filesystem, name)]
    # A subclass of the protocol inherits empty methods. For these two, no error would ever show that.
    missing += [
        method.__name__
        for method in (FileSystem.sync, FileSystem.copy_metadata)
        if getattr(getattr(filesystem, method.__name__, None), "__func__", None) is method
    ]
    if 0 < len(missing) < len(_MEMBERS) / 2 and not isinstance(filesystem, type):
        raise ConfigError(
            f"filesystem= is a {type(filesystem).__name__}, which lacks {', '.join(missing)}. Add what is "
            "missing, as jobflow.FileSystem describes it, and test with jobflow.testing.FileSystemContract."
        )


def _text(location: object, *, may_be_empty: bool) -> str:
    if not isinstance(location, str | os.PathLike):
        raise ConfigError(f"A location cannot be a {type(location).__name__}. Use a path or a URL, as text.")
    text = os.fsdecode(location)
    if not (text or may_be_empty):
        raise ConfigError("The location is empty. Use a path or a URL; '.' is the current folder.")
    if "\0" in text:
        raise ConfigError("The location holds a NUL character, which no path can. Remove it.")
    if _CHAINED_URL.match(text):
        raise ConfigError("The location is a chained URL. Use the last URL alone, or pass filesystem=.")
    if not _URL.match(text) and (flat := _FLATTENED_URL.match(text)):
        raise ConfigError(
            f"The location starts {flat[0]!r}. Write a URL as a str that starts '{flat[1]}://'."
        )
    return text


def _on_disk(path: str, options: Mapping[str, Any]) -> Place:
    check_names(options, (), "A local folder")
    path = os.path.abspath(os.path.expanduser(path))
    return Place(LocalFileSystem(), windows.portable(path) if os.name == "nt" else path)


def _at_url(scheme: str, rest: str, options: dict[str, Any]) -> Place:
    if scheme in ("file", "local"):
        from urllib.request import url2pathname

        return _on_disk(url2pathname(re.sub("^localhost/", "/", rest)), options)
    if scheme in ("s3", "s3a"):
        _require("s3fs", extra="s3")
        from jobflow.files.systems import s3

        return s3.at_url(split_url(scheme, rest, options))
    if scheme in ("sftp", "ssh"):
        _require("paramiko", extra="sftp")
        from jobflow.files.systems import sftp

        return sftp.at_url(split_url(scheme, rest, options))
    if scheme == "smb":
        _require("smbprotocol", extra="smb")
        from jobflow.files.systems import smb

        return smb.at_url(split_url(scheme, rest, options))
    if scheme in ("ftp", "ftps"):
        from jobflow.files.systems import ftp

        return ftp.at_url(split_url(scheme, rest, options), secure=scheme == "ftps")

    from jobflow.files.systems.injected import at_other_url

    return at_other_url(scheme, rest, options)


def _require(module: str, *, extra: str) -> None:
    if find_spec(module) is None:
        raise missing_extra(extra, f"A location that starts {extra}://")
