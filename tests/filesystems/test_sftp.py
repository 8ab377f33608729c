import errno
import os
import tempfile
from types import SimpleNamespace

import fsspec
import pytest

from jobflow.files.systems import locate
from jobflow.protocols.filesystem import Entry

paramiko = pytest.importorskip("paramiko")


def listing(server, **options):
    place = locate(server.url, storage_options=server.storage_options | options)
    return sorted(entry[:2] for entry in place.filesystem.list(place.path))


@pytest.fixture
def with_known_hosts(sftp_server, tmp_path):
    def listing_with(text):
        keys = {path.stem: path.read_text().strip() for path in sftp_server.keys.glob("*.pub")}
        name = f"[127.0.0.1]:{sftp_server.port}"
        text = text.format(name=name, hashed=paramiko.HostKeys.hash_host(name), **keys)
        (tmp_path / "known_hosts").write_text(text)
        return listing(sftp_server, known_hosts=tmp_path / "known_hosts")

    return listing_with


@pytest.mark.parametrize(
    "text",
    [
        "{hashed} {host}",
        "{name} {host_ecdsa}",
        "other,[127.0.0.?]:*  {host}",
        "{name} {user}\r\n{name} {host}\r\n",
        "\ufeff# a comment\n\n@cert-authority * {user}\n|1|bad line here\n{name} ssh-rsa ???\n{name} {host}",
    ],
)
def test_a_known_host_is_accepted(with_known_hosts, text):
    assert with_known_hosts(text) == []


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "is not in known_hosts"),
        ("127.0.0.1 {host}", "is not in known_hosts"),
        ("*,!{name} {host}", "is not in known_hosts"),
        ("{name} {host}\n@revoked * {host}", "is not in known_hosts"),
        ("{name} {user}", "is not the one that is known"),
    ],
)
def test_any_other_host_key_is_refused(with_known_hosts, text, complaint):
    with pytest.raises(ConnectionError, match=complaint):
        with_known_hosts(text)


def test_by_default_the_users_known_hosts_decides(sftp_server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ConnectionError, match=r"SHA256:\S+, is not in known_hosts"):
        listing(sftp_server, known_hosts=None)
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/known_hosts").write_bytes((sftp_server.keys / "known_hosts").read_bytes())
    assert listing(sftp_server, known_hosts=None) == []


def test_known_hosts_overrules_the_key_that_an_instance_accepted(sftp_server):
    options = {name: value for name, value in sftp_server.storage_options.items() if name != "known_hosts"}
    instance, path = fsspec.url_to_fs(sftp_server.url, **options, skip_instance_cache=True)
    place = locate(path, instance, {"known_hosts": os.devnull})
    instance.client.close()
    with pytest.raises(ConnectionError, match="is not in known_hosts"):
        place.filesystem.list(place.path)


@pytest.mark.parametrize("option", ["known_hosts", "key_filename"])
def test_a_missing_key_file_is_not_a_missing_folder(sftp_server, tmp_path, option):
    with pytest.raises(ConnectionError, match="mislaid"):
        listing(sftp_server, **{option: tmp_path / "mislaid"})


def test_a_refused_login_says_so(sftp_server):
    with pytest.raises(PermissionError, match="login was refused"):
        listing(sftp_server, key_filename=None, password="not-the-password")


def test_links_fifos_and_odd_names_are_listed_as_they_are(sftp_server):
    sftp_server.put("caf\udce9", b"a")
    (sftp_server.root / "link").symlink_to("caf\udce9")
    os.mkfifo(sftp_server.root / "pipe")
    assert listing(sftp_server) == [("caf\udce9", "file"), ("link", "link"), ("pipe", "other")]
    place = locate(sftp_server.url, storage_options=sftp_server.storage_options)
    for name in ("link", "pipe"):
        with pytest.raises(OSError, match="Not a regular file"):
            place.filesystem.open(place.joined(name).path)


def test_a_tilde_is_the_login_folder_and_a_long_listing_is_whole(sftp_server):
    for number in range(250):
        sftp_server.put(str(number), b"")
    sftp_server.url = sftp_server.url.replace(f"{sftp_server.keys}/home", "/~")
    assert len(listing(sftp_server)) == 250


def test_a_move_to_another_device_says_so(sftp_server):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == sftp_server.root.stat().st_dev:
        pytest.skip("there is no second device")
    sftp_server.put("a", b"a")
    fs = locate(sftp_server.url, storage_options=sftp_server.storage_options).filesystem
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        for call in (fs.move, fs.publish):
            with pytest.raises(OSError, match="cross-device") as caught:
                call(f"{sftp_server.root}/a", f"{elsewhere}/a")
            assert caught.value.errno == errno.EXDEV


@pytest.mark.parametrize("modified", [-1.0, 2.0**32])
def test_a_time_that_sftp_cannot_carry_is_left_alone_and_the_mode_is_set(sftp_server, modified):
    sftp_server.put("a", b"a")
    before = (sftp_server.root / "a").stat()
    place = locate(sftp_server.url, storage_options=sftp_server.storage_options)
    place.filesystem.copy_metadata(place.joined("a").path, Entry("a", "file", 1, modified, mode=0o6750))
    after = (sftp_server.root / "a").stat()
    assert (after.st_mode & 0o7777, after.st_mtime) == (0o750, before.st_mtime)


def test_a_server_that_refuses_to_set_metadata_is_no_error_but_an_outage_is(sftp_server, monkeypatch):
    from jobflow.files.systems.sftp_wire import Request

    sftp_server.put("a", b"a")
    place = locate(sftp_server.url, storage_options=sftp_server.storage_options)
    fs, path, like = place.filesystem, place.joined("a").path, Entry("a", "file", 1, 1e9, mode=0o700)
    before = fs.stat(path)
    # The server then answers "unsupported", as those in front of object stores do to SETSTAT.
    unsupported = SimpleNamespace(**Request.__members__ | {"SETSTAT": Request.EXTENDED})
    monkeypatch.setattr("jobflow.files.systems.sftp_session.Request", unsupported)
    fs.copy_metadata(path, like)
    assert fs.stat(path) == before
    sftp_server.stop()
    with pytest.raises(ConnectionError):
        fs.copy_metadata(path, like)
