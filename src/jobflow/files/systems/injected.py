"""Choosing the adapter for an fsspec filesystem."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

import fsspec
from fsspec.implementations import cached, dirfs, local, memory

from jobflow.files.systems.adapter import FsspecAdapter, protocols
from jobflow.files.systems.failures import Guard
from jobflow.files.systems.in_process import DiskAdapter, MemoryAdapter
from jobflow.files.systems.local import LocalFileSystem
from jobflow.files.systems.options import check_names, server_of, split_url, take_timeout
from jobflow.files.systems.place import Place, normalised
from jobflow.protocols.filesystem import FileSystem
from jobflow.values.errors import ConfigError, did_you_mean

#: By the first protocol of their fsspec classes.
_BACKENDS = {
    "abfs": "jobflow.files.systems.azure:AzureFileSystem",
    "gs": "jobflow.files.systems.gcs:GcsFileSystem",
}


def on_fsspec(fs: Any, location: str, options: dict[str, Any]) -> Place:
    """The place of a path or URL on a filesystem that the user made."""
    _check_usable(fs)
    base, root = _unwrapped(fs)
    path = _bare_path(fs, location)
    if base is not fs:
        path = normalised(path.lstrip("/"))
        if path.partition("/")[0] == "..":
            raise ConfigError(f"{path!r} leads out of its DirFileSystem. Use a path inside it.")

    if isinstance(base, local.LocalFileSystem | memory.MemoryFileSystem):
        check_names(options, (), type(base).__name__)
        return _in_process(fs, base, root, path)
    if _is_a(base, "s3fs.core.S3FileSystem"):
        from jobflow.files.systems import s3

        return s3.on_instance(base, posixpath.join(root, path), options)
    if _is_a(base, "fsspec.implementations.sftp.SFTPFileSystem"):
        from jobflow.files.systems import sftp

        return sftp.on_instance(base, posixpath.join(root, path), options)
    if _is_a(base, "fsspec.implementations.ftp.FTPFileSystem"):
        from jobflow.files.systems import ftp

        return ftp.on_instance(base, posixpath.join(root, path), options)
    if _is_a(base, "fsspec.implementations.smb.SMBFileSystem"):
        from jobflow.files.systems import smb

        return smb.on_instance(base, posixpath.join(root, path), options)

    check_names(options, ["timeout"], "A filesystem that is already made")
    origin = f"{protocols(base)[0]}://{getattr(base, 'host', '')}" + (f"{root}/" if root else "")
    if protocols(base)[0] in _BACKENDS:
        fs, path, origin = base, posixpath.join(root, path), f"{protocols(base)[0]}://"
    return _place(lambda: fs, type(base), path, origin, base.storage_options, take_timeout(options))


def at_other_url(scheme: str, rest: str, options: dict[str, Any]) -> Place:
    """The place of a URL that only fsspec knows. Its filesystem is made on first use, as that may connect."""
    if scheme == "memory":
        return on_fsspec(memory.MemoryFileSystem(), f"/{rest}", options)
    try:
        kind = fsspec.get_filesystem_class(scheme)
    except ValueError:
        hint = did_you_mean(scheme, [*fsspec.available_protocols(), "ftps"])
        raise ConfigError(
            f"{scheme}:// is not a known kind of location. Use a path, s3://, smb://, sftp://, ftp:// or ftps://.{hint}"
        ) from None
    except ImportError as error:
        raise ConfigError(f"{scheme}:// needs a package that is not installed: {error}") from None
    parts = split_url(scheme, rest, options)
    timeout = take_timeout(options)
    url = f"{scheme}://{rest}"
    settings = kind._get_kwargs_from_urls(url) | options
    path = _without_login(kind._strip_protocol(url))
    origin = f"{protocols(kind)[0]}://{parts.host if path.startswith('/') else ''}"
    make = partial(kind, **settings, skip_instance_cache=True)
    return _place(make, kind, path, origin, parts.options | settings, timeout)


def _place(
    make: Callable[[], Any], kind: Any, path: str, origin: str, options: Mapping[str, Any], timeout: float
) -> Place:
    filesystem: FileSystem
    if backend := _BACKENDS.get(protocols(kind)[0]):
        filesystem = resolve_name(backend)(make, Guard(origin + path.partition("/")[0], options), timeout)
    else:
        filesystem = FsspecAdapter(make, kind, origin, options, timeout)
    return Place(filesystem, path, origin, server=server_of(origin, options))


def _check_usable(fs: object) -> None:
    if not isinstance(fs, fsspec.AbstractFileSystem):
        raise ConfigError(
            f"filesystem= cannot be a {type(fs).__name__}. Use an fsspec filesystem, such as "
            "fsspec.filesystem('memory'), or a jobflow.FileSystem."
        )
    if isinstance(fs, cached.CachingFileSystem):
        raise ConfigError(
            "filesystem= is a cache, which may serve old content. Pass the filesystem behind it."
        )
    if getattr(fs, "asynchronous", False):
        raise ConfigError(
            "filesystem= was made with asynchronous=True. Leave that out: it is used in threads."
        )


def _unwrapped(fs: Any) -> tuple[Any, str]:
    """The filesystem beneath any DirFileSystems, and the folder on it that they stand for."""
    if not isinstance(fs, dirfs.DirFileSystem):
        return fs, ""
    _check_usable(fs.fs)
    base, root = _unwrapped(fs.fs)
    return base, normalised(f"{root}/{fs.path}" if root else fs.path)


def _bare_path(fs: Any, location: str) -> str:
    scheme, separator, rest = location.partition("://")
    if not separator or "/" in scheme:
        return str(fs._strip_protocol(location.replace(os.sep, "/")))
    if scheme not in protocols(fs):
        raise ConfigError(f"A {scheme}:// location is not on a {type(fs).__name__}. Use a bare path.")
    if hasattr(fs, "host"):
        url = split_url(scheme, rest, {"username": ""})  # fsspec would cut the path at a `?`
        if url.host and url.host.lower() != str(fs.host).lower():
            raise ConfigError(f"The location is not on {fs.host}, where filesystem= is. Use a bare path.")
        return url.path
    return str(fs._strip_protocol(_without_login(location)))


def _without_login(url: str) -> str:
    return re.sub(r"^(\w+://)?[^/:]*:[^/]*@", r"\1", url)


def _in_process(fs: Any, base: Any, root: str, path: str) -> Place:
    path = path if base is fs and path else f"/{path}"
    root = root.rstrip("/")
    if isinstance(base, memory.MemoryFileSystem):
        shared = base.store is memory.MemoryFileSystem.store
        origin = f"memory://{'' if shared else format(id(base.store), 'x')}{root}"
        return Place(MemoryAdapter(fs, base, root, origin), path, origin)
    if type(fs) is local.LocalFileSystem:
        return Place(LocalFileSystem(), path)
    return Place(DiskAdapter(fs, base, root, f"file://{root}"), path, root)


def _is_a(fs: object, class_name: str) -> bool:
    """`isinstance`, without importing a library that may not be installed."""
    return any(f"{kind.__module__}.{kind.__name__}" == class_name for kind in type(fs).__mro__)
