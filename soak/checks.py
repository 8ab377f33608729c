"""What the audit does not see: outputs, joins, deliveries and order. Each check gives what is wrong."""

import hashlib
import json
from collections import Counter, defaultdict
from itertools import pairwise

from soak.line import DELIVERED, INBOXES, OUTBOX, PAGES, booking_of, pages_of, text_of


def digest(content):
    return hashlib.sha256(content).hexdigest()


def outputs_of(content):
    """The outputs that a file's own item must end with."""
    fate = json.loads(content)["fate"]
    outputs = [] if fate == "plain" else [text_of(content)]
    if fate == "checked":
        outputs.append(booking_of(content))
    if fate == "split":
        outputs.append(b"".join(map(booking_of, pages_of(content))))
    return outputs


def deliveries_of(content):
    return outputs_of(content) if json.loads(content)["fate"] in DELIVERED else []


def _parts_files_of(content):
    pages = pages_of(content) if json.loads(content)["fate"] == "split" else []
    return [*pages, *map(booking_of, pages)]


class Receiver:
    """Takes each delivered file away as soon as it sees it, so that nothing there can stop a repeat."""

    def __init__(self, home):
        self._outbox, self._taken = home / OUTBOX, Counter()
        self._outbox.mkdir()

    def __len__(self):
        return self._taken.total()

    def take(self):
        for path in self._outbox.iterdir():
            if not path.name.startswith("."):
                self._taken[digest(path.read_bytes())] += 1
                path.unlink()

    def check(self, expected):
        for each in expected - self._taken:
            yield "not delivered", each
        for each in self._taken - expected:
            yield "delivered twice" if each in expected else "wrongly delivered", each


def check_archives(home):
    """Each `done` and `failed` has all that was made of the inputs in it, once, and nothing else."""
    for folder in (home / inbox / archive for inbox in INBOXES for archive in ("done", "failed")):
        expected, found = {}, defaultdict(list)
        for path in filter(lambda path: path.is_file(), folder.glob("*")):
            content = path.read_bytes()
            if _is_input(content):
                expected |= {digest(each): path for each in outputs_of(content) + _parts_files_of(content)}
            elif ".reason." not in path.name:
                found[digest(content)].append(path)
        for each in expected.keys() - found.keys():
            yield "output not filed", expected[each]
        for each, paths in found.items():
            if len(paths) > (each in expected):
                yield "stray output", paths[-1]


def _is_input(content):
    return content.startswith(b'{"number"') and content.endswith(b"}")


def check_items(items):
    """Each record leads to its own outputs, and each split has one set of parts."""
    parts = Counter(item.parent for item in items)
    for item in items:
        if item.tags.get("fate") == "private" or not item.files:
            yield "not erased", item.id
            continue
        if item.parent:
            continue
        try:
            expected = outputs_of(item.file.read_bytes())
            found = [output.read_bytes() for output in item.outputs.values()]
        except (OSError, ValueError):
            yield "unreadable", item.id
            continue
        is_split = item.tags.get("fate") == "split"
        if sorted(found) != sorted(expected) or parts[item.id] != PAGES * is_split:
            yield "wrongly joined" if is_split else "wrong outputs", item.id


def check_order(items):
    """One supplier's committed attempts do not overlap, and none overtakes one that was surely ahead of it.

    The handler gives the times, since those in a history are taken before the store is asked.
    """
    booked = [item for item in items if item.job == "book" and item.state == "done"]
    lines, queues = defaultdict(list), defaultdict(list)
    for item in sorted(booked, key=lambda item: item.data["began"]):
        lines[item.tags["supplier"]].append(item)
        queues[item.tags["supplier"], item.parent].append(item)
    for first, second in (pair for line in lines.values() for pair in pairwise(line)):
        if second.data["began"] < first.data["ended"]:
            yield "side by side", f"{first.id} and {second.id}"
    for first, second in (pair for queue in queues.values() for pair in pairwise(queue)):
        if _turn(second) < _turn(first):
            yield "out of order", f"{first.id} before {second.id}"


def _turn(item):
    """The parts of a split reach the step in their order, and the operator releases one item at a time."""
    if item.parent:
        return item.tags["page"]
    return max(entry.at for entry in item.history if entry.what == "released")
