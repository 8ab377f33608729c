"""What was sent, and what became of it. All is judged by content, and nothing by what jobflow says."""

import math
from collections import Counter, defaultdict


def is_private(path):
    return "/.jobflow" in path


class Ledger:
    """The contents that must exist. It fails the run at the instant that one is destroyed."""

    def __init__(self, scheduler, disks, scenario):
        self._scheduler, self._disks, self._scenario = scheduler, disks, scenario
        self.owed = Counter()  # how often each content must exist
        self.foreign = set()  # contents that are other people's, and no work of ours
        self.batches = {}  # for each content, those that must be in one item with it
        self.handled = set()  # the contents that a last step saw whole, and accepted
        self.renewed = defaultdict(float)  # when each was last sent or retried, which restarts its retention
        self.resent = set()  # the contents that a user has moved back to the inbox
        # A whole copy whose record has been pruned is kept, since nothing shows that it is a second one.
        self.allows_doubles = scenario.keep_records is not None and scenario.layout != "below"
        self._expired = set()
        self.erasable = {}  # the contents of each item that an operator has asked to erase
        self.erased = set()  # those of the items for which the call has returned
        self.growing = {}  # the whole content of each file that is still being written

    def places(self):
        """The paths of each content."""
        places = defaultdict(list)
        for disk in self._disks:
            for path, file in disk.files():
                places[self.growing.get(file, file.content)].append(path)
        return places

    def is_erasable(self, content, *items):
        """Whether it belongs to one of these items, or to any."""
        return any({content, content.rstrip()} & self.erasable[item] for item in items or self.erasable)

    def unlinked(self, path, file):
        content = self.growing.get(file, file.content)
        if self.is_erasable(content):
            return
        keeps = {"/done/": self._scenario.keep, "/failed/": self._scenario.keep_failed}
        keep = next((keep for folder, keep in keeps.items() if folder in path), None)
        # Where files have the same content, there is no telling whose time is up.
        age = math.inf if self._scenario.deduplicate else self._scheduler.now - self.renewed[content]
        is_due = keep is not None and age >= keep - 1e-6  # the engines' timestamps are rounded
        if self.owed[content] <= len(self.places()[content]):
            # A copy that a killed engine left may outlast the file, when that is deleted on time.
            in_bucket = self._scenario.bucket or self._scenario.layout == "a bucket"  # deleted where it is
            is_deletion = "withdrawn" in path or (in_bucket and not is_private(path))
            self._expired.update([content] if is_due and is_deletion else [])
            return
        if content in self.foreign or (keep is None and content not in self._expired):
            self._scheduler.fail("destroyed", f"{content!r} at {path}")
        elif not (is_due or content in self._expired):
            self._scheduler.fail("deleted too soon", f"{content!r} at {path}")
        self.owed[content] -= 1

    def lose_records(self):
        for content, paths in self.places().items():
            # Only the record said which of a file's two copies counted, or that its second link did not.
            self.allows_doubles |= len(paths) > 1
            # A power cut has undone its deletion, and now nothing says that its time was up.
            if self.owed.get(content) == 0 and "withdrawn" in paths[0]:
                self.owed[content] = 1

    def check_nothing_is_lost(self):
        places = self.places()
        for content, count in self.owed.items():
            if len(places[content]) < count and not self.is_erasable(content):
                self._scheduler.fail("lost", repr(content))

    def check_at_rest(self):
        """Each content is there as often as it is owed, under a name that people can see."""
        self.check_nothing_is_lost()
        for content, paths in self.places().items():
            if content in self.owed and len(paths) > self.owed[content] and not self.allows_doubles:
                self._scheduler.fail("doubled", f"{content!r} at {paths}")
            is_erased = any(self.is_erasable(content, item) for item in self.erased)
            for path in paths:
                if is_erased and not path.startswith(("/taken", "/erp", "/received")):
                    self._scheduler.fail("not erased", f"{content!r} at {path}")
                if is_private(path) and not path.endswith("folder-id") and "another store" not in path:
                    self._scheduler.fail("hidden" if content in self.owed else "litter", path)
                if "/done/" in path and content in self.owed and content not in self.handled | self.foreign:
                    self._scheduler.fail("done unhandled", f"{content!r} at {path}")
        for disk in self._disks:
            for point in disk.mounts:
                for path, _ in disk.files(point):
                    self._scheduler.fail("in a bare mount point", path)
