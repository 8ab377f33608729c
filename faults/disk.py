"""A disk in memory that can lose power and drop its mounts, and each process's `FileSystem` on it."""

import errno
import io
import itertools
import os
import zlib

from jobflow import Entry, FileChangedError


def os_error(code, path):
    return OSError(code, os.strerror(code), path)


class File:
    """An inode."""

    def __init__(self, number, content, modified):
        self.number, self.content, self.modified = number, content, modified
        self.synced = b""  # the content that a power cut leaves
        self.copy_of = None  # in a bucket, the object that it was published from
        self.on_read = None


class Directory:
    """A folder. `bare` is set in a mount point, and below one, while nothing is mounted on it."""

    def __init__(self, device, *, bare=False):
        self.device, self.bare, self.entries = device, bare, {}
        self.made_by = None  # the change that made it


class Change:
    """One atomic change of names. It can survive a power cut only with the earlier ones that it needs."""

    def __init__(self, edits, needs):
        self.edits, self.needs, self.durable = edits, needs, False

    def persist(self):
        if not self.durable:
            self.durable = True
            for change in self.needs:
                change.persist()


class Disk:
    """The files themselves. Its calls have no faults, so writers and checks use it directly.

    With `bucket`, it is an object store: folders are only prefixes, and all is durable at once.
    """

    def __init__(self, scheduler, *, bucket=False):
        self.bucket = bucket
        self.root = Directory("root")
        self.mounts = {}  # by mount point
        self.dropped = set()
        self.on_unlink = lambda path, file: None
        self._scheduler = scheduler
        self._numbers = itertools.count(1)
        self._changes = []
        self._last_change = {}  # by directory and name

    def mount(self, path):
        self.make_folders(path)
        point = self.find(path)
        point.bare = True
        self.mounts[point] = Directory(path)
        self.sync_all()

    def find(self, path):
        node = self.root
        for name in filter(None, path.split("/")):
            node = node.entries.get(name) if isinstance(node, Directory) else None
            if node in self.mounts and self.mounts[node].device not in self.dropped:
                node = self.mounts[node]
        return node

    def files(self, directory=None, prefix=""):
        """Every path and file, on dropped mounts too."""
        for name, node in (directory or self.root).entries.items():
            if isinstance(node, File):
                yield f"{prefix}/{name}", node
            else:
                yield from self.files(self.mounts.get(node, node), f"{prefix}/{name}")

    def parent_of(self, path):
        folder, _, name = path.rpartition("/")
        if self.bucket:
            self.make_folders(folder)
        if not isinstance(directory := self.find(folder), Directory):
            raise os_error(errno.ENOTDIR if directory else errno.ENOENT, path)
        return directory, name

    def change(self, *edits):
        """Each edit is a path and what it is to name, or None."""
        places = [(*self.parent_of(path), node) for path, node in edits]
        before = [directory.entries.get(name) for directory, name, _ in places]
        needs = [self._last_change.get(place[:2]) or place[0].made_by for place in places]
        change = Change([(*place[:2], old) for place, old in zip(places, before, strict=True)], [])
        for (directory, name, node), old in zip(places, before, strict=True):
            if isinstance(old, Directory):  # it was emptied first
                needs += [last for (where, _), last in self._last_change.items() if where is old]
            _put(directory, name, node)
            self._last_change[directory, name] = change
        change.needs, change.durable = list(filter(None, needs)), self.bucket
        self._changes.append(change)
        for (path, _), old in zip(edits, before, strict=True):
            if isinstance(old, File) and all(old is not node for _, node in edits):
                self.on_unlink(path, old)
        return change

    def tick(self):
        """A time of modification. No two are the same."""
        return 1e9 + self._scheduler.now + next(self._numbers) / 1000

    def create(self, path, content):
        file = File(next(self._numbers), content, self.tick())
        return file, self.change((path, file))

    def make_folder(self, path):
        parent, _ = self.parent_of(path)
        directory = Directory(parent.device, bare=parent.bare)
        directory.made_by = self.change((path, directory))

    def make_folders(self, path):
        if self.find(path) is None:
            self.make_folders(path.rpartition("/")[0])
            self.make_folder(path)

    def sync(self, node):
        if isinstance(node, File):
            node.synced = node.content
        for change in self._changes if isinstance(node, Directory) else ():
            if not change.durable and any(directory is node for directory, _, _ in change.edits):
                change.persist()

    def forget_old_names(self, file):
        """Keep a power cut from bringing back a link to a file that somebody has taken away since."""
        for change in self._changes:
            if any(old is file for _, _, old in change.edits):
                change.persist()

    def sync_all(self):
        for change in self._changes:
            change.durable = True

    def cut_power(self, random, is_spared):
        """Undo some or all of what was not synced. `is_spared` names files whose content is to stay."""
        luck = random.choice([0, 0.3, 0.7])
        for path, file in self.files():
            if self.bucket or is_spared(path):
                file.synced = file.content
        for change in self._changes:
            if random.random() < luck:
                change.persist()
        for change in reversed(self._changes):
            for directory, name, old in () if change.durable else change.edits:
                _put(directory, name, old)
        self._changes, self._last_change = [], {}
        for _, file in self.files():
            file.content = file.synced


def _put(directory, name, node):
    if node is None:
        del directory.entries[name]
    else:
        directory.entries[name] = node


