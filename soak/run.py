"""One soak: the storm, the calm after it, and the verdict."""

import os
import random
import shutil
import signal
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import anyio

from jobflow import Client
from soak import checks, desk, line
from soak.machine import STORES, Disk, Processes, usage
from soak.writers import Writers

VICTIMS = 3
MEAN_GAP = 0.12  # seconds between faults
FILES_PER_GAP = 3
OUTAGE_EVERY = 50  # faults; the store and the disk take turns
#: How much the engine that lives on may grow, from the second quarter of the storm to the last.
ALLOWED_GROWTH = {"memory in MB": 5, "threads": 10, "open files": 10}
#: An account that is wrong, and has not changed for this many seconds, will stay wrong.
STUCK_AFTER = 10


class Soak:
    def __init__(self, stack, store, seed):
        scratch = self._scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="jobflow-soak-"))
        )
        self._home, self._log, self._random = scratch / "disk", scratch / "log", random.Random(seed)
        self._processes = Processes(self._log)
        self._disk = stack.enter_context(closing(Disk(self._home, self._processes)))
        self._store = stack.enter_context(closing(STORES[store](self._home, self._processes)))
        self._writers = stack.enter_context(closing(Writers(self._home, seed)))
        stack.callback(self._processes.close)
        for inbox in line.INBOXES:
            (self._home / inbox).mkdir()
        self._receiver = checks.Receiver(self._home)
        self._ongoing = {}  # each fault that is yet to end: when, and how
        self.faults, self.samples = Counter(), []

    def _engine(self, inbox="stormy"):
        return self._processes.start(line.work, self._home, self._store.url, inbox)

    def storm(self, faults):
        survivor, victims = self._engine("calm"), [self._engine() for _ in range(VICTIMS)]
        self._processes.start(desk.operate, self._store.url)
        self._deliver_to_each_inbox()
        every = max(5, min(OUTAGE_EVERY, faults // 3))
        for number in range(1, faults + 1):
            for _ in range(FILES_PER_GAP):
                self._writers.begin()
                self._pass(self._random.expovariate(FILES_PER_GAP / MEAN_GAP))
            self._strike(victims)
            if number % every == 0 and number < faults:
                self._cut_off(store=number // every % 2)
            self.samples.append(usage(survivor))
        while self._ongoing or self._writers.busy:
            self._pass(0.02)
        for pid in victims:
            self._processes.kill(pid)
        self._engine()
        self._deliver_to_each_inbox()

    def _deliver_to_each_inbox(self):
        """And wait until they are empty, which shows that each has a poller."""
        for inbox in line.INBOXES:
            while not self._writers.begin(inbox):
                self._pass(0.02)
        deadline = time.monotonic() + 30
        while any(self._home.glob("*/*.json")) and time.monotonic() < deadline:
            self._pass(0.02)

    def _strike(self, victims):
        index = self._random.randrange(VICTIMS)
        stop, seconds = self._random.random() < 0.4, self._random.uniform(0, 2 * line.LEASE)
        if stop and victims[index] not in self._ongoing:
            self._begin(victims[index], _stopped(victims[index]), seconds, "stops")
        else:
            self._processes.kill(victims[index])
            self._ongoing.pop(victims[index], None)
            victims[index] = self._engine()
            self.faults["kills"] += 1

    def _cut_off(self, store):
        name = self._store.outage_name if store else f"full disks ({self._disk.method})"
        while name in self._ongoing:
            self._pass(0.02)
        fault = self._store.outage() if store else self._disk.full()
        self._begin(name, fault, self._random.uniform(line.LEASE, 3 * line.LEASE), name)

    def _begin(self, key, fault, seconds, name):
        fault.__enter__()
        self._ongoing[key] = time.monotonic() + seconds, fault
        self.faults[name] += 1

    def _pass(self, seconds):
        time.sleep(seconds)
        self._writers.go_on()
        self._receiver.take()
        for key, (until, fault) in list(self._ongoing.items()):
            if until <= time.monotonic():
                del self._ongoing[key]
                fault.__exit__(None, None, None)

    async def settle(self, patience):
        """The audit once all has come to rest, what the items went through, and what the checks find."""
        auditor = line.engine(self._home, self._store.url)
        counts, since, rests = None, time.monotonic(), 0
        async with Client(self._store.url) as client:
            while True:
                audit = await auditor.audit(self._writers.arrived)
                if audit.counts != counts:
                    counts, since = audit.counts, time.monotonic()
                # Twice, since an audit does not call an item unfiled if that ended while it was looking.
                rests = rests + 1 if await self._is_at_rest(client, audit) else 0
                if rests == 2 or (not rests and time.monotonic() - since > patience):
                    break
                # The parts of a split that was never committed wait for a sweep, up to ten minutes.
                for inbox in {each.job for each in audit.stranded if "/page-" in each.paths[0]}:
                    await client.run_now(inbox)
                await anyio.sleep(0.2)
            await auditor.aclose()
            items = list(await client.items())
            history = Counter(entry.what for item in items for entry in item.history)
            return audit, history, self._check(items)

    async def _is_at_rest(self, client, audit):
        expected = self._writers.expected
        return (
            not any(self._account_faults(audit))
            and await client.count() == expected.total()  # an erased record goes after its files
            and await client.count("judge", "waiting") == expected["waiting"]  # and not in an earlier step
        )

    def _check(self, items):
        self._receiver.take()
        findings = defaultdict(list)
        for kind, where in (
            *checks.check_items(items),
            *checks.check_archives(self._home),
            *checks.check_order(items),
            *self._receiver.check(self._writers.deliveries),
        ):
            findings[kind].append(where)
        return findings

    def keep_folder(self):
        """Copy the log and the disk, which goes when it is unmounted."""
        self._processes.close()
        kept = tempfile.mkdtemp(prefix="jobflow-failed-soak-")
        with suppress(shutil.Error):  # a server's files may change meanwhile
            shutil.copytree(self._scratch, kept, dirs_exist_ok=True)
        print(f"Its files and its log are kept in {kept}")

    def _account_faults(self, audit):
        for kind, number in Counter(each.kind for each in (*audit.faults, *audit.unfiled)).items():
            yield f"{kind}: {number}"
        if +Counter(audit.counts) != self._writers.expected:
            yield f"the files should have ended as {dict(self._writers.expected)}"

    def report(self, audit, history, findings):
        """Print the figures, and give what is wrong."""
        wrong, quarter = list(self._account_faults(audit)), max(1, len(self.samples) // 4)
        log = self._log.read_text(errors="replace")
        print("Faults:", _listed(self.faults))
        print(f"Files: {self._writers.written:,}, of which {self._writers.slow:,} were written slowly")
        erased = self._writers.written - len(self._writers.arrived)
        print(f"Files to erase: {erased:,}. Files delivered: {len(self._receiver):,}")
        print("In the items' histories:", _listed(history))
        signs = ("Adopted", "The store is unavailable", "No space left", "disk is full", "File too large")
        print("In the engines' log:", _listed({repr(sign): log.count(sign) for sign in signs if sign in log}))
        for name, allowed in ALLOWED_GROWTH.items():
            values = [sample[name] for sample in self.samples]
            medians = [statistics.median(values[n * quarter :][:quarter]) for n in range(4)]
            print(f"Survivor's {name}, by quarter:", ", ".join(f"{median:.4g}" for median in medians))
            if medians[3] - medians[1] > allowed:
                wrong.append(f"the survivor grew in {name}")
        print(audit)
        for kind, places in findings.items():
            print(f"{kind.capitalize()}:", *places[:10], sep="\n  ")
            wrong.append(f"{kind}: {len(places)}")
        return wrong


@contextmanager
def _stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    yield
    os.kill(pid, signal.SIGCONT)


def _listed(counts):
    return ", ".join(f"{number:,} {name}" for name, number in counts.items()) or "nothing"


def soak(store, faults, seed, patience=STUCK_AFTER):
    """Gives what is wrong."""
    began = time.monotonic()
    with ExitStack() as stack:
        run = Soak(stack, store, seed)
        wrong = ["it did not finish"]
        try:
            run.storm(faults)
            audit, history, findings = anyio.run(run.settle, patience)
            print(f"Soak on {store} with seed {seed}: {time.monotonic() - began:.0f} s")
            return (wrong := run.report(audit, history, findings))
        finally:
            if wrong:
                run.keep_folder()
