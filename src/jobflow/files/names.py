"""The names that jobflow makes up."""

import os
import posixpath
import zlib
from urllib.parse import quote

#: Nothing whose name starts with this is ever input.
OURS = ".jobflow"
MAX_NAME_BYTES = 255


def digest(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='surrogatepass')):08x}"


def fitted(name: str, insert: str = "", append: str = "") -> str:
    """A name with `insert` before its extension and `append` after, shortened if need be to 255 bytes."""
    stem, extension = posixpath.splitext(name)
    if len(extension) > 16:
        stem, extension = name, ""
    if len(os.fsencode(name + insert + append)) <= MAX_NAME_BYTES:
        return stem + insert + extension + append
    # The digest keeps two long names apart when only their ends differ.
    ending = f"~{digest(name)}{insert}{extension}{append}"
    stem = stem[:MAX_NAME_BYTES]
    while len(os.fsencode(stem + ending)) > MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + ending


def job_folder(job: str) -> str:
    """A job's name as one path segment."""
    return fitted(quote(job, safe="").replace(".", "%2E"))


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if folder else name


def parent(path: str) -> str:
    return posixpath.dirname(path)


def leaf(path: str) -> str:
    return path.rpartition("/")[2]
