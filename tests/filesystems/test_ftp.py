import ftplib
import os
import ssl
import traceback

import fsspec
import pytest
from support.flows import problems
from support.servers import PASSWORD, wait_until

from jobflow import Engine, Job
from jobflow.files.systems import ftp_listings, locate
from jobflow.pollers import Folder, Quiet
from jobflow.protocols.filesystem import Entry


def listing(server, **options):
    place = locate(server.url, storage_options=server.storage_options | options)
    return sorted(entry[:2] for entry in place.filesystem.list(place.path))


@pytest.fixture(params=["ftp", "ftp-old"])
def plain_server(request, make_ftp_server):
    return make_ftp_server(request.param)


@pytest.mark.parametrize("kind", ["ftps", "ftps-implicit"])
def test_an_unknown_certificate_is_refused_unless_a_context_trusts_it(make_ftp_server, kind):
    server = make_ftp_server(kind)
    with pytest.raises(OSError, match="certificate verify failed"):
        listing(server, ca_file=None)
    context = ssl.create_default_context(cafile=server.storage_options["ca_file"])
    assert listing(server, ca_file=None, ssl_context=context) == []


def test_a_trusted_certificate_for_another_host_is_refused(make_ftp_server):
    with pytest.raises(OSError, match="mismatch"):
        listing(make_ftp_server("ftps", certified="other.invalid"))


def test_the_certificate_is_checked_for_an_instance_that_checked_none(ftps_server):
    instance, path = fsspec.url_to_fs(ftps_server.url.replace("ftps:", "ftp:"), tls=True)
    with pytest.raises(OSError, match="certificate verify failed"):
        locate(path, instance).filesystem.list(path)


def test_ftps_never_falls_back_to_plain_text(ftp_server):
    with pytest.raises(OSError, match='"AUTH" not understood'):
        listing(ftp_server, tls=True)


def test_a_password_that_the_server_echoes_is_masked(ftp_server):
    password = f"echo-{PASSWORD}"
    with pytest.raises(PermissionError, match=r"login was refused: 530 \*\*\*") as caught:
        listing(ftp_server, password=password)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


def test_a_folder_is_made_whose_parent_appears_just_after_a_refusal(plain_server, monkeypatch):
    send = ftplib.FTP.sendcmd

    def send_as_the_parent_is_made(ftp, line):
        try:
            return send(ftp, line)
        finally:
            if line.startswith("MKD"):
                (plain_server.root / "parent").mkdir(exist_ok=True)

    monkeypatch.setattr(ftplib.FTP, "sendcmd", send_as_the_parent_is_made)
    place = locate(plain_server.url, storage_options=plain_server.storage_options)
    place.filesystem.make_folder(f"{place.path}/parent/child")
    assert (plain_server.root / "parent/child").is_dir()


def test_a_refusal_is_not_absence(plain_server):
    plain_server.put("a", b"a")
    place = locate(plain_server.url, storage_options={"username": "reader"})
    fs, a = place.filesystem, place.joined("a").path
    for call, *arguments in [(fs.open, a), (fs.remove, a), (fs.move, a, f"{a}2"), (fs.make_folder, f"{a}2")]:
        with pytest.raises(OSError, match="Not enough privileges") as caught:
            call(*arguments)
        assert not isinstance(caught.value, FileNotFoundError)
    assert fs.stat(f"{a}2") is None
    assert plain_server.files() == {"a": b"a"}


def test_names_that_ftp_cannot_carry_are_unsafe_and_spoil_nothing(plain_server):
    for name in ("a", "a\nb", "a\r\nc", "caf\udce9", "what?"):
        plain_server.put(name, b"a")
    unsafe = [(name, "unsafe") for name in ("a\nb", "a\r\nc", "caf?")]
    assert listing(plain_server) == [("a", "file"), *unsafe, ("what?", "file")]

    place = locate(plain_server.url)
    with pytest.raises(OSError, match="cannot carry"):
        place.filesystem.remove(place.joined("a\r\nc").path)
    assert len(plain_server.names()) == 5


