import io
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.flows import nothing, problems

from jobflow import ConfigError, Engine, Job
from jobflow.files.systems import locate, objects, s3
from jobflow.pollers import Destination, Folder, Immediately
from jobflow.protocols.filesystem import FileChangedError


@pytest.fixture
def fs(s3_server):
    return locate(s3_server.url, storage_options=s3_server.storage_options).filesystem


@pytest.fixture
def inbox(s3_server):
    return f"{s3_server.bucket}/inbox"


@pytest.fixture
def requests(s3_server):
    """The start of each request that changes something, in lower case."""
    seen = []

    def record(data):
        if data.startswith((b"PUT ", b"POST ", b"DELETE ")):
            seen.append(data.partition(b"\r\n\r\n")[0].decode().lower() + "\r\n")

    s3_server.relay.on_request = record
    return seen


def test_the_copy_and_the_delete_carry_their_conditions(s3_server, fs, inbox, requests):
    # moto enforces only the last of these.
    s3_server.put("a", b"a")
    entry = fs.stat(f"{inbox}/a")
    fs.move(f"{inbox}/a", f"{inbox}/b", entry)
    fs.publish(f"{inbox}/b", f"{inbox}/c")

    move, move_delete, publish, publish_delete = requests
    assert "\nif-none-match: *\r" in publish
    assert all(f'\nx-amz-copy-source-if-match: "{entry.fingerprint}"\r' in copy for copy in (move, publish))
    assert all(f'\nif-match: "{entry.fingerprint}"\r' in delete for delete in (move_delete, publish_delete))


def test_an_upload_just_before_the_delete_is_kept(s3_server, fs, inbox):
    s3_server.put("a", b"old")
    s3_server.relay.on_request = lambda data: data.startswith(b"DELETE ") and s3_server.put("a", b"new")
    fs.move(f"{inbox}/a", f"{inbox}/taken", fs.stat(f"{inbox}/a"))
    assert s3_server.files() == {"a": b"new", "taken": b"old"}


@pytest.mark.parametrize("newer", [b"old", b"new"])
def test_an_upload_since_the_last_read_is_kept(s3_server, fs, inbox, newer):
    s3_server.put("a", b"old")
    [entry] = fs.list(inbox)
    fs.open(f"{inbox}/a").close()
    time.sleep(1.05 * (newer == b"old"))  # S3's times are in whole seconds
    s3_server.put("a", newer)
    with suppress(FileChangedError):
        fs.move(f"{inbox}/a", f"{inbox}/taken", entry)
    assert s3_server.files() == ({"a": b"old", "taken": b"old"} if newer == b"old" else {"a": b"new"})


def test_a_publish_that_was_cut_off_after_its_copy_is_finished(s3_server, fs, inbox):
    def cut_deletes(data):
        if data.startswith(b"DELETE "):
            raise ConnectionResetError

    s3_server.client.put_object(
        Bucket=s3_server.bucket, Key="inbox/a", Body=b"a", ContentType="text/xml", Metadata={"by": "scanner"}
    )
    s3_server.relay.on_request = cut_deletes
    with pytest.raises(OSError, match="closed"):
        fs.publish(f"{inbox}/a", f"{inbox}/done/a")
    assert s3_server.names() == ["a", "done/a"]

    s3_server.relay.on_request = lambda data: None
    fs.publish(f"{inbox}/a", f"{inbox}/done/a")
    assert s3_server.files() == {"done/a": b"a"}
    head = s3_server.client.head_object(Bucket=s3_server.bucket, Key="inbox/done/a")
    assert (head["ContentType"], head["Metadata"]["by"]) == ("text/xml", "scanner")


def test_a_large_object_is_written_and_copied_in_parts(s3_server, fs, inbox, requests, monkeypatch):
    monkeypatch.setattr(s3, "COPY_PART", 5 << 20)
    content = random.Random(0).randbytes(objects.UPLOAD_PART + 1)
    fs.write(f"{inbox}/a", io.BytesIO(content))
    entry = fs.stat(f"{inbox}/a")
    fs.publish(f"{inbox}/a", f"{inbox}/b")

    assert s3_server.files() == {"b": content}
    copies = [request for request in requests if "copy-source-range" in request]
    assert len(copies) == 2
    assert all(f'copy-source-if-match: "{entry.fingerprint}"' in copy for copy in copies)


def test_a_name_taken_during_a_publish_is_not_replaced(s3_server, fs, inbox, monkeypatch):
    monkeypatch.setattr(s3, "COPY_PART", 2)  # moto enforces If-None-Match on a copy in parts
    monkeypatch.setattr(s3, "_MOST_PARTS", 1)
    s3_server.put("a", b"ours")
    s3_server.relay.on_request = lambda data: data.startswith(b"PUT ") and s3_server.put("b", b"theirs")
    with pytest.raises(FileExistsError):
        fs.publish(f"{inbox}/a", f"{inbox}/b")
    assert s3_server.files() == {"a": b"ours", "b": b"theirs"}
    assert "Uploads" not in s3_server.client.list_multipart_uploads(Bucket=s3_server.bucket)


def test_a_seek_never_joins_two_versions(s3_server, fs, inbox):
    s3_server.put("a", b"old" * 100_000)
    with fs.open(f"{inbox}/a") as file:
        s3_server.put("a", b"new")
        file.seek(1)
        with pytest.raises(FileChangedError):
            file.read()


