"""Folders in Google Cloud Storage, by its JSON API through gcsfs's client."""

import errno
import posixpath
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any
from urllib.parse import quote

from gcsfs.core import simple_upload

from jobflow.files.systems.failures import changed, os_error
from jobflow.files.systems.objects import ObjectStore, Version, bucket_and_key, in_ranges, prefix_of
from jobflow.files.systems.streams import Download
from jobflow.protocols.filesystem import Entry

_MARK = "jobflow-source"
_KEPT = (
    *("cacheControl", "contentDisposition", "contentEncoding", "contentLanguage", "contentType"),
    *("customTime", "storageClass"),
)


class GcsFileSystem(ObjectStore):
    """Paths are `bucket/object`."""

    def _entries(self, folder: str, page: int | None = None) -> Iterator[Entry]:
        bucket, prefix, token = bucket_and_key(folder)[0], prefix_of(folder), None
        while True:
            try:
                query = {"prefix": prefix, "delimiter": "/", "maxResults": page, "pageToken": token}
                answer = self._request("GET", folder, f"b/{quote(bucket)}/o", json_out=True, **query)
            except FileNotFoundError:
                raise OSError(f"{folder!r}: The bucket does not exist") from None
            yield from (_entry(each["name"][len(prefix) :], each) for each in answer.get("items", ()))
            yield from (Entry(each[len(prefix) : -1], "folder") for each in answer.get("prefixes", ()))
            if not (token := answer.get("nextPageToken")):
                return

    def _describe(self, path: str) -> Version:
        facts = self._request("GET", path, _address(path), json_out=True)
        mark = (facts.get("metadata") or {}).get(_MARK)
        return Version(_entry(posixpath.basename(path), facts), facts["generation"], mark, facts)

    def _download(self, path: str, version: Version, offset: int) -> Download:
        url = self._fs().base.replace("/storage/v1/", "/download/storage/v1/") + _address(path)

        def read(start: int, count: int) -> bytes:
            headers = {"Range": f"bytes={start}-{start + count - 1}"}
            content: bytes = self._request(
                "GET", path, url, alt="media", ifGenerationMatch=version.tag, headers=headers
            )[1]
            if len(content) > count:  # it has ignored the range, to unpack the object on its way
                raise OSError(f"{path!r} is stored with a Content-Encoding, and cannot be read as it is")
            return content

        return in_ranges(read, offset)

    def _upload(self, path: str, content: bytes) -> None:
        self._await(simple_upload, self._fs(), *bucket_and_key(path), content, sending=len(content))

    def _upload_parts(self, path: str, parts: Iterator[bytes]) -> None:
        bucket, key = bucket_and_key(path)
        url = f"{self._fs().base.replace('/storage/v1/', '/upload/storage/v1/')}b/{quote(bucket)}/o"
        session = self._request("POST", path, url, uploadType="resumable", json={"name": key})[0]["Location"]
        start, part = 0, next(parts)
        while part:
            end, following = start + len(part), next(parts, b"")
            span = f"bytes {start}-{end - 1}/{'*' if following else end}"
            self._request("PUT", path, session, data=part, headers={"Content-Range": span})
            start, part = end, following

    def _copy(self, source: str, target: str, version: Version, mark: str | None) -> None:
        facts, answer = version.facts, dict[str, Any]()
        kept = {name: facts[name] for name in _KEPT if name in facts}
        kept["metadata"] = (facts.get("metadata") or {}) | ({_MARK: mark} if mark else {})
        query = {
            "ifSourceGenerationMatch": version.tag,
            "ifGenerationMatch": "0" if mark else None,
            "destinationKmsKeyName": facts.get("kmsKeyName", "").partition("/cryptoKeyVersions/")[0] or None,
        }
        while not answer.get("done"):
            url, token = f"{_address(source)}/rewriteTo/{_address(target)}", answer.get("rewriteToken")
            answer = self._request("POST", source, url, json=kept, json_out=True, rewriteToken=token, **query)

    def _delete(self, path: str, tag: str | None) -> None:
        self._request("DELETE", path, _address(path), ifGenerationMatch=tag)

    def _request(self, method: str, path: str, url: str, /, **options: Any) -> Any:
        fs = self._fs()

        async def send() -> Any:
            try:
                return await fs._call(method, url, **options)
            except FileExistsError:  # gcsfs's word for any condition that fails
                raise changed(path) from None
            except FileNotFoundError:
                raise os_error(errno.ENOENT, path) from None

        return self._await(send, sending=len(options.get("data", b"")))


def _address(path: str) -> str:
    bucket, key = (quote(part, safe="") for part in bucket_and_key(path))
    return f"b/{bucket}/o/{key}"


def _entry(name: str, facts: Mapping[str, Any]) -> Entry:
    size, modified = int(facts["size"]), datetime.fromisoformat(facts["updated"]).timestamp()
    return Entry(name, "file", size, modified, f"{size}-{facts['etag']}")