def test_links_and_fifos_are_not_listed_as_files(plain_server):
    plain_server.put("a", b"a")
    (plain_server.root / "link").symlink_to("a")
    (plain_server.root / "up").symlink_to("..")
    os.mkfifo(plain_server.root / "pipe")
    assert listing(plain_server) == [("a", "file"), ("link", "link"), ("pipe", "other"), ("up", "link")]


def test_times_are_in_utc_to_the_second(plain_server):
    plain_server.put("a", b"a")
    os.utime(plain_server.root / "a", (0, 1_000_000_001))
    place = locate(plain_server.url)
    assert [entry.modified for entry in place.filesystem.list(place.path)] == [1_000_000_001]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "-rw-r--r--    1 1000     1000          512 Jan 05  2024 a 7 Jan 05  2024 b",
            ("a 7 Jan 05  2024 b", "file", 512),
        ),
        ("-rw-r--r--    1 0        0            4096 Dec 31 04:35 a", ("a", "file", 4096)),
        ("-rw-r--r--    1 ftp      12           2024 Dec 31  2023 a", ("a", "file", 2024)),
        ("-rw-r--r--+ 1 owner 7 2027-01-05 09:30 a -> b", ("a -> b", "file", 7)),
        ("drwxr-xr-x 2 domain users staff 4096 Mär  5 09:30 sub", ("sub", "folder", 0)),
        ("01-05-27  09:30AM                  512 a b.pdf", ("a b.pdf", "file", 512)),
        ("01-05-2027  21:30       <DIR>          sub", ("sub", "folder", 0)),
    ],
)
def test_the_usual_forms_of_list_are_read(line, expected):
    assert [
        entry[:3] for entry in ftp_listings.parse(f"total 8\r\n{line}\r\n", ftp_listings.from_columns)
    ] == [expected]


def test_a_listing_in_an_unknown_form_is_an_error_and_not_empty():
    with pytest.raises(ValueError, match="unknown form"):
        ftp_listings.parse("INVOICE.PDF;1 9 5-JAN-2027\r\n", ftp_listings.from_columns)


def test_an_account_that_may_not_set_times_gets_no_error(plain_server):
    plain_server.put("a", b"a")
    place = locate(plain_server.url, storage_options={"username": "reader"})
    place.filesystem.copy_metadata(place.joined("a").path, Entry("a", "file", modified=1e9))
    assert (plain_server.root / "a").stat().st_mtime > 1e9


def test_a_listing_that_was_cut_short_is_an_error(ftp_server):
    ftp_server.put("crowded/a", b"a")
    place = locate(f"{ftp_server.url}/crowded")
    with pytest.raises(OSError, match="cut its listing short"):
        place.filesystem.list(place.path)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_on_vsftpd_a_paused_upload_holds_up_nothing_and_done_is_not_listed(
    vsftpd_server, anyio_backend
):
    server = vsftpd_server
    (server.root / "done").mkdir(0o333)
    job = Job("read", lambda item: item.file.read_bytes().decode(), poller=Folder(server.url, ready=Quiet(0)))
    with ftplib.FTP() as sender:
        sender.connect("127.0.0.1", server.port)
        sender.login()
        async with Engine([job], store=":memory:") as engine:
            with sender.transfercmd(f"STOR {locate(server.url).path}/a") as upload:
                upload.sendall(bytes(1 << 17))
                wait_until(lambda: server.read("a"), "the upload to begin")
                server.put("b", b"whole")
                assert ((await engine.drain(timeout=20)).done, await problems(engine)) == (1, "")
                assert "open for writing" in str(await engine.explain("a"))
                upload.sendall(b"end")
            sender.voidresp()
            await engine.drain()
            assert [item.data[-3:] for item in await engine.items()] == ["ole", "end"]
    assert len(os.listdir(server.root / "done")) == 2


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_server_that_allows_two_connections_is_served_by_two(ftp_server, anyio_backend):
    for number in range(12):
        ftp_server.put(str(number), b"a")
    folder = Folder(ftp_server.url, storage_options={"username": "limited"}, ready=Quiet(0))
    job = Job("read", lambda item: len(item.file.read_bytes()), poller=folder, concurrency=4)
    summary = await Engine([job], store=":memory:").drain()
    assert (summary.done, summary.problems) == (12, [])