def test_a_listing_past_a_thousand_keys_is_complete(s3_server, fs, inbox):
    names = [f"{number:04}" for number in range(1_005)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(s3_server.put, names, [b""] * len(names)))
    assert [entry.name for entry in fs.list(inbox)] == names


def test_markers_are_folders_and_keys_that_no_path_can_name_are_unsafe(s3_server, fs, inbox):
    for name in ("", "marked/", "/a", "../a"):
        s3_server.put(name, b"")
    assert sorted(entry[:2] for entry in fs.list(inbox)) == [
        ("..", "unsafe"),
        ("/", "unsafe"),
        ("marked", "folder"),
    ]
    assert fs.list(f"{inbox}/marked") == []


def test_a_missing_bucket_is_an_outage(s3_server, fs, inbox):
    assert fs.stat(s3_server.bucket).kind == "folder"
    s3_server.client.delete_bucket(Bucket=s3_server.bucket)
    a = f"{inbox}/a"
    for call, *arguments in [
        (fs.list, inbox),
        (fs.stat, a),
        (fs.open, a),
        (fs.remove, a),
        (fs.move, a, f"{a}2"),
    ]:
        with pytest.raises(OSError, match="bucket does not exist") as caught:
            call(*arguments)
        assert not isinstance(caught.value, FileNotFoundError)


def test_a_later_upload_of_the_same_content_is_not_moved_for_the_earlier_one(s3_server, fs, inbox):
    s3_server.put("a", b"same")
    [earlier] = fs.list(inbox)
    time.sleep(1.05)  # S3's times are in whole seconds
    s3_server.put("a", b"same")
    with pytest.raises(FileChangedError):
        fs.move(f"{inbox}/a", f"{inbox}/taken", earlier)
    assert s3_server.names() == ["a"]
    fs.move(f"{inbox}/a", f"{inbox}/taken", *fs.list(inbox))
    assert s3_server.names() == ["taken"]


@pytest.mark.parametrize("part", [s3.COPY_PART, 5 << 20])
def test_a_copy_keeps_its_key_class_and_tags(s3_server, fs, inbox, monkeypatch, part):
    monkeypatch.setattr(s3, "COPY_PART", part)
    kept = {"StorageClass": "STANDARD_IA", "ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "invoices"}
    client, bucket = s3_server.client, {"Bucket": s3_server.bucket}
    client.put_object(**bucket, Key="inbox/a", Body=bytes(6 << 20), Tagging="to=a%20b", **kept)
    fs.move(f"{inbox}/a", f"{inbox}/b")
    fs.publish(f"{inbox}/b", f"{inbox}/c")
    assert kept.items() <= client.head_object(**bucket, Key="inbox/c").items()
    assert client.get_object_tagging(**bucket, Key="inbox/c")["TagSet"] == [{"Key": "to", "Value": "a b"}]


def test_a_part_whose_answer_has_no_etag_is_looked_up(s3_server, fs, monkeypatch):
    monkeypatch.setattr(s3, "COPY_PART", 5 << 20)
    s3_server.put("careless/a", bytes(6 << 20))
    fs.move(*(f"{s3_server.bucket}/inbox/careless/{name}" for name in "ab"))
    assert s3_server.files() == {"careless/b": bytes(6 << 20)}


def engine_on(server, below="", **options):
    folder = Folder(
        server.url + below, storage_options=server.storage_options, ready=Immediately(), **options
    )
    return Engine([Job("read", nothing, poller=folder)], store=":memory:")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_nothing_is_taken_from_a_server_that_ignores_conditions(s3_server, anyio_backend):
    s3_server.put("careless/a", b"a")
    async with engine_on(s3_server, "/careless") as engine:
        await engine.drain()
        assert "does not honour the condition of a delete" in await problems(engine)
    assert s3_server.names() == ["careless/a"]
    for choice in ({"done": None}, {"unique_names": True}):
        assert (await engine_on(s3_server, "/careless", **choice).drain()).done == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_keep_deletes_conditionally_and_copies_nothing(s3_server, requests, anyio_backend):
    s3_server.put("a", b"a")
    await engine_on(s3_server, keep=0).drain()
    filing, deletion = (request for request in requests if "/done/" in request.partition("\n")[0])
    assert (filing[:3], deletion[:6], "\nif-match:" in deletion) == ("put", "delete", True)
    assert s3_server.names() == [".jobflow/folder-id"]


def test_one_path_on_two_servers_is_two_folders():
    first, second = ({"endpoint_url": f"http://127.0.0.1:{port}"} for port in (1, 2))
    with pytest.raises(ConfigError, match="is the watched folder"):
        Folder("s3://a/in", storage_options=first, done=Destination("s3://a/in", storage_options=first))
    Folder("s3://a/in", storage_options=first, done=Destination("s3://a/in", storage_options=second))


def test_the_users_own_key_goes_before_that_of_the_source(s3_server, inbox):
    ours, client, bucket = {"ServerSideEncryption": "AES256"}, s3_server.client, {"Bucket": s3_server.bucket}
    client.put_object(
        **bucket, Key="inbox/a", Body=b"a", ServerSideEncryption="aws:kms", SSEKMSKeyId="theirs"
    )
    place = locate(s3_server.url, storage_options=s3_server.storage_options | {"s3_additional_kwargs": ours})
    place.filesystem.move(f"{inbox}/a", f"{inbox}/b")
    assert client.head_object(**bucket, Key="inbox/b")["ServerSideEncryption"] == "AES256"
