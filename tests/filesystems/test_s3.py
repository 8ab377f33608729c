import io
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobflow.files.systems import locate, s3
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
    content = random.Random(0).randbytes(s3.UPLOAD_PART + 1)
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
    s3_server.put("a", b"old")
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
