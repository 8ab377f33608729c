"""Walking a folder, and the small file operations that several steps share."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress

from jobflow.files.names import join, parent
from jobflow.files.systems.local import CHUNK
from jobflow.protocols.filesystem import Entry, FileSystem


def walk(
    filesystem: FileSystem,
    root: str,
    enter: Callable[[str], bool],
    on_error: Callable[[str, OSError], None] | None = None,
) -> Iterator[Entry]:
    """All that is below `root`, named by relative path. An error in a subfolder goes to `on_error`."""
    folders = [""]
    while folders:
        folder = folders.pop()
        try:
            entries = filesystem.list(join(root, folder) if folder else root)
        except OSError as error:
            if folder and isinstance(error, FileNotFoundError):
                continue
            if not folder or on_error is None:
                raise
            on_error(folder, error)
            continue
        for entry in entries:
            if entry.name in ("", ".", "..") or "/" in entry.name:  # from a server, and would lead elsewhere
                entry = Entry(entry.name or "/", "unsafe")
            found = entry._replace(name=f"{folder}/{entry.name}") if folder else entry
            if entry.kind == "folder" and enter(found.name):
                folders.append(found.name)
            yield found


def make_folders(filesystem: FileSystem, root: str, relative: str) -> None:
    """Make each missing folder of `relative`, but never `root`: that would rebuild a dropped mount."""
    for name in filter(None, relative.split("/")):
        root = join(root, name)
        filesystem.make_folder(root)


def make_folder_and_parents(filesystem: FileSystem, folder: str) -> None:
    try:
        filesystem.make_folder(folder)
    except FileNotFoundError:
        if (above := parent(folder)) in ("", folder):
            raise
        if filesystem.stat(above) is None:  # another may just have made it
            make_folder_and_parents(filesystem, above)
        filesystem.make_folder(folder)


def remove_tree(filesystem: FileSystem, folder: str) -> None:
    """Delete a folder of ours, if it is there, with all that is in it."""
    with suppress(FileNotFoundError):
        # Backwards, since the walk gives a folder before its files.
        for entry in reversed(list(walk(filesystem, folder, lambda _: True))):
            remove = filesystem.remove_folder if entry.kind == "folder" else filesystem.remove
            remove(join(folder, entry.name))
        filesystem.remove_folder(folder)


def same_content(filesystem: FileSystem, path: str, other_filesystem: FileSystem, other_path: str) -> bool:
    with other_filesystem.open(other_path) as theirs, filesystem.open(path) as ours:
        while (chunk := ours.read(CHUNK)) == theirs.read(CHUNK):
            if not chunk:
                return True
    return False


def unchanged_file(filesystem: FileSystem, path: str, fingerprint: str) -> Entry | None:
    """The entry at a path, if it is still a plain file with that fingerprint."""
    entry = filesystem.stat(path)
    return entry if entry is not None and entry.kind == "file" and entry.fingerprint == fingerprint else None


def write_text(filesystem: FileSystem, path: str, text: str) -> None:
    filesystem.write(path, io.BytesIO(text.encode()))


def read_text(filesystem: FileSystem, path: str) -> str | None:
    try:
        with filesystem.open(path) as stream:
            return stream.read().decode()
    except FileNotFoundError:
        return None
