"""Those who deliver files: under few names, and some of them slowly."""

import errno
import json
import os
import random
import time
from collections import Counter

from soak.checks import deliveries_of, digest
from soak.line import FATES, INBOXES, PAGES, QUIET

NAMES = 40
SLOW_SHARE = 0.2


class Writers:
    def __init__(self, home, seed):
        self._home, self._random = home, random.Random(f"writers {seed}")
        self._writing = []  # each a descriptor, the bytes that are left, and when it goes on
        self.written = self.slow = 0
        # Without the files that are to be erased, so that an audit reports any that stay.
        self.arrived, self.expected, self.deliveries = [], Counter(), Counter()

    @property
    def busy(self):
        return bool(self._writing)

    def begin(self, inbox=None):
        """Start on a file, unless its name is still in the inbox or the disk is full. Says whether it did."""
        choose = self._random
        inbox, name = inbox or choose.choices(INBOXES, (3, 1))[0], f"scan-{choose.randrange(NAMES)}.json"
        [fate] = choose.choices(list(FATES), [weight for weight, _ in FATES.values()])
        slow, filler = choose.random() < SLOW_SHARE, choose.randbytes(choose.randrange(3000)).hex()
        try:
            descriptor = os.open(self._home / inbox / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOSPC):
                raise
            return False
        content = json.dumps({"number": self.written, "fate": fate, "filler": filler}).encode()
        if state := FATES[fate][1]:
            self.arrived.append(digest(content))
            self.expected[state] += 1 + PAGES * (fate == "split")
            self.deliveries.update(map(digest, deliveries_of(content)))
        self.written += 1
        self.slow += slow
        self._write(descriptor, content, len(content) // 3 if slow else len(content))
        return True

    def go_on(self):
        writing, self._writing = self._writing, []
        for descriptor, rest, at in writing:
            if at > time.monotonic():
                self._writing.append((descriptor, rest, at))
            else:
                self._write(descriptor, rest, max(len(rest) // 2, 1000))

    def _write(self, descriptor, rest, size):
        try:
            rest = rest[os.write(descriptor, rest[:size]) :]
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        if rest:  # mostly for longer than the quiet time, so that only the content shows the cut
            self._writing.append((descriptor, rest, time.monotonic() + self._random.uniform(0, 8 * QUIET)))
        else:
            os.close(descriptor)

    def close(self):
        for descriptor, _, _ in self._writing:
            os.close(descriptor)