class MountedDisk:
    """The disk as one process sees it: below a path of its own, and through its faults."""

    def __init__(self, disk, gate, prefix, scenario):
        self._disk, self._gate, self._prefix = disk, gate, prefix
        self._publishing, self._stable_inodes = scenario.publishing, scenario.stable_inodes
        self._forthcoming = scenario.forthcoming
        self._numbers = itertools.count(10_000)
        self.remote, self.renames = disk.bucket or scenario.server, not disk.bucket
        self.publishes = disk.bucket or not (scenario.forthcoming and scenario.publishing == "unsupported")

    def _call(self, name, function, *paths, changes=True):
        paths = [path.removeprefix(self._prefix) for path in paths]
        return self._gate.file_call(name, paths, lambda: function(*paths), changes=changes)

    def entry(self, name, node):
        if isinstance(node, Directory):
            return Entry(name, "folder") if self.renames or any(self._disk.files(node)) else None
        size, number = len(node.content), node.number if self._stable_inodes else next(self._numbers)
        version = zlib.crc32(node.content) if self._disk.bucket else node.modified
        return Entry(name, "file", size, node.modified, f"{size}-{version}", str(number))

    def _file(self, path):
        if not isinstance(file := self._disk.find(path), File):
            raise os_error(errno.EISDIR if file and self.renames else errno.ENOENT, path)
        return file

    def list(self, folder):
        def entries(folder):
            if isinstance(node := self._disk.find(folder), Directory):
                return list(filter(None, itertools.starmap(self.entry, node.entries.items())))
            if self._disk.bucket:
                return []
            raise os_error(errno.ENOTDIR if node else errno.ENOENT, folder)

        return self._call("list", entries, folder, changes=False)

    def stat(self, path):
        def look_up(path):
            return (node := self._disk.find(path)) and self.entry(path.rpartition("/")[2], node)

        return self._call("stat", look_up, path, changes=False)

    def open(self, path):
        def read(path):
            file = self._file(path)
            stream = io.BytesIO(file.content)
            if file.on_read:
                file.on_read(path)
            return stream

        return self._call("open", read, path, changes=False)

    def write(self, path, content):
        data, written = content.read(), []

        def begin(path):
            written.extend(self._disk.create(path, data if self._disk.bucket else data[: len(data) // 2]))

        def finish(path):
            file, change = written
            file.synced = file.content = data[:-1] if self._gate.writes_short(path) else data
            change.persist()

        self._call("write", begin, path)
        if self.renames:
            self._call("close", finish, path)

    def copy_metadata(self, path, like):
        if self.renames:
            self._call("touch", lambda path: setattr(self._file(path), "modified", like.modified), path)

    def sync(self, paths):
        if self.renames and paths:
            self._call("sync", lambda *paths: [self._disk.sync(self._disk.find(p)) for p in paths], *paths)

    def make_folder(self, folder):
        def make(folder):
            if isinstance(there := self._disk.find(folder), File):
                raise os_error(errno.EEXIST, folder)
            if there is None:
                self._disk.make_folder(folder)

        if self.renames:
            self._call("mkdir", make, folder)

    def _same_device(self, source, target):
        if self._disk.parent_of(source)[0].device != self._disk.parent_of(target)[0].device:
            raise os_error(errno.EXDEV, source)

    def _rename(self, source, target):
        self._same_device(source, target)
        self._disk.change((target, self._file(source)), (source, None))

    def _copy_and_delete(self, source, target, expected, *, replace):
        copied = []

        def copy(source, target):
            file, there = self._file(source), self._disk.find(target)
            entry = self.entry("", file)
            if expected and (entry.fingerprint, entry.modified) != (expected.fingerprint, expected.modified):
                raise FileChangedError(source)
            if replace or not isinstance(there, File):
                (there := self._disk.create(target, file.content)[0]).copy_of = file
            elif there.copy_of is not file:
                raise os_error(errno.EEXIST, target)
            copied.extend([file, there])

        def delete(source):
            if self._disk.find(source) is copied[0]:
                self._disk.change((source, None))

        self._call("copy", copy, source, target)
        self._call("delete if the same", delete, source)
        return self.entry(target.rpartition("/")[2], copied[1]) if self._forthcoming or not replace else None

    def move(self, source, target, expected=None):
        if self._disk.bucket:
            return self._copy_and_delete(source, target, expected, replace=True)
        return self._call("rename", self._rename, source, target)

    def publish(self, source, target):
        def claim(source, target):
            self._same_device(source, target)
            file = self._file(source)
            if self._publishing == "unsupported":
                raise io.UnsupportedOperation(target)
            if (there := self._disk.find(target)) is None:
                links = self._publishing == "link"
                self._disk.change((target, file), *([] if links else [(source, None)]))
            elif there is not file or not self._stable_inodes:
                raise os_error(errno.EEXIST, target)

        if self._disk.bucket:
            return self._copy_and_delete(source, target, None, replace=False)
        self._call("link" if self._publishing == "link" else "publish", claim, source, target)
        if self._publishing == "link":
            self.sync([target.rpartition("/")[0]])
            self.remove(source)
        return None

    def remove(self, path, expected=None):
        def unlink(path):
            if isinstance(file := self._disk.find(path), File):
                entry = self.entry("", file)
                if expected and (entry.fingerprint, entry.modified) != (
                    expected.fingerprint,
                    expected.modified,
                ):
                    return
                self._disk.change((path, None))

        self._call("remove", unlink, path)

    def remove_folder(self, folder):
        def rmdir(folder):
            node = self._disk.find(folder)
            if empty := isinstance(node, Directory) and not node.entries:
                self._disk.change((folder, None))
            return empty

        return self.renames and self._call("rmdir", rmdir, folder)

    def local_path(self, path):
        return None
