"""Every case, with its sizes, the settings that are searched, and its targets."""

from functools import partial
from typing import Any

from benchmarks.model import Row, Side, combinations

RATE = "per_second", "/s"
ITEMS, FILES, MILLION = 50_000, 10_000, 1_000_000


def ours(trial: str, **settings: Any) -> Side:
    return Side("jobflow", trial, settings)


def _sqlite() -> dict[str, list[Row]]:
    workers = [
        *combinations(kind=["thread"], workers=[1, 4]),
        *combinations(kind=["process"], workers=[1, 2]),
    ]
    huey = Side("huey", "with_huey.drain", {"n": ITEMS}, choices=workers)
    many, one = (ours("with_jobflow.drain", n=ITEMS, concurrency=each) for each in (64, 1))
    threads = Side(
        "jobflow",
        "with_jobflow.drain",
        {"n": ITEMS, "handler": "plain"},
        choices=combinations(concurrency=[16, 64, 256]),
    )
    folder = Side(
        "jobflow",
        "with_jobflow.hot_folder",
        {"n": FILES},
        choices=combinations(handler=["async", "plain"], concurrency=[64, 256]),
    )
    by_hand = Side("scandir + huey + rename", "with_huey.hot_folder", {"n": FILES}, choices=workers)
    # On the slow disk huey's rate is set by its sync for each task, and the full size would take minutes.
    slow_drain = many.on_slow_disk(), huey.on_slow_disk(n=2_500)
    slow_folder = folder.on_slow_disk(), by_hand.on_slow_disk(n=1_000)
    parts = ours("with_jobflow.split_and_join", n=10_000)
    chord = Side("huey's chord", "with_huey.split_and_join", {"n": 10_000, "workers": 1, "kind": "thread"})
    # At the full size, each of DBOS's runs would take a minute.
    queue = Side(
        "DBOS's queue", "with_dbos.split_and_join", {"n": 1_000}, choices=combinations(workers=[8, 64])
    )
    drain, files = "SQLite, drain 50,000 items", "Hot folder, 10,000 files"
    return {
        "drain": [Row(f"{drain}, `concurrency=64`", *RATE, many, huey, target=">= 3")],
        "drain-slow": [Row(f"{drain}, `concurrency=64`, slow disk", *RATE, *slow_drain, target=">= 20")],
        "drain-one": [Row(f"{drain}, `concurrency=1`", *RATE, one, huey, target=">= 0.7")],
        "drain-threads": [Row(f"{drain}, plain handler", *RATE, threads, huey, target=">= 1")],
        "parts": [
            Row("Split into 10,000 parts, and join", *RATE, parts, peer, target=">= 3")
            for peer in (chord, queue)
        ],
        "folder": [Row(files, *RATE, folder, by_hand, target=">= 1")],
        "folder-slow": [Row(f"{files}, slow disk", *RATE, *slow_folder, target=">= 5")],
    }


def _flow() -> dict[str, list[Row]]:
    cases: dict[str, list[Row]] = {"rate": [], "ordered": [], "blocked": []}
    for store in ("SQLite", "PostgreSQL"):
        side = partial(Side, postgres=store == "PostgreSQL")
        limited = side("jobflow", "flow.rate", {"n": 1000, "per_second": 100})
        plain = side("unordered", "flow.ordered", {"n": ITEMS, "ordered_by": None})
        ordered = side("none blocked", "flow.ordered", {"n": ITEMS, "ordered_by": "value"})
        blocked = side("jobflow", "flow.ordered", ordered.settings | {"blocked": MILLION})
        cases["rate"].append(
            Row(f"{store}, a backlog at 100/s", "percent", "% of it", limited, target=">= 95")
        )
        cases["ordered"].append(
            Row(f"{store}, ordered by 10,000 values", *RATE, ordered, plain, target=">= 0.5")
        )
        cases["blocked"].append(
            Row(f"{store}, the same with 1,000,000 behind one more", *RATE, blocked, ordered, target=">= 0.8")
        )
    return cases


