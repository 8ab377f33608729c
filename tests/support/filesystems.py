"""Filesystems that need no server."""

import io
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from jobflow.files.systems import LocalFileSystem
from jobflow.testing.filesystem_contract import FileSystemContract


class PlaceContract(FileSystemContract):
    """The contract, for a subclass that has a `place` fixture."""

    @pytest.fixture
    def filesystem(self, place):
        return place.filesystem

    @pytest.fixture
    def folder(self, place):
        return place.path


def private_memory(kind=MemoryFileSystem):
    """A memory filesystem that shares its files with no other."""
    fs = kind(skip_instance_cache=True)
    fs.store, fs.pseudo_dirs = {}, [""]
    return fs


class PlainStore(fsspec.AbstractFileSystem):
    """The least that an fsspec backend can be: no times, tags, folders, copy or rename."""

    protocol = "plain"
    cachable = False

    def __init__(self, **options):
        super().__init__(**options)
        self.files = {}

    def ls(self, path, detail=True, **_):
        path = path.strip("/")
        if path in self.files:
            return [{"name": path, "type": "file", "size": len(self.files[path])}]
        prefix = f"{path}/" if path else ""
        found = {}
        for key, content in list(self.files.items()):
            if key.startswith(prefix):
                name, deeper, _ = key.removeprefix(prefix).partition("/")
                kind = "directory" if deeper else "file"
                found[name] = {"name": prefix + name, "type": kind, "size": 0 if deeper else len(content)}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values())

    def rm_file(self, path):
        if self.files.pop(path, None) is None:
            raise FileNotFoundError(path)

    def _open(self, path, mode="rb", **_):
        if mode == "wb":
            return _Upload(self.files, path)
        if path not in self.files:
            raise FileNotFoundError(path)
        return io.BytesIO(self.files[path])


class _Upload(io.BytesIO):
    def __init__(self, files, path):
        super().__init__()
        self.files, self.path = files, path

    def close(self):
        if not self.closed:
            self.files[self.path] = self.getvalue()
        super().close()


class Stopping(LocalFileSystem):
    """Stops one call, whose first path ends as given, until it is told to go on."""

    def __init__(self, method, ending):
        reached, resume = threading.Event(), threading.Event()

        def call(path, *rest):
            if path.endswith(ending) and not reached.is_set():
                reached.set()
                resume.wait(60)
            return getattr(LocalFileSystem(), method)(path, *rest)

        vars(self).update({method: call, "_reached": reached, "resume": resume.set})

    async def has_stopped(self):
        return self._reached.is_set()
