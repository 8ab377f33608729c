"""One run: a storm of work and faults, then calm, then the checks."""

import asyncio
import itertools
from collections import defaultdict
from contextlib import suppress
from functools import partial
from random import Random

from faults import checks
from faults.disk import Disk, MountedDisk
from faults.gates import Gate, empty_store, gated_store
from faults.ledger import Ledger
from faults.operating import operate
from faults.people import Handlers, Senders, meddle, put_foreign
from faults.scenario import LAYOUTS, Scenario
from faults.scheduler import Process, Scheduler
from jobflow import Engine, Job, Registry, RetryPolicy, StoreUnavailableError
from jobflow.pollers import Companions, Destination, Folder, Immediately, Marker, Quiet, Subfolders

LEASE = 9
STORM = 36
#: Mounts stay up this long at first: a folder that was never seen cannot be known to have dropped.
WARM_UP = 3
KINDS = Registry()  # one for all engines, since each would read every installed package's entry points


class World:
    """The disk, the store and the processes of one seed."""

    def __init__(self, seed):
        self.random = Random(seed)
        scenario = self.scenario = self.narrowed(Scenario.of(self.random))
        self.scheduler = Scheduler(self.random)
        self.say = self.scheduler.say
        self.disk = Disk(self.scheduler, bucket=scenario.bucket)
        self.archive_disk = Disk(self.scheduler, bucket=True) if scenario.layout == "a bucket" else self.disk
        self.archives = LAYOUTS[scenario.layout]
        self.disks = list(dict.fromkeys([self.disk, self.archive_disk]))
        self.ledger = Ledger(self.scheduler, self.disks, scenario)
        self.senders, self.handlers = Senders(self), Handlers(self)
        self.is_stormy, self.store_was_lost = True, False
        self.calm_at = 0  # when the last pause ends
        self.recorded = set()  # the ids that the store has been told of
        self.struck = []  # the faults so far
        self.engines = {}  # the running one of each host
        self._contents = defaultdict(set)  # by item
        self._leave = {}  # by process
        self._serials = itertools.count(1)
        self._new_store()

    def narrowed(self, scenario):
        return scenario

    @property
    def at_rest(self):
        """The folders that files end in."""
        return (*self.archives, "/taken")

    def judge(self, process):
        return checks.judge(self, process)

    def _new_store(self):
        self._store, self._store_id = empty_store(), self.random.randbytes(4).hex()

    def run(self):
        """Gives the violation, if there was one."""
        scheduler, random = self.scheduler, self.random
        self.set_up()
        for host in range(self.scenario.engines):
            self.start(host)
        self.start("operator")
        for _ in range(self.scenario.arrivals):
            self.senders.send_later(random.uniform(0, STORM * 0.6))
        for _ in range(8):
            scheduler.after(random.uniform(0, STORM), partial(meddle, self))
        if "lose the store" in self.scenario.habits:
            scheduler.after(random.uniform(WARM_UP, STORM), self._lose_store)
        scheduler.after(STORM, partial(setattr, self, "is_stormy", False))
        judge = self._judge = Process(scheduler, "judge", self.judge)
        scheduler.run(until=judge.task.done)
        if scheduler.violation is None:
            judge.task.result()
        return scheduler.violation

    def set_up(self):
        scenario, disk = self.scenario, self.disk
        mounts = {"mounted below": self.archives, "another device": ["/far"]}.get(scenario.layout, [])
        for path in [] if scenario.bucket else ["/in", *mounts]:
            disk.mount(path)
        for archive in self.archives if "squat" in scenario.habits else ():
            name = self.random.choice(["a.json", "a.txt", "a", "a/2.json", "a.json.reason.txt"])
            put_foreign(self, self.archive_disk, f"{archive}/{name}")
        if "another store" in scenario.habits:
            put_foreign(self, disk, f"/in/.jobflow/first/{'f' * 16}-{'0' * 29}/another store.json")
        for each in self.disks:
            each.on_unlink = self.ledger.unlinked

    # Processes.

    def start(self, host):
        main = partial(operate, self) if host == "operator" else partial(self._serve, host)
        name = host if host == "operator" else f"{'ABC'[host]}{next(self._serials)}"
        Process(self.scheduler, name, main).host = host

    def store_for(self, process):
        return gated_store(self._store, self._store_id, Gate(process, self))

    def jobs_for(self, process, host):
        scenario = self.scenario
        handle = partial(self._handle, process)
        then = "second" if scenario.steps > 1 else None
        first = self.job("first", partial(handle, not then), poller=self.folder(process, host), then=then)
        return [first, self.job(then, partial(handle, True))] if then else [first]

    def job(self, name, handler, **settings):
        return Job(
            name,
            handler,
            retry=RetryPolicy(retries=1, delay=1),
            concurrency=2,
            keep_failed=self.scenario.keep_failed or "forever",
            on_crash=self.scenario.on_crash,
            timeout=self.scenario.timeout,
            **settings,
        )

    def settings_for(self, process, host):
        return {}

    def engine_for(self, process, host, **settings):
        return Engine(
            self.jobs_for(process, host),
            store=self.store_for(process),
            clock=process.clock,
            host=f"host{host}",
            seed=self.random.getrandbits(32),
            kinds=KINDS,
            lease=LEASE,
            grace=2,
            poll_interval=2,
            sync_interval=5,
            keep_records=self.scenario.keep_records or "forever",
            **self.settings_for(process, host),
            **settings,
        )

    def _handle(self, process, is_last, item):
        contents = [file.read_bytes() for file in item.files]
        self._contents[item.id].update(contents)
        return self.handlers.handle(process, is_last, item, contents)

    def seen_by(self, item_id):
        return self._contents[item_id]

    def contents_of(self, item_id):
        """What an item's handlers saw, except what may belong to another item by now."""
        others = [contents for other, contents in self._contents.items() if other != item_id]
        return sorted(self._contents[item_id].difference(self.ledger.resent, *others))

    def mounted(self, disk, process, host):
        return MountedDisk(disk, Gate(process, self), f"/host{host}", self.scenario)

    def folder(self, process, host):
        scenario, prefix = self.scenario, f"/host{host}"
        mounted = {disk: self.mounted(disk, process, host) for disk in self.disks}
        done, failed = (
            Destination(prefix + path, filesystem=mounted[self.archive_disk]) for path in self.archives
        )
        keep = "forever" if scenario.keep is None else scenario.keep
        batches = {"companions": Companions(".json", ".txt"), "subfolders": Subfolders()}
        return Folder(
            f"{prefix}/in",
            "*.json, *.txt",
            filesystem=mounted[self.disk],
            ready={"immediately": Immediately(), "quiet": Quiet(1), "marker": Marker()}[scenario.ready],
            batch=batches.get(scenario.batch, scenario.batch),
            deduplicate=scenario.deduplicate,
            watch=False,
            **({"done": None} if scenario.in_place else {"done": done, "failed": failed, "keep": keep}),
        )

    async def _serve(self, host, process):
        leave = self._leave[process] = asyncio.Event()
        with suppress(StoreUnavailableError):
            async with self.engine_for(process, host) as engine:
                self.engines[host] = process, engine
                await leave.wait()
                del self.engines[host]  # leaving may outlast the storm
        self._kill(process)

    def _kill(self, process):
        if not process.dead and process is not self._judge:
            process.kill()
            self.scheduler.after(self.random.choice([0, 1, 12]), partial(self.start, process.host))

    # Faults.

    def long_pause(self):
        """Mostly past the lease."""
        seconds = self.random.uniform(LEASE * 0.5, LEASE * 3)
        self.calm_at = max(self.calm_at, self.scheduler.now + seconds + 1)
        return seconds

    def _may_strike(self, process):
        scenario = self.scenario
        warming_up = "dropped mount" in scenario.faults and self.scheduler.now < WARM_UP
        spent = len(self.struck) >= scenario.fault_count
        return self.is_stormy and not (spent or warming_up) and process is not self._judge

    def strike(self, process, call, paths, weight):
        """Bring about a fault just before a call, now and then. Gives its kind, for the gate's own part."""
        scenario, random = self.scenario, self.random
        if not self._may_strike(process):
            return None
        if scenario.aim:
            weight *= 4 if any(scenario.aim in word for word in (call, *paths)) else 0.25
        if random.random() >= scenario.fault_rate * weight:
            return None
        fault = random.choice(scenario.faults)
        if fault == "short copy":
            return None
        self.struck.append(fault)
        self.say(process.name, fault.upper(), "at", call, *paths)
        match fault:
            case "pause":
                process.pause(self.long_pause())
            case "kill":
                self._kill(process)
            case "leave" if process in self._leave:
                self._leave[process].set()
            case "power cut":
                self._cut_power()
            case "dropped mount" if self.disk.mounts:
                device = random.choice(list(self.disk.mounts.values())).device
                self.disk.dropped.add(device)
                self.scheduler.after(self.long_pause(), partial(self._remount, device))
        return fault

    def _remount(self, device):
        self.say("disk", "mounts", device)
        self.disk.dropped.discard(device)

    def cuts_copy(self, process, path):
        is_copy = not any(word in path for word in ("folder-id", "manifest", "reason", ".marker"))
        if not (is_copy and "short copy" in self.scenario.faults and self._may_strike(process)):
            return False
        if cut := self.random.random() < 0.3:
            self.struck.append("short copy")
            self.say(process.name, "SHORT COPY", "at", path)
        return cut

    def _cut_power(self):
        def is_the_senders_risk(path):
            in_queue = path.startswith("/in/.jobflow/")
            if in_queue:
                return not any(item_id in path for item_id in self.recorded)
            return not path.startswith(self.archives)

        for process in list(self.scheduler.processes):
            self._kill(process)
        for disk in self.disks:
            disk.cut_power(self.random, is_the_senders_risk)
        # A file that lost its content is no longer on its way to being whole.
        self.ledger.growing = {file: whole for file, whole in self.ledger.growing.items() if file.content}
        self.ledger.check_nothing_is_lost()

    def _lose_store(self):
        """A new database takes the old one's place."""
        if not self.disk.dropped:
            self.say("admin", "REPLACES THE STORE")
            for process in list(self.scheduler.processes):
                self._kill(process)
            self.store_was_lost = True
            self.ledger.lose_records()
            self.struck += ["lost store"] * self.scenario.fault_count
            self._new_store()
