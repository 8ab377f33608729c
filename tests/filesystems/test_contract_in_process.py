import os

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from support.filesystems import PlaceContract, PlainStore, private_memory

from jobflow.files.systems import locate


class TestLocalDisk(PlaceContract):
    sets_modes = os.name != "nt"
    awkward_names = (*PlaceContract.awkward_names, "two\nlines", "back\\slash")
    if os.name != "nt":  # where a name is text, and not bytes
        awkward_names += ("caf\udce9.pdf",)

    @pytest.fixture
    def place(self, tmp_path):
        return locate(tmp_path)


class TestBelowTheLongestPath(TestLocalDisk):
    @pytest.fixture
    def place(self, nest):
        return locate(nest(["é" * 100] * 30))


class ThroughFsspec(TestLocalDisk):
    @pytest.mark.skipif(os.name == "nt", reason="fsspec does not map the names that Windows refuses")
    def test_names_are_literal(self, filesystem, folder):
        super().test_names_are_literal(filesystem, folder)


class TestLocalSubclass(ThroughFsspec):
    @pytest.fixture
    def place(self, tmp_path):
        class Subclass(LocalFileSystem):
            pass

        return locate(tmp_path, Subclass(auto_mkdir=True))


class TestDirFileSystemOnDisk(ThroughFsspec):
    @pytest.fixture(params=["", "inbox"])
    def place(self, request, tmp_path):
        (tmp_path / request.param).mkdir(exist_ok=True)
        return locate(request.param, DirFileSystem(str(tmp_path), fsspec.filesystem("file")))


class TestMemory(PlaceContract):
    folders_are_prefixes = True
    sets_modes = False

    @pytest.fixture
    def place(self, tmp_path):
        place = locate(f"memory://{tmp_path.name}/inbox")
        yield place
        for path in [path for path in MemoryFileSystem.store if path.startswith(place.path)]:
            del MemoryFileSystem.store[path]


class TestDirFileSystemInMemory(TestMemory):
    @pytest.fixture(params=["", "inbox"])
    def place(self, request):
        return locate(request.param, DirFileSystem("/root", private_memory(), skip_instance_cache=True))


class TestABackendThatWeDoNotKnow(PlaceContract):
    folders_are_prefixes = True
    publishes = sets_modes = sets_times = False

    @pytest.fixture(params=["bare", "wrapped"])
    def place(self, request):
        store = PlainStore()
        wrapped = DirFileSystem("root", store, skip_instance_cache=True)
        return locate("inbox", store if request.param == "bare" else wrapped)
