"""The filesystem seam: the few calls that the life of a file needs."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

#: "unsafe" is a name that the backend cannot address.
Kind: TypeAlias = Literal["file", "folder", "link", "other", "unsafe"]


class Entry(NamedTuple):
    """One name in a folder."""

    name: str
    kind: Kind
    size: int = 0
    modified: float = 0.0  # seconds since the epoch by the filesystem's clock; 0 if it does not say
    #: Changes whenever the content does: size and mtime, an ETag or a hash. `list` and `stat` agree on it,
    #: and a rename keeps it.
    fingerprint: str = ""
    identity: str = ""  # tells a file from a look-alike, such as an inode number; empty if there is none
    mode: int = 0  # the nine permission bits; 0 if it does not say


class Entries(Sequence[Entry]):
    """A listing kept as plain tuples. Garbage collections stop all threads, but pass over those."""

    def __init__(self, rows: Iterable[tuple[Any, ...]]) -> None:
        self._rows = [tuple(row) for row in rows]

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, self._rows)

    def __getitem__(self, index: Any) -> Any:
        return Entries(self._rows[index]) if isinstance(index, slice) else Entry._make(self._rows[index])

    def __eq__(self, other: object) -> bool:
        return self._rows == (other._rows if isinstance(other, Entries) else other)

    def __repr__(self) -> str:
        return repr(list(self))


class FileChangedError(OSError):
    """The file is no longer the version that the caller expected."""


@runtime_checkable
class FileSystem(Protocol):
    """Blocking calls on literal `/`-separated paths, safe to make from several threads.

    Nothing is a pattern and nothing is cached. `FileNotFoundError` means proven absent; an outage or a
    timeout is some other `OSError`. `jobflow.testing.FileSystemContract` tests all of this.

    Two more members are optional, and save round trips. `publishes = False` says that `publish` never works.
    `is_free(path)` says whether `publish` could have that name, where a `stat` would cost more.
    """

    @property
    def remote(self) -> bool:
        """Whether calls cross a network, so that it is polled less often."""

    @property
    def renames(self) -> bool:
        """Whether `move` is one atomic step. If not, it copies and then deletes."""

    def list(self, folder: str) -> Sequence[Entry]:
        """All that is directly in a folder, links not followed.

        A missing folder raises `FileNotFoundError`. Where folders are only prefixes, it is empty instead.
        """

    def stat(self, path: str) -> Entry | None:
        """What is at a path, links not followed, or None if nothing is."""

    def open(self, path: str) -> BinaryIO:
        """Open a file for streaming, seekable reads. A link or a FIFO is refused where it can be told."""

    def write(self, path: str, content: BinaryIO) -> None:
        """Stream content to a private name, replacing what is there. It is durable on return."""

    def make_folder(self, folder: str) -> None:
        """Make a folder, unless it is there. Its parent must exist, so a dropped mount is never rebuilt."""

    def move(self, source: str, target: str, expected: Entry | None = None) -> Entry | None:
        """Move a file to a private name, in a folder that exists. It replaces a file that has a `local_path`.

        A rename never falls back to copying: across devices it raises `OSError` with `EXDEV`. A copy and
        its delete apply only to the `expected` version: if another is found before the copy, this raises
        `FileChangedError`; if after, the newer one stays where it is. A later upload of the same content is
        another version, where `modified` shows it. No partial target is ever visible.

        A copy may return the new entry, which saves a `stat`.
        """

    def publish(self, source: str, target: str) -> Entry | None:
        """`move` to a shared name, or raise `FileExistsError` and replace nothing.

        A copy should return its entry, since the name may have changed hands before a `stat`.
        Raises `io.UnsupportedOperation` where the filesystem has no such call.
        """

    def remove(self, path: str, expected: Entry | None = None) -> None:
        """Delete one file, if it is there. Where moves are copies, any but the `expected` version stays."""

    def remove_folder(self, folder: str) -> bool:
        """Delete a folder if it is there and empty. True says that it was, and False promises nothing."""

    def sync(self, paths: Collection[str]) -> None:
        """Make the content of these files, and the names in these folders, survive a power cut.

        There may be thousands. Paths that are gone, or that may not be opened, are passed over. So is a
        link, unless it leads to a folder. Sync a folder after what is in it, which may be removed meanwhile.
        Where durability is up to a server, this does nothing.
        """

    def copy_metadata(self, path: str, like: Entry) -> None:
        """Give a file that was just written the mode and mtime of an entry from any filesystem.

        What is unknown, or cannot be set here, is left alone without an error. Setuid and setgid bits are
        never set. The file's fingerprint may change, and the change is durable only after a `sync`.
        """

    def local_path(self, path: str) -> Path | None:
        """The same file on this machine's disk, if it is there and can be opened by that name."""