def _remote(kind: str, most: int) -> list[Row]:
    side, work = ours("remote.folder", n=400, kind=kind), f"{kind} at 20 ms"
    return [
        Row(f"{work}, small files", *RATE, side),
        Row(f"{work}, requests for each", "requests", "", side, target=f"<= {most}"),
        Row(f"{work}, requests in flight on average", "in_flight", "", side, target=">= 5"),
    ]


def _search(store: str) -> Row:
    side = Side("jobflow", "search.pages", {"n": MILLION}, postgres=store == "PostgreSQL")
    return Row(f"{store}, the slowest search of 1,000,000 records", "ms", " ms", side, target="< 50")


def _postgres() -> dict[str, list[Row]]:
    def pair(trial: str, n: int, mine: list[Any], theirs: list[Any]) -> tuple[Side, Side]:
        return (
            Side("jobflow", f"with_jobflow.{trial}", {"n": n}, choices=mine, postgres=True),
            Side("pgqueuer", f"with_pgqueuer.{trial}", {"n": n}, choices=theirs, postgres=True),
        )

    pools = [False, True]
    batches = combinations(batch=[250, 1000, 2500], pool=pools)
    drain = pair("drain", ITEMS, combinations(concurrency=[256, 1024, 4096]), batches)
    submit = pair("submit_many", ITEMS, [], [])
    latency = pair("latency", 400, [], combinations(batch=[1, 10], pool=pools))
    one, *more = (
        Side("1 process", "growth.processes", {"n": 2_500, "engines": engines}, postgres=True)
        for engines in (1, 2, 4, 8)
    )
    waiting = "PostgreSQL, handler waits 50 ms"
    return {
        "postgres-drain": [Row("PostgreSQL, drain 50,000 items", *RATE, *drain, target=">= 1.5")],
        "postgres-submit": [Row("PostgreSQL, `submit_many` of 50,000", *RATE, *submit, target=">= 1")],
        "postgres-latency": [Row("PostgreSQL, submit to start, p50", "ms", " ms", *latency, target="<= 1")],
        "postgres-processes": [
            Row(f"{waiting}, {side.settings['engines']} processes", *RATE, side, one) for side in more
        ],
    }


#: Both the start's time and its stalls come from this trial.
START = ours("with_jobflow.start", n=10_000, times=60)


def _scheduling() -> dict[str, list[Row]]:
    def lateness(work: str, side: Side, peer: Side) -> list[Row]:
        return [
            Row(f"{work}, p99 lateness", "ms", " ms", side, peer, target="<= 0.5"),
            Row(f"{work}, skipped", "skipped", "", side, target="<= 0"),
        ]

    journals = combinations(journal=["wal", "delete"])
    due, work = ours("with_jobflow.schedules", n=1_000), "1,000 schedules due at once"
    choices = combinations(journal=["wal"], threads=[1, 10])
    firing = Side("APScheduler", "with_apscheduler.schedules", {"n": 1_000}, choices=choices)
    shared, own = (
        Side("APScheduler", "with_apscheduler.start", {"n": 10_000, "times": times}, choices=journals)
        for times in (60, 10_000)
    )
    all_different = ours("with_jobflow.start", n=10_000, times=10_000)
    return {
        "schedules": lateness(work, due, firing),
        "schedules-slow": lateness(f"{work}, slow disk", due.on_slow_disk(), firing.on_slow_disk()),
        "start": [
            Row("Start with 10,000 scheduled jobs", "seconds", " s", START, shared, target="<= 0.1"),
            Row("Of that, until the engine is entered", "entered", " s", START),
            Row("The same, each with a cron expression of its own", "seconds", " s", all_different, own),
        ],
    }


def _imports() -> list[Row]:
    bare = ours("imports.timed", statement="import jobflow")
    used = ours("imports.timed", statement="from jobflow import Engine, Job; import jobflow.pollers")
    huey = Side("huey, which loads psycopg", "imports.timed", {"statement": "import huey"})
    alone = Side("huey without psycopg", "imports.timed", {"statement": "import huey", "hide": "psycopg"})
    return [
        Row("`import jobflow`", "ms", " ms", bare, huey, target="<= 1"),
        Row("`import jobflow`", "ms", " ms", bare, alone, target="<= 1"),
        Row("Import `Engine`, `Job` and `jobflow.pollers`", "ms", " ms", used, huey),
    ]


