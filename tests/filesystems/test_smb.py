"""Shares, on Samba."""

import os
from contextlib import closing

import pytest
import smbclient
from smbprotocol.open import Open
from support.flows import filed_in, nothing, problems, states
from support.relay import Relay
from support.servers import PASSWORD, Port

from jobflow import ConfigError, Engine, Job
from jobflow.files.systems import locate
from jobflow.pollers import Folder, Immediately, Quiet


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def scanner(smb_server):
    """Opens a file as another client of the share."""
    settings = {"username": "root", "password": PASSWORD, "port": smb_server.port, "connection_cache": {}}
    folder = "//127.0.0.1/" + smb_server.url.split("/", 3)[3]
    yield lambda name, mode, **options: smbclient.open_file(f"{folder}/{name}", mode, **options, **settings)
    smbclient.reset_connection_cache(connection_cache=settings["connection_cache"])


def engine_on(server, handler=nothing, **options):
    folder = Folder(server.url, storage_options=server.storage_options, **{"ready": Immediately()} | options)
    return Engine([Job("read", handler, poller=folder)], store=":memory:")


@pytest.mark.parametrize("sharing", [None, "rwd"])
@pytest.mark.parametrize("options", [{}, {"done": None, "ready": Quiet(0)}])
async def test_a_file_waits_for_its_writer_and_holds_up_no_other(smb_server, scanner, sharing, options):
    smb_server.put("whole", b"whole")
    async with engine_on(smb_server, lambda item: item.file.read_bytes().decode(), **options) as engine:
        with scanner("growing", "wb", buffering=0, share_access=sharing) as file:
            file.write(b"one ")
            assert ((await engine.drain()).done, await problems(engine)) == (1, "")
            file.write(b"two")
        await engine.drain()
        assert [item.data for item in await engine.items()] == ["whole", "one two"]


def test_entries_that_are_forbidden_or_being_deleted_do_not_stop_a_listing(smb_server, scanner):
    for name in ("deleted", "forbidden", "plain"):
        smb_server.put(name, b"a")
    (smb_server.root / "forbidden").chmod(0o600)
    ours = locate(smb_server.url, storage_options=smb_server.storage_options)
    readers = locate(smb_server.url, storage_options={"username": "daemon", "password": PASSWORD})
    with closing(scanner("deleted", "rb", share_access="rwd")):
        ours.filesystem.remove(f"{ours.path}/deleted")
        assert {"forbidden", "plain"} <= {entry.name for entry in readers.filesystem.list(readers.path)}
        assert ours.filesystem.stat(f"{ours.path}/deleted") is None
    # Each acts under its own login.
    with pytest.raises(PermissionError):
        readers.filesystem.remove(f"{readers.path}/plain")
    ours.filesystem.remove(f"{ours.path}/plain")
    assert smb_server.names() == ["forbidden"]


async def test_done_may_be_on_another_share(smb_server):
    smb_server.put("a", b"a")
    name = smb_server.root.parent.name
    await engine_on(smb_server, done=f"smb://root@127.0.0.1:{smb_server.port}/archive/{name}").drain()
    assert (filed_in(smb_server.archive / name), smb_server.names()) == ({"a": b"a"}, [".jobflow/folder-id"])


async def test_case_counts_for_nothing(smb_server):
    smb_server.put("Done/earlier", b"earlier")
    smb_server.put("a", b"a")
    async with engine_on(smb_server, recursive=True) as engine:
        await engine.drain()
        assert (await states(engine), (await engine.audit()).faults) == (["done"], [])
    assert smb_server.names() == [".jobflow/folder-id", "Done/a", "Done/earlier"]
    jobs = [Job(url, nothing, poller=Folder(url)) for url in (smb_server.url, smb_server.url[:-5] + "INBOX")]
    with pytest.raises(ConfigError, match="both"):
        await Engine(jobs, store=":memory:").drain()


async def test_a_read_only_file_is_filed_and_deleted(smb_server):
    smb_server.put("a", b"a")
    os.setxattr(smb_server.root / "a", "user.DOSATTRIB", b"0x1\0")  # how Samba marks it as read-only
    assert (await engine_on(smb_server, keep=0).drain()).done == 1
    assert smb_server.names() == [".jobflow/folder-id"]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"password": "wrong"}, "login was refused"), ({"share": "nowhere"}, "BAD_NETWORK_NAME")],
)
def test_a_wrong_password_or_share_is_no_missing_file(smb_server, change, message):
    url = smb_server.url.replace("/scans/", f"/{change.get('share', 'scans')}/")
    place = locate(url, storage_options={"password": change.get("password", PASSWORD)})
    with pytest.raises(OSError, match=message):
        place.filesystem.stat(f"{place.path}/a")


def test_small_reads_take_few_round_trips_and_a_look_fetches_little(smb_server, monkeypatch):
    smb_server.put("a", bytes(4 << 20))
    place, asked, read = locate(smb_server.url, storage_options=smb_server.storage_options), [], Open.read
    monkeypatch.setattr(Open, "read", lambda file, at, size: asked.append(size >> 10) or read(file, at, size))
    with place.filesystem.open(f"{place.path}/a") as file:
        file.read(4)
        file.seek(1 << 20)
        assert sum(map(len, iter(lambda: file.read(4096), b""))) == 3 << 20
    assert asked == [256, 256, 1024, 1024, 768]


def test_a_fingerprint_has_the_whole_time_and_a_share_is_one_for_all_accounts(smb_server):
    smb_server.put("a", b"a")
    os.utime(smb_server.root / "a", ns=(0, 1_700_000_000_123_456_700))
    place = locate(smb_server.url, storage_options=smb_server.storage_options)
    assert [entry.fingerprint for entry in place.filesystem.list(place.path)] == ["1-1700000000.1234567"]
    assert place == locate(smb_server.url, storage_options={"username": "daemon"})


GUEST, UNSIGNED = {"username": "visitor"}, {"require_signing": False}


def test_a_guest_is_refused_by_default_since_it_cannot_sign(smb_server):
    place = locate(smb_server.url, storage_options=smb_server.storage_options | GUEST)
    with pytest.raises(PermissionError, match="require_signing=False"):
        place.filesystem.list(place.path)


@pytest.mark.parametrize(("options", "is_signed"), [({}, True), (UNSIGNED, True), (GUEST | UNSIGNED, False)])
def test_all_but_a_guest_sign_their_requests(smb_server, options, is_signed):
    port, sent = Port(), []
    relay = Relay(port.number, smb_server.port)
    relay.start()
    url = smb_server.url.replace(f":{smb_server.port}/", f":{relay.port}/")
    place = locate(url, storage_options=smb_server.storage_options | options)
    place.filesystem.list(place.path)
    relay.on_request = sent.append
    place.filesystem.stat(place.path)
    relay.stop()
    port.release()
    flags = b"".join(sent).partition(b"\xfeSMB")[2][12]
    assert bool(flags & 0x08) == is_signed
