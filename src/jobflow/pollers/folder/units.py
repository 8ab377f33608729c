"""Sorting a listing into units: the files that become ready together and are taken together."""

import posixpath
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import attrs

from jobflow.files.names import composed
from jobflow.protocols.filesystem import Entry
from jobflow.values.errors import ConfigError


class Unit(NamedTuple):
    """Files that become ready together and are taken together: one file, companions or a subfolder."""

    name: str
    files: tuple[Entry, ...]
    fingerprint: str
    modified: float
    is_folder: bool = False
    lacks: tuple[str, ...] = ()  # the companions that are missing, or the files that are unfinished

    @classmethod
    def of(
        cls, name: str, files: Iterable[Entry], *, is_folder: bool = False, lacks: tuple[str, ...] = ()
    ) -> "Unit":
        entries = tuple(files)
        fingerprint = repr([(entry.name, entry.fingerprint) for entry in entries])
        return cls(name, entries, fingerprint, max(entry.modified for entry in entries), is_folder, lacks)

    @classmethod
    def single(cls, file: Entry) -> "Unit":
        return cls(file.name, (file,), file.fingerprint, file.modified)

    @property
    def marked_names(self) -> list[str]:
        """The names that need a marker, where markers are the rule."""
        return [self.name] if self.is_folder else [file.name for file in self.files]


@attrs.frozen(init=False)
class Companions:
    """Files that share a stem, such as `a.pdf` and `a.xml`, wait for each other and make one item.

    `suffixes` are the two or more endings that must all be there: `Folder(..., batch=Companions(".pdf",
    ".xml"))`.
    """

    suffixes: tuple[str, ...]

    def __init__(self, *suffixes: str) -> None:
        valid = all(isinstance(suffix, str) and suffix.strip("*.") for suffix in suffixes)
        tidy = tuple("." + suffix.lstrip("*.").lower() for suffix in suffixes) if valid else ()
        if len(set(tidy)) < max(2, len(tidy)):
            raise ConfigError(
                f"Companions{suffixes!r} needs two or more endings. Use Companions('.pdf', '.xml')."
            )
        self.__attrs_init__(tidy)

    def units(self, files: Iterable[Entry], unfinished: Collection[str]) -> Iterator[Unit]:
        families: dict[str, list[tuple[int, Entry]]] = {}
        for file in files:
            fitting = [suffix for suffix in self.suffixes if file.name.lower().endswith(suffix)]
            if suffix := max(fitting, key=len, default=""):
                stem, rank = file.name[: -len(suffix)], self.suffixes.index(suffix)
            else:
                stem, rank = posixpath.splitext(file.name)[0], len(self.suffixes)
            families.setdefault(composed(stem), []).append((rank, file))
        for stem, family in families.items():
            ranks = {rank for rank, _ in family}
            absent = tuple(stem + suffix for rank, suffix in enumerate(self.suffixes) if rank not in ranks)
            yield Unit.of(stem, (file for _, file in sorted(family)), lacks=absent)


@attrs.frozen
class Subfolders:
    """Each subfolder that is dropped in makes one item, once all of it is ready."""

    def units(self, files: Iterable[Entry], unfinished: Collection[str]) -> Iterator[Unit]:
        folders: dict[str, list[Entry]] = {}
        for file in files:
            folder, inside, _ = file.name.partition("/")
            if inside:
                folders.setdefault(folder, []).append(file)
            else:
                yield Unit.single(file)
        busy = {path.partition("/")[0]: (path,) for path in unfinished}
        for folder, members in folders.items():
            yield Unit.of(folder, sorted(members), is_folder=True, lacks=busy.get(folder, ()))


Batch: TypeAlias = int | Companions | Subfolders
