"""What one seed is about: its disk, its folder's settings, its people and its faults.

Each run leaves most things out, so that those it keeps meet often.
"""

import attrs

FAULTS = (
    "pause",
    "hang",
    "kill",
    "error",
    "lost answer",
    "short copy",
    "power cut",
    "dropped mount",
    "leave",
)
#: Where `done` and `failed` are: the paths on the disk, or in a bucket of their own.
LAYOUTS = {
    "below": ("/in/done", "/in/failed"),
    "mounted below": ("/in/done", "/in/failed"),
    "another device": ("/far/done", "/far/failed"),
    "a bucket": ("/out/done", "/out/failed"),
}


@attrs.frozen(kw_only=True)
class Scenario:
    """The choices that stay the same for a whole run."""

    bucket: bool  # the inbox is in an object store, where a move is a copy and a delete
    server: bool  # the disk is a server's, where only the inbox's mount has a marker
    forthcoming: bool  # the filesystem says what it need not: a move's entry, or that it cannot publish
    layout: str
    publishing: str  # how a file gets a shared name: by "rename", by "link" and unlink, or "unsupported"
    stable_inodes: bool

    in_place: bool
    ready: str
    batch: str | int | None
    deduplicate: bool
    keep: int | None
    keep_failed: int | None
    keep_records: int | None
    on_crash: str
    timeout: int | None
    steps: int
    engines: int

    arrivals: int
    names: int
    failure_rate: float
    habits: frozenset[str]  # what people do besides sending files

    faults: tuple[str, ...]
    fault_count: int
    fault_rate: float
    aim: str  # calls that have this in their name or paths are struck more often

    @classmethod
    def of(cls, random):
        def chance(probability):
            return random.random() < probability

        bucket, in_place = chance(0.2), chance(0.07)
        batch = random.choice([None, None, None, 2, "companions", "subfolders"])
        layouts = ["below"] * 3 + (["a bucket"] if bucket else [*LAYOUTS, "another device"])
        habits = {"retry": 0.8, "cancel": 0.4, "hold": 0.2, "output": 0.15, "consume": 0.25, "squat": 0.3}
        habits |= {"drop again": 0.4, "swap": 0.2} if batch is None else {}
        habits |= {} if bucket else {"write slowly": 0.4, "write late": 0.25}
        habits |= {"another store": 0.1, "lose the store": 0.06}
        habits |= {"claim": 0.6, "correct": 0.25, "work in bulk": 0.25, "erase": 0.3, "put off": 0.25}
        habits = {habit for habit, share in habits.items() if chance(share) and not in_place}
        deduplicate = batch is None and not in_place and chance(0.15)
        if deduplicate or habits & {"drop again", "lose the store"}:
            habits -= {"erase"}  # a content would belong to several items
        ready = random.choice(["immediately", "immediately", "quiet", "marker"])
        faults = tuple(fault for fault in FAULTS if chance(0.7 if fault == "pause" else 0.4)) or ("kill",)
        layout = random.choice(layouts)
        return cls(
            bucket=bucket,
            server=chance(0.2) and (layout == "below" or "dropped mount" not in faults),
            forthcoming=chance(0.7),
            layout=layout,
            publishing=random.choice(["rename", "rename", "link", "link", "unsupported"]),
            stable_inodes=chance(0.6),
            in_place=in_place,
            ready="immediately" if in_place else ready,
            batch=None if in_place else batch,
            deduplicate=deduplicate,
            keep=random.choice([0, 10, 25]) if chance(0.25) and not in_place else None,
            keep_failed=random.choice([4, 12, 25]) if chance(0.3) and not in_place else None,
            keep_records=1 if chance(0.15) and not in_place else None,
            on_crash="hold" if chance(0.15) else "retry",
            timeout=2 if chance(0.2) else None,
            steps=random.choice([1, 1, 2]),
            engines=random.choice([2, 2, 3]),
            arrivals=random.randint(1, 4),
            names=random.randint(1, 2),
            failure_rate=random.choice([0, 0.5, 0.9, 0.9]),
            habits=frozenset(habits),
            faults=faults,
            fault_count=random.choice([1, 2, 3, 5, 8]),
            fault_rate=random.choice([0.01, 0.03, 0.08]),
            aim=random.choice(["", "rename", "/failed/", "/done/", "/.jobflow/", "/.jobflow-", "commit"]),
        )
