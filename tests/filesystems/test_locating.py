import subprocess
import sys
import traceback
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from support.filesystems import PlainStore, private_memory

from jobflow.files.systems import LocalFileSystem, locate
from jobflow.protocols.filesystem import FileSystem
from jobflow.values.errors import ConfigError


def test_spellings_of_a_local_folder_are_one_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(tmp_path))
    inbox = tmp_path / "in box"
    disk = fsspec.filesystem("file")
    spellings = ["in box", "./in box/", "~/in box", "x/../in box", inbox, inbox.as_uri()]
    spellings.append(f"//?/{inbox}" if sys.platform == "win32" else f"/{inbox}")
    places = [locate(spelling) for spelling in spellings]
    places += [locate("in box", disk), locate("in box", LocalFileSystem())]

    assert {(place.path, place.address, str(place), repr(place)) for place in places} == {
        (inbox.as_posix(),) * 4
    }
    assert {*places, locate("in box", DirFileSystem(str(tmp_path), disk))} == {locate(inbox)}


@pytest.mark.parametrize("name", ["a::b", "a#b", "a?b", "a%20b", "[a]", "a:b"])
def test_a_local_path_is_literal(tmp_path, name):
    assert locate(f"{tmp_path}/{name}").path == f"{tmp_path.as_posix()}/{name}"


@pytest.mark.parametrize(
    ("url", "path", "address"),
    [
        ("s3://bucket", "bucket", "s3://bucket"),
        (" S3A://id:secret@bucket//in/", "bucket/in", "s3://bucket/in"),
        ("ssh://me:p#a?s@s@LocalHost:22/in/a?b#c::d/", "/in/a?b#c::d", "sftp://me@localhost/in/a?b#c::d"),
        ("sftp://[::1]:2222", "/", "sftp://[::1]:2222"),
        ("ftp://me%40work:a%2Fb@localhost:21/in", "/in", "ftp://me@work@localhost/in"),
        ("ftps://localhost:990/in", "/in", "ftps://localhost/in"),
        ("sftp://me@localhost:2222/a:b@c", "/a:b@c", "sftp://me@localhost:2222/a:b@c"),
        ("sftp://localhost/C:/in@2x", "/C:/in@2x", "sftp://localhost/C:/in@2x"),
        ("s3://bucket/10:30@a", "bucket/10:30@a", "s3://bucket/10:30@a"),
        ("memory://in/", "/in", "memory:///in"),
        ("memory://", "/", "memory://"),
    ],
)
def test_a_url_gives_a_bare_path_and_an_address_without_secrets(url, path, address):
    place = locate(url)
    assert (place.path, place.address) == (path, address)
    assert place.joined("a/b").address == f"{address}/a/b"
    assert place.joined("a").joined("../b/") == place.joined("b")
    assert place.joined("a").filesystem is place.filesystem


def test_memory_filesystems_share_an_address_only_if_they_share_files():
    assert locate("in", fsspec.filesystem("memory")) == locate("memory://in")
    assert locate("in", private_memory()) != locate("memory://in")


def test_a_step_out_of_a_bucket_or_a_wrapper_is_refused(tmp_path):
    for place in (
        locate("s3://bucket/in"),
        locate("in", DirFileSystem(str(tmp_path), fsspec.filesystem("file"))),
    ):
        with pytest.raises(ConfigError, match="out of its filesystem"):
            place.joined("../../../done")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("",), "empty"),
        ((None,), "NoneType"),
        (("a\0b",), "NUL"),
        (("stfp://me:hunter2@localhost/in",), "Did you mean 'sftp'"),
        ((Path("sftp://me:hunter2@localhost/in"),), "as a str"),
        (("simplecache::ftp://me:hunter2@localhost/in",), "chained"),
        (("ftp://me:hunter2/x@localhost/in",), "give username and password"),
        (("ftp://me:12/hunter2@localhost/in",), "give username and password"),
        (("ftp://me:a@hunter2/b@localhost/in",), "give username and password"),
        (("smb://CORP/me:hunter2@localhost/share",), "give username and password"),
        (("smb://CORP/me:hunter2@localhost/share", None, {"username": "me"}), "give username and password"),
        (("smb://CORP//me@corp.example:hunter2@localhost/share",), "give username and password"),
        (("smb://CORP/j:hunter2@localhost/share",), "give username and password"),
        (("sftp://CORP/me:a/hunter2@localhost/in",), "give username and password"),
        (("ftp://me@corp.example:/hunter2@localhost/in",), "give username and password"),
        (("ftp://me:hunter2%0A@localhost/in",), "one line"),
        (("sftp:///in",), "names no server"),
        (("s3://",), "names no bucket"),
        (("s3://localhost:9000/bucket",), "endpoint_url"),
        (("sftp://localhost/in", None, {"pasword": "hunter2"}), "Did you mean 'password'"),
        (("sftp://localhost/in", None, {"timeout": 0}), "timeout=0"),
        (("sftp://localhost/in", None, {"port": "22"}), "not a port"),
        (("sftp://localhost/in", None, {"known_hosts": False}), "not a path"),
        (("ftp://localhost/in", None, {"ca_file": "ca.pem"}), "Use ftps://"),
        (("ftp://localhost/in", None, {"encoding": "klingon"}), "not known"),
        (("ftps://localhost/in", None, {"tls": False}), "contradicts"),
        (("in", None, {"password": "hunter2"}), "Leave storage_options out"),
        (("in", None, "password=hunter2"), "not a mapping"),
        (("in", "memory"), "cannot be a str"),
        (("s3://bucket/in", PlainStore()), "not on a PlainStore"),
    ],
)
def test_a_bad_location_is_explained_without_its_password(arguments, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        locate(*arguments)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_cache_is_refused(tmp_path):
    cache = fsspec.filesystem("simplecache", fs=private_memory(), cache_storage=str(tmp_path))
    with pytest.raises(ConfigError, match="old content"):
        locate("in", cache)


@pytest.mark.parametrize(("module", "extra"), [("s3fs", "s3"), ("paramiko", "sftp")])
def test_a_missing_extra_is_named(monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"jobflow-engine\[{extra}\]"):
        locate(f"{extra}://localhost/in")


def test_local_paths_and_the_contract_import_nothing_heavy():
    script = (
        "import sys, jobflow.testing.filesystem_contract\n"
        "from jobflow.files.systems import locate\n"
        "place = locate('.'); place.filesystem.list(place.path)\n"
        "print(*{'fsspec', 'paramiko', 'pytest', 'ftplib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.mark.parametrize("bases", [(), (FileSystem,)])
def test_a_filesystem_of_your_own_is_told_which_methods_it_lacks(bases):
    members = {name: getattr(LocalFileSystem, name) for name in vars(FileSystem) if name[0] != "_"}
    older = {name: member for name, member in members.items() if name not in ("sync", "copy_metadata")}
    with pytest.raises(ConfigError, match=r"is a Mine, which lacks sync, copy_metadata\.") as caught:
        locate("in", type("Mine", bases, older)())
    assert "fsspec" not in str(caught.value)
    assert locate("in", type("Mine", bases, members)()).address == "Mine:in"
