"""A run of a whole line: scans and uploads are split, converted and delivered, and a receiver takes them.

Every attempt writes contents of its own, so the files at the end show which attempts took effect.
"""

import asyncio
import itertools
from bisect import insort
from collections import Counter
from contextlib import suppress
from functools import partial

import attrs

from faults import checks
from faults.disk import Disk, MountedDisk
from faults.ledger import is_private
from faults.people import carry, put_foreign
from faults.scheduler import Process
from faults.world import STORM, World
from jobflow import (
    Breaker,
    Client,
    Deliver,
    Fail,
    Hold,
    Part,
    Split,
    StateError,
    StoreUnavailableError,
)
from jobflow.files.names import job_folder
from jobflow.files.spool import MANIFEST, Manifest, Move, Unique
from jobflow.model.fileset import SHARED_HOME
from jobflow.pollers import Destination
from jobflow.values.data import to_json

MARKER = ".ok"
RATE, SPAN = 2, 3
_HABITS = {"retry", "cancel", "hold", "put off", "squat", "claim", "work in bulk", "erase"}


class Line(World):
    """The same disks, engines and faults, with other jobs and other checks."""

    def __init__(self, seed):
        super().__init__(seed)
        random = self.random
        self._erp = Disk(self.scheduler, bucket=random.random() < 0.2)
        self._marker = random.choice([None, MARKER])
        self._is_sole_writer = random.random() < 0.3
        self._misses_commits = random.random() < 0.5  # as when the host's own connection commits an upload
        self._has_scratch = random.random() < 0.3
        self.disks.append(self._erp)
        self._uploads = list(range(random.randint(1, 2)))  # the keys that are yet to be confirmed
        self._uploaded = asyncio.Event()
        self._tries = itertools.count(1)
        self._made = set()  # all contents that were ever written whole
        self._received = Counter()
        self._taken_names = set()
        flow = {"rate": f"{RATE}/{SPAN}s", "ordered_by": "line", "breaker": Breaker(2, 3)}
        self._flow = {name: value for name, value in flow.items() if random.random() < 0.5}
        self._starts = []  # of the attempts to convert
        self._first_tries = {}  # by item

    def narrowed(self, scenario):
        return attrs.evolve(
            scenario,
            **dict.fromkeys(["batch", "keep", "keep_failed", "keep_records"]),
            in_place=False,
            deduplicate=False,
            arrivals=scenario.arrivals % 2,
            failure_rate=scenario.failure_rate / 3,
            habits=scenario.habits & _HABITS,
            fault_rate=scenario.fault_rate / 3,
            aim=self.random.choice(["", "/erp", "/shared", ".output-", "update", "exchange"]),
        )

    @property
    def at_rest(self):
        return (*self.archives, "/shared/done", "/shared/failed")

    def set_up(self):
        super().set_up()
        if not self.disk.bucket:
            self.disk.mount("/shared")
        if "squat" in self.scenario.habits and self.random.random() < 0.5:
            put_foreign(self, self._erp, "/erp/page")
        if self.random.random() < 0.25:
            self._leave_a_forgotten_upload()
        for _ in range(20):
            self.scheduler.after(self.random.uniform(0, STORM * 1.5), self._receive)
        self.start("uploader")

    def _leave_a_forgotten_upload(self):
        """As a restore of the store does. It must end in `failed`, with a new record."""
        unique = Unique("f" * 8 + self._store_id, "0" * 29, "s0")
        self.disk.make_folders(folder := f"/shared/.jobflow/{job_folder(SHARED_HOME)}/{unique}")
        file, _ = self.disk.create(f"{folder}/a.json", content := self._new("upload"))
        entry = MountedDisk(self.disk, None, "", self.scenario).entry("a.json", file)
        manifest, _ = self.disk.create(f"{folder}/{MANIFEST}", to_json(Manifest([Move("", entry)])).encode())
        self.disk.sync(file)
        self.disk.sync(manifest)
        self.disk.sync_all()
        self.ledger.owed[content] = 1

    def start(self, host):
        if host != "uploader":
            return super().start(host)
        Process(self.scheduler, host, self._upload).host = host
        return None

    def _new(self, kind):
        self._made.add(content := f"{kind} {next(self._tries)}.".encode())
        return content

    # The jobs.

    def _shared(self, process, host):
        return Destination(f"/host{host}/shared", filesystem=self.mounted(self.disk, process, host))

    def settings_for(self, process, host):
        return {"files": self._shared(process, host)}

    def jobs_for(self, process, host):
        deliver = Deliver(
            f"/host{host}/erp",
            "page, text, last",
            marker=self._marker,
            sole_writer=self._is_sole_writer,
            filesystem=self.mounted(self._erp, process, host),
        )
        job, then = self.job, "report" if self.scenario.steps > 1 else None
        return [
            job("first", partial(self._split, process), poller=self.folder(process, host), then=then),
            job("convert", partial(self._convert, process), then="deliver", **self._flow),
            job("deliver", deliver),
            job("report", partial(self._report, process)),
        ]

    def _work(self, process, item):
        """Read all its files, and write an output. It then takes a while, and may fail."""
        contents = [file.read_bytes() for file in (*item.files, *item.outputs.values())]
        self.say(process.name, "handles", item.record, *map(repr, contents))
        if broken := set(contents) - self._made - self.ledger.owed.keys():
            self.scheduler.fail("not whole", repr(broken))
        if self._has_scratch:
            item.output("scratch", keep=False).write_bytes(scratch := self._new("scratch"))
            self.seen_by(item.parent or item.id).add(scratch)
        item.output("text").write_bytes(output := self._new("text"))
        self.seen_by(item.parent or item.id).update(contents, [output])
        self.handlers.take_time(process)
        if not self.handlers.mended and self.random.random() < self.scenario.failure_rate:
            raise self.random.choice([Fail, ValueError])("no")
        self.ledger.handled.update(contents)
        return output.decode()

    def _split(self, process, item):
        output, count = self._work(process, item), self.random.choice([0, 1, 2, 2])
        parts = (
            Part(
                tags={"of": count, "with": output, "line": self.random.choice("aab")},
                files={"page": self._new("page")},
            )
            for _ in range(count)
        )
        return Split(parts, to="convert")

    def _convert(self, process, item):
        self._first_tries.setdefault(item.id, next(self._tries))
        # A process that is stopped just before a handler begins it late.
        is_prompt = {"pause", "hang"}.isdisjoint(self.scenario.faults)
        insort(self._starts, process.clock.time() if is_prompt else item.record.started)
        if "rate" in self._flow and any(
            b - a < SPAN for a, b in zip(self._starts, self._starts[RATE:], strict=False)
        ):
            self.scheduler.fail("over the rate", repr(self._starts))
        output = self._work(process, item)
        holds = "hold" in self.scenario.habits and not self.handlers.mended and self.random.random() < 0.5
        return Hold("look at it", output) if holds else output

    def _report(self, process, item):
        for part in item.parts if not (self.handlers.mended or "retry" in self.scenario.habits) else ():
            if part.ended_at is None or not {file.read_bytes() for file in part.files} <= self._made:
                self.scheduler.fail("joined too soon", part.id)
        return self._work(process, item)

    # The people.

    async def _upload(self, process):
        """A web page, which repeats each upload under one key until it is confirmed."""
        client = Client(
            self.store_for(process), files=self._shared(process, 0), clock=process.clock, patience=3
        )
        while self._uploads:
            with suppress(OSError, StoreUnavailableError):
                content, key = self._new("upload"), self._uploads[0]
                tags = {"content": content.decode()}
                item = await client.submit(
                    "first", files={"a.json": content}, key=key, tags=tags, priority=key
                )
                self.ledger.owed[item.tags["content"].encode()] = 1
                self._uploads.pop(0)
            await asyncio.sleep(self.random.uniform(0, 8))
        self._uploaded.set()

    def strike(self, process, call, paths, weight):
        if process.name == "uploader" and self._misses_commits and paths and paths[0].endswith(MANIFEST):
            return "error"
        # Another program may take a name at the worst moment, just before a draft is moved to it.
        is_shared = self.is_stormy and not self._is_sole_writer and "squat" in self.scenario.habits
        is_delivery = len(paths) == 2 and paths[1] in ("/erp/text", "/erp/page")
        if is_shared and is_delivery and not self._erp.find(paths[1]) and self.random.random() < 0.5:
            self.say("stranger", "writes", paths[1])
            put_foreign(self, self._erp, paths[1])
        return super().strike(process, call, paths, weight)

    def _receive(self):
        """The other system takes each file that it can see, after its marker if it has one."""
        visible = {path: file for path, file in self._erp.files() if path.startswith("/erp/")}
        visible = {
            p: f for p, f in visible.items() if not is_private(p) and f.content not in self.ledger.foreign
        }
        for path, file in visible.items():
            if path.endswith(MARKER):
                if path.removesuffix(MARKER) not in {*visible, *self._taken_names}:
                    self.scheduler.fail("a marker before its file", path)
            elif file.content not in self._made:
                self.scheduler.fail("not whole", f"{file.content!r} at {path}")
            elif not self._marker or path + MARKER in visible:
                self._received[file.content] += 1
                self._taken_names.add(path)
                self.say("receiver", "takes", path, repr(file.content))
                for name in {path, path + MARKER} & visible.keys():
                    carry(self._erp, name, self._erp, f"/received/{self._erp.tick()}")

    # The checks.

    async def judge(self, process):
        await checks.await_calm(self)
        async with self.engine_for(process, 0, run=[], poll=[]) as viewer:
            self.handlers.mended = True
            # A delivery clears away the drafts of earlier ones, and a day sees off uploads that never came.
            await self._uploaded.wait()
            self.scheduler.skipped += 2 * 86_400
            await checks.come_to_rest(self, viewer, "/erp")
            await self._check_items(process, viewer)
            for item in reversed(await viewer.items()):
                with suppress(StateError):
                    await viewer.retry(item)
            await checks.come_to_rest(self, viewer, "/erp")
            await viewer.submit("deliver", files={"last": self._new("last")})
            await checks.come_to_rest(self, viewer)
            self.ledger.check_at_rest()
            self._check_deliveries(await self._check_items(process, viewer))
            self._check_order(await viewer.items())
            for line in (await viewer.audit()).faults:
                self.scheduler.fail("audit", line)

    async def _check_items(self, process, viewer):
        """The archives hold what the records lead to, and no more. Gives what had to be delivered."""
        fail, items, expected, owed = self.scheduler.fail, await viewer.items(), Counter(), set()
        for item in items:
            files = (*item.files, *item.outputs.values())
            try:
                contents = [await process.run_blocking(file.read_bytes) for file in files]
            except FileNotFoundError as error:
                fail("astray", f"item {item.id}: {error}")
                continue
            expected.update(contents)
            steps = Counter((entry.job, entry.what) for entry in item.history)
            if steps["first", "split"] > 1 or steps["first", "joined"] > 1:
                fail("repeated", f"item {item.id}: {steps}")
            if item.data is not None and contents[-1].decode() != item.data:
                fail("another attempt's output", f"item {item.id}")
            if item.outputs and not (item.data or steps["first", "split"]):
                fail("a failed attempt's output", f"item {item.id}")
            if item.state == "done" and "scratch" in item.outputs:
                fail("kept a scratch file", f"item {item.id}")
            parts = [part for part in items if part.parent == item.id]
            tags = {(part.tags["of"], part.tags["with"]) for part in parts}
            if parts and (len(tags) > 1 or min(tags)[0] != len(parts) or list(item.parts) != parts):
                fail("wrong parts", f"item {item.id}")
            if (item.job, item.state) == ("deliver", "done"):
                owed.update(contents)
        found = Counter(
            file.content for disk in self.disks for path, file in disk.files() if self._is_filed(path)
        )
        if differing := [content for content in self._made if found[content] != expected[content]]:
            fail("astray", repr({content: self.ledger.places()[content] for content in sorted(differing)}))
        return owed

    def _check_order(self, items):
        """No part was tried before the last try of the one ahead. A cancel gives up its place."""
        parts = [item for item in items if item.parent and "cancelled" not in [e.what for e in item.history]]
        for ahead, behind in itertools.combinations(parts if "ordered_by" in self._flow else (), 2):
            is_in_line = ahead.tags["line"] == behind.tags["line"]
            if is_in_line and self._first_tries[behind.id] < int(ahead.data[5:-1]):
                self.scheduler.fail("out of order", f"{behind.id} before {ahead.id}")

    def _is_filed(self, path):
        return path.startswith(self.at_rest) and not is_private(path)

    def _check_deliveries(self, owed):
        self._receive()
        # A link, or a copy, is made in one step and its source is removed in another.
        may_repeat = self._erp.bucket or self.scenario.publishing == "link"
        for content in sorted(owed | self._received.keys()):
            count = self._received[content]
            if self.ledger.is_erasable(content) and content not in owed:
                continue
            if content not in owed or count == 0 or (count > 1 and not may_repeat):
                self.scheduler.fail("delivered", f"{content!r} {count} times")
