"""Folders in Azure's blob containers, through adlfs's client."""

import errno
import io
import posixpath
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from azure.core import MatchConditions
from azure.core.exceptions import HttpResponseError, ServiceRequestError, ServiceResponseError

from jobflow.files.systems.failures import changed, os_error
from jobflow.files.systems.objects import ObjectStore, Version, bucket_and_key, in_ranges, prefix_of
from jobflow.files.systems.streams import Download
from jobflow.protocols.filesystem import Entry

T = TypeVar("T")

_MARK = "jobflow_source"
#: The client would wait a quarter of a minute to try again, and the next poll does so anyway.
_ONCE = {"retry_total": 0}
_FIRST_READ = 1 << 18


class AzureFileSystem(ObjectStore):
    """Paths are `container/blob`."""

    def _entries(self, folder: str, page: int | None = None) -> Iterator[Entry]:
        container = self._fs().service_client.get_container_client(bucket_and_key(folder)[0])
        prefix, token = prefix_of(folder), None

        async def fetch() -> tuple[list[Any], str | None]:
            walk = container.walk_blobs(prefix or None, ["metadata"], results_per_page=page, **_ONCE)
            pages = walk.by_page(token)
            return [found async for found in await anext(pages)], pages.continuation_token

        while True:
            blobs, token = self._request(folder, fetch)
            for blob in blobs:
                name = blob.name[len(prefix) :]
                yield Entry(name[:-1], "folder") if name.endswith("/") else _entry(name, blob)
            if not token:
                return

    def _describe(self, path: str) -> Version:
        blob = self._call(path, "get_blob_properties")
        entry, is_whole = _entry(posixpath.basename(path), blob), blob.copy.status in (None, "success")
        return Version(entry, blob.etag, blob.metadata.get(_MARK) if is_whole else None, blob)

    def _begin_download(self, path: str) -> tuple[Version, Download]:
        async def begin() -> tuple[Any, bytes] | None:
            try:
                download = await self._blob(path).download_blob(0, _FIRST_READ, decompress=False, **_ONCE)
            except HttpResponseError as error:
                if error.status_code != 416:
                    raise
                return None  # an empty blob has no range
            return download.properties, await download.readall()

        if (begun := self._request(path, begin)) is None:
            return super()._begin_download(path)
        blob, start = begun
        blob.size = int(blob.content_range.rpartition("/")[2])  # it was that of the range
        version = Version(_entry(posixpath.basename(path), blob), blob.etag, None, None)  # it lacks the tier
        first, rest = io.BytesIO(start), self._download(path, version, len(start))
        return version, Download(lambda count: first.read(count) or rest.read(count), rest.close)

    def _download(self, path: str, version: Version, offset: int) -> Download:
        blob = self._blob(path)

        async def read(start: int, count: int) -> bytes:
            download = await blob.download_blob(start, count, decompress=False, **_if(version.tag), **_ONCE)
            return bytes(await download.readall())

        return in_ranges(lambda start, count: self._request(path, partial(read, start, count)), offset)

    def _upload(self, path: str, content: bytes) -> None:
        self._call(path, "upload_blob", data=content, overwrite=True)

    def _upload_parts(self, path: str, parts: Iterator[bytes]) -> None:
        blocks = list[str]()
        for part in parts:
            blocks.append(f"{len(blocks):06}")
            self._call(path, "stage_block", block_id=blocks[-1], data=part)
        self._call(path, "commit_block_list", block_list=blocks)

    def _copy(self, source: str, target: str, version: Version, mark: str | None) -> Entry | None:
        facts = version.facts
        options = {"source_etag": version.tag, "source_match_condition": MatchConditions.IfNotModified}
        if mark:
            options |= {
                "metadata": facts.metadata | {_MARK: mark},
                "match_condition": MatchConditions.IfMissing,
            }
        if facts.blob_tier and not facts.blob_tier_inferred:
            options["headers"] = {"x-ms-access-tier": facts.blob_tier}
        if facts.tag_count:
            options["tags"] = self._call(source, "get_blob_tags")
        answer = self._call(target, "start_copy_from_url", source_url=self._blob(source).url, **options)
        if answer["copy_status"] == "success":
            size, modified = version.entry.size, answer["last_modified"].timestamp()
            return Entry(
                posixpath.basename(target), "file", size, modified, _fingerprint(size, answer["etag"])
            )
        if (status := self._ending_of_copy(target)) != "success":
            self.remove(target)
            raise changed(source) if status == "failed" else OSError(f"The copy of {source!r} is {status}")
        return None

    def _ending_of_copy(self, target: str) -> str:
        """Or "pending", if it has stopped getting further."""
        progress, deadline = None, time.monotonic() + self._timeout
        while (copy := self._describe(target).facts.copy).status == "pending" and time.monotonic() < deadline:
            if copy.progress != progress:
                progress, deadline = copy.progress, time.monotonic() + self._timeout
            time.sleep(0.2)
        return str(copy.status)

    def _delete(self, path: str, tag: str | None) -> None:
        self._call(path, "delete_blob", **(_if(tag) if tag else {}))

    def _blob(self, path: str) -> Any:
        return self._fs().service_client.get_blob_client(*bucket_and_key(path))

    def _call(self, path: str, method: str, /, **options: Any) -> Any:
        call = partial(getattr(self._blob(path), method), **options, **_ONCE)
        return self._request(path, call, len(options.get("data", b"")))

    def _request(self, path: str, call: Callable[[], Awaitable[T]], sending: int = 0) -> T:
        async def send() -> T:
            try:
                return await call()
            except (ServiceRequestError, ServiceResponseError) as error:
                raise ConnectionError(str(error)) from None
            except HttpResponseError as error:
                raise _explained(error, path) from None

        return self._await(send, sending=sending)


def _explained(error: Any, path: str) -> OSError:
    code = getattr(error, "error_code", None)
    if error.status_code == 412 or code == "BlobAlreadyExists":
        return changed(path)
    if error.status_code == 404 and code != "ContainerNotFound":
        return os_error(errno.ENOENT, path)
    kind = {403: PermissionError, 501: io.UnsupportedOperation}.get(error.status_code, OSError)
    return kind(f"{path!r}: {error.reason}")


def _if(tag: str) -> dict[str, Any]:
    return {"etag": tag, "match_condition": MatchConditions.IfNotModified}


def _entry(name: str, blob: Any) -> Entry:
    if (blob.metadata or {}).get("hdi_isfolder"):
        return Entry(name, "folder")
    return Entry(name, "file", blob.size, blob.last_modified.timestamp(), _fingerprint(blob.size, blob.etag))


def _fingerprint(size: int, etag: str) -> str:
    tag = etag.strip('"')  # a listing leaves the quotes out
    return f'{size}-"{tag}"'
