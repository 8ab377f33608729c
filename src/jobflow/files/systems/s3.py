"""Folders in S3 buckets.

This makes S3's own requests through s3fs's client. Its file calls cache listings, cut a key at
`?versionId=`, and cannot make a copy or a delete conditional.
"""

import errno
import functools
import hashlib
import io
import itertools
import posixpath
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from jobflow.files.systems.failures import Guard, changed, os_error
from jobflow.files.systems.options import Url, check_names, take_timeout
from jobflow.files.systems.place import Place
from jobflow.files.systems.streams import Download, reader
from jobflow.protocols.filesystem import Entry, FileChangedError
from jobflow.values.errors import ConfigError

Answer = Mapping[str, Any]

#: Larger objects are copied in parts, which also keeps each request inside the timeout. One copy may be 5 GB.
COPY_PART = 128 << 20
UPLOAD_PART = 8 << 20

_MOST_PARTS = 10_000
_SLOWEST_UPLOAD = 64 << 10  # bytes a second
_ORIGIN_MARK = "jobflow-source"
_KEPT_HEADERS = ("CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage", "ContentType")
_OPTIONS = (
    *("key", "secret", "token", "username", "password", "anon", "profile"),
    *("endpoint_url", "use_ssl", "session"),
    *("client_kwargs", "config_kwargs", "s3_additional_kwargs", "requester_pays", "cache_regions", "timeout"),
)


def at_url(url: Url) -> Place:
    if "port" in url.options:
        raise ConfigError(
            "An s3:// location names a bucket, not a server. Use the storage option endpoint_url."
        )
    check_names(url.options, _OPTIONS, "S3")
    options = dict(url.options)
    timeout = take_timeout(options)

    def make() -> Any:
        import s3fs

        config: dict[str, Any] = {
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "max_pool_connections": 256,
        }
        config |= {
            "retries": {"mode": "standard", "total_max_attempts": 2},
            **options.get("config_kwargs", {}),
        }
        fs = s3fs.S3FileSystem(**options | {"config_kwargs": config}, skip_instance_cache=True)
        fs.retries = 1  # its own would multiply botocore's, and the next poll tries again anyway
        return fs

    return _place(make, url.host + url.path, options, timeout)


def on_instance(fs: Any, path: str, options: dict[str, Any]) -> Place:
    check_names(options, ["timeout"], "An S3FileSystem that is already made")
    return _place(lambda: fs, path, fs.storage_options, take_timeout(options))


def _place(make: Callable[[], Any], path: str, options: Mapping[str, Any], timeout: float) -> Place:
    bucket = path.partition("/")[0]
    if not bucket:
        raise ConfigError("The S3 location names no bucket. Use s3://bucket/folder.")
    return Place(S3FileSystem(make, Guard(f"s3://{bucket}", options), timeout), path, "s3://")


