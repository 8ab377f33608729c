import io
import random

import pytest
from support.filesystems import PlaceContract
from support.flows import nothing, problems, states

from jobflow import Engine, Fail, Job
from jobflow.files.listing import walk
from jobflow.files.systems.objects import UPLOAD_PART
from jobflow.pollers import Folder, Immediately, Quiet


@pytest.fixture
def anyio_backend():
    return "asyncio"


def folder_at(where, **options):
    return Folder(where.location, storage_options=where.storage_options, ready=Immediately(), **options)


class TestObjectStores(PlaceContract):
    folders_are_prefixes = True
    sets_modes = sets_times = False
    # Google's emulator cuts a path at a semicolon.
    awkward_names = tuple(name.replace(";", "") for name in PlaceContract.awkward_names)

    @pytest.fixture(params=["azurite", "gcs"])
    def place(self, request):
        return request.getfixturevalue(request.param).folder().place()

    def test_a_large_object_is_written_in_parts(self, filesystem, folder):
        content = random.Random(0).randbytes(UPLOAD_PART + 1)
        filesystem.write(f"{folder}/a", io.BytesIO(content))
        with filesystem.open(f"{folder}/a") as file:
            assert file.read() == content


class TestRcloneSftp(PlaceContract):
    sets_modes = False

    @pytest.fixture
    def place(self, rclone_sftp):
        return rclone_sftp.folder().place()


@pytest.mark.parametrize("server", ["azurite", "gcs", "webdav", "rclone_sftp"])
async def test_the_main_job(request, server):
    where, unique = request.getfixturevalue(server).folder(), server in ("gcs", "webdav")
    place = where.place()

    def read(item):
        if item.file.read_bytes() == b"bad" and not item.data:
            raise Fail("no")

    def files():
        found = walk(place.filesystem, place.path, lambda _: True)
        return sorted(entry.name.partition("/")[0] for entry in found if entry.kind == "file")

    for name in ("bad", "good"):
        place.filesystem.write(f"{place.path}/{name}", io.BytesIO(name.encode()))
    async with Engine(
        [Job("read", read, poller=folder_at(where, unique_names=unique))], store=":memory:"
    ) as engine:
        await engine.drain()
        assert files() == [".jobflow", "done", "failed", "failed"]
        await engine.retry((await engine.items(state="failed"))[0], data="mended")
        await engine.drain()
        assert files() == [".jobflow", "done", "done"]
        await engine.erase((await engine.items())[0])
        assert files() == [".jobflow", "done"]


def test_an_upload_to_azure_just_before_the_delete_is_kept(azurite):
    place = azurite.folder().place()
    fs, a, uploads = place.filesystem, f"{place.path}/a", [b"new"]
    fs.write(a, io.BytesIO(b"old"))
    azurite.relay.on_request = lambda data: (
        data.startswith(b"DELETE ") and uploads and fs.write(a, io.BytesIO(uploads.pop()))
    )
    fs.move(a, f"{a}2", fs.stat(a))
    assert [fs.open(path).read() for path in (a, f"{a}2")] == [b"new", b"old"]


def test_a_copy_on_azure_keeps_its_tier_metadata_and_tags(azurite):
    from azure.storage.blob import BlobServiceClient, StandardBlobTier

    where = azurite.folder()
    fs, folder = where.place().filesystem, where.place().path
    service = BlobServiceClient.from_connection_string(where.storage_options["connection_string"])
    container = service.get_container_client(folder.partition("/")[0])
    kept = {"metadata": {"by": "scanner"}, "tags": {"to": "ap"}}
    container.upload_blob("inbox/a", b"a", standard_blob_tier=StandardBlobTier.COOL, **kept)
    [entry] = fs.list(folder)
    fs.open(f"{folder}/a").close()
    fs.move(f"{folder}/a", f"{folder}/b", entry)
    fs.publish(f"{folder}/b", f"{folder}/c")
    copy = container.get_blob_client("inbox/c")
    facts = copy.get_blob_properties()
    assert (facts.blob_tier, facts.metadata["by"], copy.get_blob_tags()) == ("Cool", "scanner", kept["tags"])


async def test_a_file_on_azure_costs_eleven_requests(azurite):
    where, sent = azurite.folder(), []
    place = where.place()
    place.filesystem.write(f"{place.path}/a.xml", io.BytesIO(b"<invoice/>"))
    azurite.relay.on_request = lambda data: sent.append(data.partition(b"\r\n")[0].decode())
    folder = Folder(where.location, storage_options=where.storage_options, ready=Quiet(0.01))
    job = Job("read", lambda item: len(item.file.read_bytes()), poller=folder)
    async with Engine([job], store=":memory:") as engine:
        await engine.drain()
        [item] = await engine.items(state="done")
    assert len([line for line in sent if line[0].isupper() and ("a.xml" in line or item.id in line)]) == 11


def test_google_is_sent_the_conditions_that_its_emulator_ignores(gcs):
    place, sent = gcs.folder().place(), []
    place.filesystem.write(a := f"{place.path}/a", io.BytesIO(b"a"))
    gcs.relay.on_request = lambda data: data.startswith((b"POST ", b"DELETE ")) and sent.append(data)
    place.filesystem.publish(a, f"{a}2")
    copy, delete = sent
    assert (b"ifSourceGenerationMatch=" in copy, b"ifGenerationMatch=0" in copy) == (True, True)
    assert b"ifGenerationMatch=" in delete


@pytest.mark.parametrize("server", ["gcs", "webdav"])
async def test_nothing_is_taken_where_a_move_is_not_safe(request, server):
    job = Job("read", nothing, poller=folder_at(request.getfixturevalue(server).folder()))
    async with Engine([job], store=":memory:") as engine:
        await engine.drain()
        assert "unique_names=True" in await problems(engine)


async def test_a_name_that_webdav_would_change_is_left_alone(webdav):
    where, odd = webdav.folder(), ["a;b.pdf", "a#b.pdf", "a?b.pdf", "a%20b.pdf"]
    inbox = webdav.root / where.place().path
    for name in ("a", *odd):
        (inbox / name).write_text(name)
    job = Job(
        "read", lambda item: item.file.read_bytes().decode(), poller=folder_at(where, unique_names=True)
    )
    async with Engine([job], store=":memory:") as engine:
        await engine.drain()
        items, status = await engine.items(), await engine.status()
        assert set(await states(engine)) == {"done"}
    left = [name for name in odd if (inbox / name).exists()]
    assert sorted(item.data for item in items) == sorted(item.file.name for item in items)
    assert (len(items) + len(left), status.jobs["read"].intake.blocked) == (5, len(left))
