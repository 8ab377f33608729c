"""Everyone but the engines: those who send files, the handlers, and users of the archives."""

import itertools
import json
from functools import partial

from faults.disk import File
from faults.ledger import is_private
from jobflow import Fail, Hold, Pause, Snooze


class Senders:
    """Put files in the inbox, under few names, and never sync them."""

    def __init__(self, world):
        self._world, self._disk, self._ledger = world, world.disk, world.ledger
        self._scenario, self._random = world.scenario, world.random
        self._numbers = itertools.count(1)
        self.unsent = 0

    def send_later(self, seconds):
        self.unsent += 1
        self._world.scheduler.after(seconds, self._send)

    def _send(self):
        scenario, stem = self._scenario, "ab"[self._random.randrange(self._scenario.names)]
        names = {
            "companions": [f"{stem}.json", f"{stem}.txt"],
            "subfolders": [f"{stem}/1.json", f"{stem}/2.json"],
        }
        names = names.get(scenario.batch, [f"{stem}.json"])
        marked = [stem] if scenario.batch == "subfolders" else names
        markers = [f"{name}.done" for name in marked] if scenario.ready == "marker" else []
        if not self.has_room(names + markers):
            return self._world.scheduler.after(1, self._send)
        contents = [self._content() for _ in names]
        slow = "write slowly" in scenario.habits and scenario.ready != "immediately"
        seconds = self._random.uniform(0, 8) if slow else 0
        files = [self._begin(*each, slow=slow) for each in zip(names, contents, strict=True)]
        for content in contents if len(contents) > 1 else ():
            self._ledger.batches[content] = set(contents)
        return self._world.scheduler.after(seconds, partial(self._finish, files if slow else [], markers))

    def has_room(self, names):
        taken = not self._scenario.in_place and any(self._disk.find(f"/in/{name}") for name in names)
        return not taken and "/in" not in self._disk.dropped

    def _content(self):
        number = 0 if self._scenario.deduplicate and self._random.random() < 0.7 else next(self._numbers)
        return json.dumps({"file": number}).encode()

    def _begin(self, name, content, *, slow):
        path, ledger = f"/in/{name}", self._ledger
        late = "write late" in self._scenario.habits and not slow and not self._scenario.deduplicate
        if replaced := self._disk.find(path):
            ledger.owed[replaced.content] -= 1
        self._disk.make_folders(path.rpartition("/")[0])
        # A late writer adds to what looks whole, once jobflow has begun to read it.
        whole = content + b" " if late else content
        file, change = self._disk.create(path, content[:5] if slow else content)
        change.persist()
        ledger.owed[whole] += 1
        ledger.renewed[whole], ledger.growing[file] = self._world.scheduler.now, whole
        if late:
            file.on_read = lambda path: "/.jobflow/" in path and self.complete(file)
        self._world.say("sender", "writes", path, repr(file.content))
        return file

    def complete(self, file):
        if file.content != (whole := self._ledger.growing[file]):
            # Synced, since what is added after a file was taken is beyond any promise.
            file.synced = file.content = whole
            file.modified = self._disk.tick()
            self._world.say("sender", "finishes", repr(whole))

    def _finish(self, files, markers):
        for file in files:
            self.complete(file)
        if "/in" in self._disk.dropped:
            return self._world.scheduler.after(1, partial(self._finish, [], markers))
        self.mark(markers)
        self.unsent -= 1
        return None

    def mark(self, markers):
        for name in markers:
            self._disk.create(f"/in/{name}", b"")[1].persist()
            self._world.say("sender", "writes", f"/in/{name}")


class Handlers:
    """The steps. They check what they are given, and fail at random until they are mended."""

    def __init__(self, world):
        self._world, self._ledger, self._random = world, world.ledger, world.random
        self.mended = False

    def handle(self, process, is_last, item, contents):
        world, ledger, habits = self._world, self._ledger, self._world.scenario.habits
        world.say(process.name, "handles", item.record, *map(repr, contents))
        whole = [content if content in ledger.owed else content + b" " for content in contents]
        for content in whole:
            if content not in ledger.owed or content in ledger.foreign:
                world.scheduler.fail("not an input, or not whole", repr(content))
            if ledger.batches.get(content, set(whole)) != set(whole) and not world.store_was_lost:
                world.scheduler.fail("split batch", repr(whole))
        if "output" in habits:
            item.file.local_path().with_suffix(".out").write_text("output")
        self.take_time(process)
        if not self.mended and self._random.random() < world.scenario.failure_rate:
            raise Fail("no") if self._random.random() < 0.8 else ValueError("no")
        if is_last:
            ledger.handled.update(contents)
        if not self.mended and "hold" in habits and self._random.random() < 0.5:
            return Hold("look at it")
        return contents[0].decode()

    def take_time(self, process):
        """Now and then it outlasts a timeout, or puts off its item or its whole job."""
        random, is_stormy = self._random, self._world.is_stormy
        if random.random() < 0.3:
            process.block(random.uniform(0, 3 if is_stormy else 1))
        if is_stormy and "put off" in self._world.scenario.habits and random.random() < 0.3:
            raise random.choice([Snooze, Pause])(2)


def meddle(world):
    """Someone uses `done` or `failed`: takes a file away, sends it again, or puts another in its place."""
    random, ledger, archive = world.random, world.ledger, world.archive_disk
    habits = sorted(world.scenario.habits & {"consume", "drop again", "swap"})
    places = ledger.places()
    # A file that is halfway through a move has two names, and whoever took one would have a second copy.
    filed = [
        (path, file)
        for path, file in archive.files()
        if path.startswith(world.archives) and not is_private(path) and archive.find(path) is file
        if file.content not in ledger.foreign and 0 < ledger.owed[file.content] == len(places[file.content])
    ]
    if not habits or not filed:
        return
    habit, (path, file) = random.choice(habits), random.choice(filed)
    name, markers = f"{path.rpartition('/')[2][0]}.json", world.scenario.ready == "marker"
    if habit == "drop again" and world.senders.has_room([name, f"{name}.done"]):
        carry(archive, path, world.disk, f"/in/{name}")
        ledger.renewed[file.content] = world.scheduler.now
        ledger.resent.add(file.content)
        world.senders.mark([f"{name}.done"] * markers)
    elif habit == "swap" or (habit == "consume" and "/done/" in path):
        carry(archive, path, archive, f"/taken/{archive.tick()}")
        if habit == "swap":
            other = put_foreign(world, archive, path, len(file.content))
            other.modified = file.modified  # a perfect look-alike
    else:
        return
    world.say("user", f"{habit}:", path)


def carry(source_disk, source, target_disk, target):
    """As `mv` does, which keeps the time of modification, and on one device the inode too."""
    file = source_disk.find(source)
    source_disk.forget_old_names(file)
    target_disk.make_folders(target.rpartition("/")[0])
    if target_disk.bucket or source_disk is not target_disk:
        copy, change = target_disk.create(target, file.content)
        copy.synced = copy.content
        copy.modified = copy.modified if target_disk.bucket else file.modified
        change.persist()
        source_disk.change((source, None)).persist()
    else:
        file.synced = file.content
        source_disk.change((target, file), (source, None)).persist()


def put_foreign(world, disk, path, size=12) -> File:
    content = f"other {len(world.ledger.foreign)}".ljust(size).encode()
    disk.make_folders(path.rpartition("/")[0])
    file, change = disk.create(path, content)
    file.synced = content
    change.persist()
    world.ledger.foreign.add(content)
    world.ledger.owed[content] = 1
    return file