class S3FileSystem:
    """Paths are `bucket/key`."""

    remote = True
    renames = False

    def __init__(self, make: Callable[[], Any], guard: Guard, timeout: float) -> None:
        self._make = functools.cache(make)
        self._making = threading.Lock()
        self._guard = guard
        self._timeout = timeout

    def list(self, folder: str) -> Sequence[Entry]:
        entries = []
        page = self._page(folder)
        start = len(_prefix(folder))
        while True:
            for item in page.get("Contents", ()):
                if name := item["Key"][start:]:  # a folder's own marker has no name
                    entries.append(_entry(name, item["Size"], item))
            entries += [Entry(item["Prefix"][start:-1], "folder") for item in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                break
            page = self._page(folder, ContinuationToken=page["NextContinuationToken"])
        # As part of a path, these names would point to some other place.
        return [
            Entry(entry.name or "/", "unsafe") if entry.name in ("", ".", "..") else entry
            for entry in entries
        ]

    def stat(self, path: str) -> Entry | None:
        name, is_bucket = posixpath.basename(path), not _address(path)["Key"]
        if not is_bucket and (head := self._head(path)):
            return _entry(name, head["ContentLength"], head)
        page = self._page(path, MaxKeys=1)  # which also tells a missing key from a missing bucket
        return (
            Entry(name, "folder") if is_bucket or page.get("Contents") or page.get("CommonPrefixes") else None
        )

    def open(self, path: str) -> BinaryIO:
        first = self._request("get_object", path)
        unread = [first]

        def start(offset: int) -> Download:
            again = {"Range": f"bytes={offset}-", "IfMatch": first["ETag"]}
            body = (unread.pop() if unread else self._request("get_object", path, **again))["Body"]

            async def close() -> None:
                body.close()

            return Download(lambda count: self._await(body.read, count), lambda: self._await(close))

        return reader(start, first["ContentLength"])

    def write(self, path: str, content: BinaryIO) -> None:
        chunks = _chunks(content)
        first = next(chunks, b"")
        if len(first) < UPLOAD_PART:
            self._request("put_object", path, Body=first)
        else:
            parts = ({"Body": chunk} for chunk in itertools.chain([first], chunks))
            self._in_parts(path, "upload_part", parts, headers={}, condition={})

    def make_folder(self, folder: str) -> None:
        """A folder is there as soon as a key is in it."""

    def move(self, source: str, target: str, expected: Entry | None = None) -> None:
        head = self._existing(source)
        found = _entry("", head["ContentLength"], head)
        # The ETag alone would miss a later upload of the same content.
        if expected and (found.fingerprint, found.modified) != (expected.fingerprint, expected.modified):
            raise changed(source)
        self._copy(source, target, head, marks={}, condition={})
        newer = self._remove_version(source, head)
        if newer and newer["ETag"] != head["ETag"] and newer["ETag"] == self._existing(target)["ETag"]:
            self.remove(target)  # some look-alikes ignore the condition, and copy what is there by then
            raise changed(source)

    def publish(self, source: str, target: str) -> None:
        head = self._existing(source)
        # The mark lets a repeat know its own copy, if the first try was cut off before its delete.
        mark = hashlib.sha256(
            f"{source}\0{head['ETag']}\0{head['LastModified'].timestamp()}".encode()
        ).hexdigest()
        there = self._head(target)  # some S3 look-alikes ignore If-None-Match
        if there is None:
            try:
                self._copy(source, target, head, marks={_ORIGIN_MARK: mark}, condition={"IfNoneMatch": "*"})
            except FileChangedError:  # S3 does not say which of the two conditions failed
                if (there := self._head(target)) is None:
                    raise
        if there and there["Metadata"].get(_ORIGIN_MARK) != mark:
            raise os_error(errno.EEXIST, target)
        self._remove_version(source, head)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._request("delete_object", path)

    def remove_folder(self, folder: str) -> bool:
        """A folder vanishes with its last key. Folder marker objects are left, since jobflow makes none."""
        return False

    def sync(self, paths: Collection[str]) -> None:
        """S3 answers a request only when its effect is durable."""

    def copy_metadata(self, path: str, like: Entry) -> None:
        """An object has no mode, and only S3 sets its time."""

    def local_path(self, path: str) -> Path | None:
        return None

    def _copy(self, source: str, target: str, head: Answer, *, marks: Answer, condition: Answer) -> None:
        size = head["ContentLength"]
        origin = {"CopySource": _address(source), "CopySourceIfMatch": head["ETag"]}
        headers = {name: head[name] for name in _KEPT_HEADERS if name in head}
        headers["Metadata"] = {**head["Metadata"], **marks}
        if size <= COPY_PART:
            new_headers = {"MetadataDirective": "REPLACE", **headers} if marks else {}
            self._request("copy_object", target, **origin, **new_headers, **condition)
            return
        step = max(COPY_PART, -(-size // _MOST_PARTS))
        spans = (f"bytes={start}-{min(start + step, size) - 1}" for start in range(0, size, step))
        parts = (origin | {"CopySourceRange": span} for span in spans)
        self._in_parts(target, "upload_part_copy", parts, headers=headers, condition=condition)

    def _in_parts(
        self, path: str, method: str, parts: Iterable[Answer], *, headers: Answer, condition: Answer
    ) -> None:
        upload = self._request("create_multipart_upload", path, **headers)["UploadId"]
        try:
            sent = []
            for number, part in enumerate(parts, 1):
                answer = self._request(method, path, UploadId=upload, PartNumber=number, **part)
                sent.append({"PartNumber": number, "ETag": answer.get("CopyPartResult", answer)["ETag"]})
            self._request(
                "complete_multipart_upload",
                path,
                UploadId=upload,
                MultipartUpload={"Parts": sent},
                **condition,
            )
        except BaseException:
            with suppress(OSError):  # unfinished parts are invisible, but are billed
                self._request("abort_multipart_upload", path, UploadId=upload)
            raise

    def _remove_version(self, path: str, head: Answer) -> Answer | None:
        """Delete an object, or else give the newer version that was found in its place."""
        # The ETag alone would miss a second upload of the same content, and some look-alikes ignore If-Match.
        now = self._head(path)
        if not now or any(now.get(name) != head.get(name) for name in ("ETag", "LastModified", "VersionId")):
            return now
        try:
            with suppress(FileChangedError, FileNotFoundError):
                self._request("delete_object", path, IfMatch=head["ETag"])
        except io.UnsupportedOperation:
            raise OSError(
                f"s3://{path} was copied but not deleted: the server has no conditional delete, so a newer "
                "upload could be lost. Use done=None to leave files in place."
            ) from None
        return None

    def _existing(self, path: str) -> Answer:
        head = self._head(path)
        if head is None:
            self._page(path, MaxKeys=1)  # raises if it is the bucket that is missing
            raise os_error(errno.ENOENT, path)
        return head

    def _head(self, path: str) -> Answer | None:
        try:
            return self._request("head_object", path)
        except FileNotFoundError:
            return None

    def _page(self, folder: str, **more: Any) -> Answer:
        return self._request("list_objects_v2", folder, Prefix=_prefix(folder), Delimiter="/", **more)

    def _request(self, method: str, path: str, **parameters: Any) -> Answer:
        address = _address(path)
        if method == "list_objects_v2":
            del address["Key"]
        limit = self._timeout + len(parameters.get("Body", b"")) / _SLOWEST_UPLOAD
        fs = self._fs()

        def send() -> Answer:
            try:
                answer: Answer = fs.call_s3(method, timeout=limit, **address, **parameters)
            except OSError as error:
                raise _explained(error, path) from None
            return answer

        return self._guard(send)

    def _await(self, function: Callable[..., Any], *args: object) -> Any:
        from fsspec.asyn import sync

        return self._guard(sync, self._fs().loop, function, *args, timeout=self._timeout)

    def _fs(self) -> Any:
        with self._making:
            return self._guard.connecting(self._make)


def _explained(error: OSError, path: str) -> OSError:
    code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
    if code in ("NoSuchKey", "404"):
        return os_error(errno.ENOENT, path)
    if code in ("PreconditionFailed", "412"):
        return changed(path)
    if code in ("NotImplemented", "501"):
        return io.UnsupportedOperation(str(error))
    if isinstance(error, FileNotFoundError | FileExistsError):  # the bucket, say: nothing is known of the key
        return OSError(f"{path!r}: {error.strerror or error}")
    return type(error)(f"{path!r}: {error}") if isinstance(error, PermissionError) else error


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}


def _prefix(folder: str) -> str:
    key = _address(folder)["Key"]
    return f"{key}/" if key else ""


def _entry(name: str, size: int, facts: Answer) -> Entry:
    # In whole seconds, since a listing may be more exact than a HEAD request.
    modified = float(int(facts["LastModified"].timestamp()))
    # The time tells our object from a later upload of the same content.
    return Entry(name, "file", size, modified, facts["ETag"].strip('"'), f"{modified:.0f}")


def _chunks(content: BinaryIO) -> Iterator[bytes]:
    """Full parts, even from a stream that gives short reads. They grow, since there may be only so many."""
    for number in itertools.count():
        pieces, wanted = [], UPLOAD_PART << (number // 1_000)
        while wanted and (piece := content.read(wanted)):
            pieces.append(piece)
            wanted -= len(piece)
        if not pieces:
            return
        yield b"".join(pieces)