def _large_store(store: str) -> list[Row]:
    def side(label: str, size: int, state: str) -> Side:
        settings = {"n": ITEMS, "size": size, "state": state}
        return Side(label, "growth.large_store", settings, postgres=store == "PostgreSQL")

    rows, small = [], side("50,000 waiting", ITEMS, "waiting")
    for state in ("waiting", "done"):
        large, work = side("jobflow", 10 * MILLION, state), f"{store}, 10,000,000 {state}"
        rows += [
            Row(f"{work}, drain rate", *RATE, large, small, target=">= 0.8"),
            Row(f"{work}, peak memory", "megabytes", " MB", large, target="< 100"),
            Row(f"{work}, `status()`", "status_ms", " ms", large, target="< 1000"),
        ]
    return rows


def _stall(work: str, figure: str, side: Side) -> Row:
    return Row(f"Longest stall: {work}", figure, " ms", side, target="<= 50")


def _backlog() -> dict[str, list[Row]]:
    def pair(**settings: Any) -> tuple[Side, Side]:
        small = Side("10,000 files", "growth.backlog", {"n": FILES, **settings})
        return ours("growth.backlog", n=10 * FILES, **settings), small

    whole, capped, work = pair(), pair(max_per_poll=5), "Backlog of 100,000 files"
    few = f"{work}, `max_per_poll=5`"
    return {
        "backlog": [
            Row(f"{work}, drained", "seconds", " s", *whole, target="<= 12"),
            Row(f"{work}, first start", "first_start", " s", whole[0], target="<= 2"),
            _stall("a backlog of 100,000 files", "stall", whole[0]),
            _stall("the same with `done=None`", "stall", pair(done=None)[0]),
        ],
        "backlog-capped": [
            Row(f"{few}, CPU for each file taken", "cpu_ms_per_file", " ms", *capped, target="<= 12"),
            Row(f"{few}, first start", "first_start", " s", capped[0], target="<= 2"),
        ],
    }


def _stalls() -> list[Row]:
    busy = ours("growth.stalls", n=ITEMS)
    return [
        _stall("`submit_many` of 50,000", "submit_stall", busy),
        _stall("draining 50,000", "drain_stall", busy),
        _stall("a start with 10,000 jobs", "start_stall", START),
        _stall("`status()` of 10,000 jobs", "status_stall", START),
    ]


def _idle(work: str, trial: str, **settings: Any) -> Row:
    side = ours(f"growth.{trial}", seconds=10, **settings)  # long enough to hold a heartbeat
    return Row(f"Idle CPU: {work}", "percent", "% of a core", side, target="< 2")


def _idle_jobs(work: str, condition: str, due: bool) -> Row:
    return _idle(f"1,000 jobs {work} `{condition}`", "idle_jobs", n=1_000, condition=condition, due=due)


DAY = ours("simulation.working_day", n=10_000)

CASES = {
    **_sqlite(),
    **_postgres(),
    **_flow(),
    **_scheduling(),
    "import": _imports(),
    "large": _large_store("SQLite"),
    "postgres-large": _large_store("PostgreSQL"),
    "remote": [*_remote("S3", 12), *_remote("FTP", 18), *_remote("SFTP", 20), *_remote("SMB", 20)],
    "azure": _remote("Azure", 12),
    "search": [_search("SQLite"), _search("PostgreSQL")],
    **_backlog(),
    "stalls": _stalls(),
    "threads": [
        Row(
            "1,000 folder jobs, threads at the peak",
            "threads",
            "",
            ours("growth.many_folders", n=1000),
            target="< 100",
        )
    ],
    "idle-folders": [_idle("50 folders", "idle_folders", folders=50)],
    "idle-jobs": [
        _idle_jobs("with no items, each with a", "When", due=False),
        _idle_jobs("with due items, each held by an", "ItemAvailable", due=True),
        _idle_jobs("with due items, each held by a", "When", due=True),
    ],
    "simulation": [Row("Simulate a working day of 10,000 items", "seconds", " s", DAY, target="< 10")],
}

#: These run only when they are named.
OPTIONAL = {"large", "postgres-large", "azure"}
