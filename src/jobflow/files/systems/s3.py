"""Folders in S3 buckets, through s3fs's client."""

import errno
import io
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from jobflow.files.systems.failures import Guard, changed, os_error
from jobflow.files.systems.objects import ObjectStore, Version, bucket_and_key, prefix_of
from jobflow.files.systems.options import Url, check_names, server_of, take_timeout
from jobflow.files.systems.place import Place
from jobflow.files.systems.streams import Download
from jobflow.protocols.filesystem import Entry
from jobflow.values.errors import ConfigError

Answer = Mapping[str, Any]

#: Larger objects are copied in parts, which also keeps each request inside the timeout. One copy may be 5 GB.
COPY_PART = 128 << 20

_MOST_PARTS = 10_000
_MARK = "jobflow-source"
_KEPT_HEADERS = ("CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage", "ContentType")
#: Unless it is told these again, a copy gets the bucket's defaults.
_KEPT_KEY = ("ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled")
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
    filesystem = S3FileSystem(make, Guard(f"s3://{bucket}", options), timeout)
    return Place(filesystem, path, "s3://", server=server_of("s3://", options))


class S3FileSystem(ObjectStore):
    """Paths are `bucket/key`."""

    _tags_repeat = True

    def _entries(self, folder: str, page: int | None = None) -> Iterator[Entry]:
        prefix = prefix_of(folder)
        query: dict[str, Any] = {"Prefix": prefix, "Delimiter": "/"} | ({"MaxKeys": page} if page else {})
        while True:
            answer = self._request("list_objects_v2", folder, **query)
            for item in answer.get("Contents", ()):
                yield _entry(item["Key"][len(prefix) :], item["Size"], item)
            for item in answer.get("CommonPrefixes", ()):
                yield Entry(item["Prefix"][len(prefix) : -1], "folder")
            if not answer.get("IsTruncated"):
                return
            query["ContinuationToken"] = answer["NextContinuationToken"]

    def _describe(self, path: str) -> Version:
        return _version(path, self._request("head_object", path))

    def _begin_download(self, path: str) -> tuple[Version, Download]:
        answer = self._request("get_object", path)
        return _version(path, {**answer, "Body": None}), self._body(answer)

    def _download(self, path: str, version: Version, offset: int) -> Download:
        return self._body(self._request("get_object", path, Range=f"bytes={offset}-", IfMatch=version.tag))

    def _body(self, answer: Answer) -> Download:
        async def close() -> None:
            answer["Body"].close()

        return Download(lambda count: self._await(answer["Body"].read, count), lambda: self._await(close))

    def _upload(self, path: str, content: bytes) -> None:
        self._request("put_object", path, Body=content)

    def _upload_parts(self, path: str, parts: Iterator[bytes]) -> None:
        self._in_parts(path, "upload_part", ({"Body": part} for part in parts), headers={}, condition={})

    def _copy(self, source: str, target: str, version: Version, mark: str | None) -> Entry | None:
        size, head = version.entry.size, version.facts
        origin = {"CopySource": _address(source), "CopySourceIfMatch": version.tag}
        condition = {"IfNoneMatch": "*"} if mark else {}
        chosen = self._fs().s3_additional_kwargs.keys()  # what the user has set goes first
        kept = [
            *_KEPT_HEADERS,
            "StorageClass",
            *(_KEPT_KEY if "SSEKMSKeyId" in head and not chosen & _KEPT_KEY else ()),
        ]
        headers = {name: head[name] for name in kept if name in head and name not in chosen}
        headers["Metadata"] = head["Metadata"] | ({_MARK: mark} if mark else {})
        if size <= COPY_PART:
            answer = self._request(
                "copy_object", target, **origin, MetadataDirective="REPLACE", **headers, **condition
            )
            return _copy_entry(target, version.entry, answer.get("CopyObjectResult", {}))
        with suppress(io.UnsupportedOperation):  # only a copy in one request brings them along
            if tags := self._request("get_object_tagging", source).get("TagSet"):
                headers["Tagging"] = urlencode({tag["Key"]: tag["Value"] for tag in tags})
        step = max(COPY_PART, -(-size // _MOST_PARTS))
        spans = (f"bytes={start}-{min(start + step, size) - 1}" for start in range(0, size, step))
        parts = (origin | {"CopySourceRange": span} for span in spans)
        self._in_parts(target, "upload_part_copy", parts, headers=headers, condition=condition)
        return None

    def _in_parts(
        self, path: str, method: str, parts: Iterable[Answer], *, headers: Answer, condition: Answer
    ) -> None:
        upload = {"UploadId": self._request("create_multipart_upload", path, **headers)["UploadId"]}
        try:
            sent = []
            for number, part in enumerate(parts, 1):
                answer = self._request(method, path, **upload, PartNumber=number, **part)
                if not (
                    tag := answer.get("CopyPartResult", answer).get("ETag")
                ):  # some look-alikes give none
                    listed = self._request("list_parts", path, **upload, PartNumberMarker=number - 1)
                    tag = next(each["ETag"] for each in listed["Parts"] if each["PartNumber"] == number)
                sent.append({"PartNumber": number, "ETag": tag})
            self._request(
                "complete_multipart_upload", path, **upload, MultipartUpload={"Parts": sent}, **condition
            )
        except BaseException:
            with suppress(OSError):  # unfinished parts are invisible, but are billed
                self._request("abort_multipart_upload", path, **upload)
            raise

    def _delete(self, path: str, tag: str | None) -> None:
        self._request("delete_object", path, **({"IfMatch": tag} if tag else {}))

    def _request(self, method: str, path: str, **parameters: Any) -> Answer:
        address, fs = _address(path), self._fs()
        if method == "list_objects_v2":
            del address["Key"]

        async def send() -> Answer:
            try:
                answer: Answer = await fs._call_s3(method, **address, **parameters)
            except OSError as error:
                raise _explained(error, path) from None
            return answer

        return self._await(send, sending=len(parameters.get("Body", b"")))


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
    return dict(zip(("Bucket", "Key"), bucket_and_key(path), strict=True))


def _version(path: str, head: Answer) -> Version:
    entry = _entry(posixpath.basename(path), head["ContentLength"], head)
    return Version(entry, head["ETag"], head["Metadata"].get(_MARK), head)


def _copy_entry(path: str, source: Entry, result: Answer) -> Entry | None:
    """Some look-alikes answer a copy with no ETag, or with a time of zero."""
    if not (result.get("ETag") and result.get("LastModified")):
        return None
    entry = _entry(posixpath.basename(path), source.size, result)
    return entry if entry.modified >= source.modified else None


def _entry(name: str, size: int, facts: Answer) -> Entry:
    # In whole seconds, since a listing may be more exact than a HEAD request.
    modified = float(int(facts["LastModified"].timestamp()))
    # The time tells our object from a later upload of the same content.
    return Entry(name, "file", size, modified, facts["ETag"].strip('"'), f"{modified:.0f}")
