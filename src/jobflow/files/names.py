"""The names that jobflow makes up."""

import os
import posixpath
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from unicodedata import normalize
from urllib.parse import quote

#: Nothing whose name starts with this is ever input.
OURS = ".jobflow"
MAX_NAME_BYTES = 255
_MAX_EXTENSION, _MAX_EXTENSIONS = 16, 40
#: A name that Windows takes for a device.
DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)
_NOT_TEXT_ON_WINDOWS = re.compile(rf'[\\:*?"<>|\x00-\x1f]|[. ]\Z|^(?={DEVICE.pattern}).', re.IGNORECASE)
_LEADS_OUT_ON_WINDOWS = re.compile(r"^(\w:)?\\|(^|\\)\.\.[. ]*(\\|\Z)")


def digest(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='surrogatepass')):08x}"


def fitted(name: str, insert: str = "", append: str = "") -> str:
    """A path with `insert` before its extension and `append` after, its last part cut to 255 bytes."""
    stem = _stem(name)
    ending = insert + name[len(stem) :] + append
    return _shortened(stem, name, _size(ending)) + ending


def escaped(segment: str) -> str:
    """One part of a path, with what Windows would refuse or act on written as in a URL."""
    return _NOT_TEXT_ON_WINDOWS.sub(lambda match: f"%{ord(match[0]):02X}", segment)


def confined(name: str) -> str:
    """A relative path that stays below its folder, on Windows and its shares too."""
    parts = name.split("/")
    return "/".join(fitted(escaped(part)) if _LEADS_OUT_ON_WINDOWS.search(part) else part for part in parts)


def composed(name: str) -> str:
    """The form in which names are compared. macOS writes accents as separate marks, and others do not."""
    return normalize("NFC", name)


def spellings(name: str) -> Collection[str]:
    """A name in each Unicode form, its own first."""
    others = () if name.isascii() else (composed(name), normalize("NFD", name))
    return dict.fromkeys([name, *(n for n in others if max(map(_size, n.split("/"))) <= MAX_NAME_BYTES)])


def tagged(names: Collection[str], tag: str) -> dict[str, str]:
    """Each path with `tag` after its stem. `a.pdf`, `a.xml` and `a.pdf.done` still share theirs."""
    stems, families = set(map(_stem, names)), defaultdict(list)
    for name in names:
        ends = range(max(0, len(name) - _MAX_EXTENSIONS), len(name))
        shared = (name[:end] for end in ends if name[end] == "." and "/" not in name[end:])
        families[next(filter(stems.__contains__, shared), _stem(name))].append(name)
    result: dict[str, str] = {}
    for stem, family in families.items():
        longest = max(_size(name[len(stem) :]) for name in family)
        short = _shortened(stem, stem, _size(f".{tag}") + longest)
        result |= {name: f"{short}.{tag}{name[len(stem) :]}" for name in family}
    return result


def _stem(path: str) -> str:
    stem, extension = posixpath.splitext(path)
    return stem if len(extension) <= _MAX_EXTENSION else path


def _size(text: str) -> int:
    return len(os.fsencode(text))


def _shortened(stem: str, whole: str, reserved: int) -> str:
    folder, slash, last = stem.rpartition("/")
    if _size(last) + reserved <= MAX_NAME_BYTES:
        return stem
    mark = f"~{digest(whole)}"  # keeps two long names apart when only their ends differ
    last = last[:MAX_NAME_BYTES]
    while _size(last + mark) + reserved > MAX_NAME_BYTES:
        last = last[:-1]
    return folder + slash + last + mark


def job_folder(job: str) -> str:
    """A job's name as one path segment."""
    return fitted(quote(job, safe="").replace(".", "%2E"))


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if folder else name


def parent(path: str) -> str:
    return posixpath.dirname(path)


def leaf(path: str) -> str:
    return path.rpartition("/")[2]


def folders_of(root: str, name: str) -> Iterator[str]:
    """The folders that lead to a relative path, from its own up to `root`."""
    while name := name.rpartition("/")[0]:
        yield join(root, name)
    yield root
