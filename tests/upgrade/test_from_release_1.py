"""What the first release leaves when it is killed, the current code finishes.

That release comes from the repository's history, and its own test support kills it. With
JOBFLOW_TEST_THOROUGH=1 it is killed at every step, and otherwise at a sample.
"""

import itertools
import json
import os
import subprocess
import sys
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from support.dovecot import message
from support.flows import files_in, nothing

from jobflow import Client, Engine, Fail, Job
from jobflow.files.systems import LocalFileSystem
from jobflow.pollers import Companions, Folder, Marker, Quiet, Subfolders
from jobflow.schedules import Every
from jobflow.stores import SQLiteStore
from jobflow.testing import VirtualClock

RELEASE = "1fe27d1"
THOROUGH = os.environ.get("JOBFLOW_TEST_THOROUGH") == "1"

pytestmark = pytest.mark.timeout(3600 if THOROUGH else 300)

#: The scenarios of that release's `tests/kills/test_kills.py`, each with the settings of its Folder.
SCENARIOS = {
    "one file": {},
    "a taken name": {},
    "marker": {"ready": Marker()},
    "batch": {"batch": 3},
    "companions": {"batch": Companions(".tif", ".txt"), "ready": Quiet(check_content=False)},
    "subfolder": {"batch": Subfolders()},
    "failed": {},
    "retried": {},
    "keep": {"keep": 0},
    "another device": {},
    "retried from another device": {},
    "link and unlink": {},
    "retried from a link": {},
    "in place": {"done": None, "batch": 2},
    "duplicate": {"deduplicate": True},
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Calls a function of `release_1.py`."""
    here, source = Path(__file__).parent, tmp_path_factory.mktemp("release")
    try:
        archive = subprocess.check_output(["git", "archive", RELEASE, "src", "tests"], cwd=here.parents[1])
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone that has the commit {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    path = os.pathsep.join(str(source / part) for part in ("src", "tests", "tests/kills", "tests/mail"))
    with subprocess.Popen(
        [sys.executable, here / "release_1.py"],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def call(function, store, **arguments):
            print(json.dumps([function, store, arguments], default=str), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, "the first release failed, as its standard error shows"
            return json.loads(answer)

        yield call


@pytest.fixture(params=["sqlite", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
def new_store(kind, request, in_memory):
    if kind == "sqlite":
        yield lambda: str(in_memory / f"{uuid.uuid4().hex}.db")
        return
    server, url = request.getfixturevalue("postgres_server"), request.getfixturevalue("postgres_url")
    urls = []
    yield lambda: urls.append(f"{url}_{len(urls)}") or urls[-1]

    import psycopg

    with psycopg.connect(server.url, autocommit=True) as connection:
        for each in urls:
            connection.execute(f"DROP SCHEMA IF EXISTS {each.rpartition('=')[2]} CASCADE")


def steps(first, every, shift):
    """Tests with different shifts try different steps, so that similar ones add up."""
    return itertools.count(first) if THOROUGH else itertools.count(first + shift % every, every)


def skip_without_devices(scenario, home, shelves):
    if "another device" in scenario and home.stat().st_dev == shelves.stat().st_dev:
        pytest.skip("needs a second filesystem at /dev/shm")


@contextmanager
def killed_at(step):
    try:
        yield
    except Exception as error:
        error.add_note(f"The first release was killed at step {step}.")
        raise


def users_files(*folders):
    """Everything but the folders' markers, so that whatever is left under a hidden name shows."""
    files = {name: content for folder in folders for name, content in files_in(folder).items()}
    return {name: content for name, content in files.items() if Path(name).name != "folder-id"}


async def expect_states(engine, states):
    assert [item.state for item in await engine.items()] == states
    audit = await engine.audit()
    assert audit.sound, audit
    assert not audit.unfiled, audit


async def finish(scenario, left, store, home, shelves):
    """Drain the folder, retry what fails, and check where everything is."""
    inbox, options = home / "inbox", SCENARIOS[scenario]
    if shelves.exists():
        options = options | {"done": shelves / "done", "failed": shelves / "failed"}
    sent, others = ({name: text.encode() for name, text in left[key].items()} for key in ("sent", "others"))
    log = home / "calls"
    calls = {tuple(line.split()) for line in log.read_text().splitlines()} if log.exists() else set()

    def read(item):
        contents = {file.relative_path: file.read_bytes() for file in item.files}
        calls.add((item.id, ",".join(contents), str(contents.items() <= sent.items())))
        if left["fails"] and not any(entry.what == "retried" for entry in item.history):
            raise Fail("not yet")

    async def expect_all(state):
        await expect_states(engine, [state] * len(left["batches"]))
        files = users_files(inbox, shelves)
        if scenario == "in place":
            assert files == sent
            return
        assert {name: files.pop(name, None) for name in others} == others
        assert all(name.startswith(f"{state}/") and "/." not in name for name in files), files
        reasons = [files.pop(name) for name in list(files) if name.endswith(".reason.txt")]
        assert [b"not yet" in text for text in reasons] == [True] * len(sent) * (state == "failed")
        assert sorted(files.values()) == ([] if scenario == "keep" else sorted(sent.values()))
        assert list(inbox.glob(".jobflow/read/*")) == []

    job = Job("read", read, poller=Folder(inbox, order="name", **options))
    async with Engine([job], store=store, clock=VirtualClock(datetime.now(UTC))) as engine:
        if scenario == "failed":
            await engine.drain()
            await expect_all("failed")
        # The first retry comes before any drain, so that it may meet a filing that was cut off.
        for _ in range(2):
            for item in await engine.items(state="failed"):
                await engine.retry(item.id)
            await engine.drain()
        await expect_all("done")

    # Each batch was one item, and the handlers of both releases saw it whole.
    handled = left["batches"][:1] if scenario == "duplicate" else left["batches"]
    assert sorted(call[1:] for call in calls) == [(",".join(batch), "True") for batch in handled]


@pytest.mark.parametrize("scenario", SCENARIOS)
async def test_every_file_of_a_killed_engine_is_filed_once(
    release, kind, new_store, scenario, in_memory, tmp_path
):
    skip_without_devices(scenario, in_memory, tmp_path)
    for step in steps(1, 5 if kind == "sqlite" else 13, list(SCENARIOS).index(scenario)):
        store, home, shelves = new_store(), in_memory / str(step), tmp_path / str(step)
        left = release("folder", store, scenario=scenario, home=home, shelves=shelves, step=step)
        with killed_at(step):
            await finish(scenario, left, store, home, shelves)
        if left["finished"]:
            break


@pytest.mark.parametrize(
    ("scenario", "step", "expected"),
    [
        ("link and unlink", 17, "source removed"),
        ("another device", 24, "source removed"),
        ("link and unlink", 18, "found filed"),
        ("retried", 14, "moved"),
        ("retried", 18, "reason removed"),
    ],
)
async def test_the_upgrade_syncs_a_half_done_filing_before_it_relies_on_it(
    release, scenario, step, expected, in_memory, tmp_path, monkeypatch
):
    skip_without_devices(scenario, in_memory, tmp_path)
    store, home, shelves = str(in_memory / "jobflow.db"), in_memory / "home", tmp_path / "shelves"
    left = release("folder", store, scenario=scenario, home=home, shelves=shelves, step=step)
    release("retry", store)
    filed = {str(path) for path in [*home.glob("inbox/done/a.txt"), *shelves.glob("done/a.txt")]}
    seen, synced, risks = {"found filed"} if filed else set(), set(), []
    changed = set(map(os.path.dirname, filed))

    def before(owner, name, look):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self, *args: (look(*args), call(self, *args))[1])

    def is_queued(path):
        return "/.jobflow/read/" in path and ".jobflow-" not in path

    def remove(path, *_):
        if os.path.isfile(path) and (is_queued(path) or path.endswith(".reason.txt")):
            seen.add("source removed" if is_queued(path) else "reason removed")
            changed.add(os.path.dirname(path))
            risks.extend({*filed, *map(os.path.dirname, filed)} - synced)

    def move(source, target, *_):
        if is_queued(source) and is_queued(target):
            seen.add("moved")
            changed.update(map(os.path.dirname, [source, target]))

    def sync(paths):
        if any(map(is_queued, paths)):  # which makes the first release's unlink final
            risks.extend(set(map(os.path.dirname, filed)) - synced)
        synced.update(paths)
        changed.difference_update(paths)

    before(LocalFileSystem, "remove", remove)
    before(LocalFileSystem, "move", move)
    before(LocalFileSystem, "sync", sync)
    before(SQLiteStore, "commit", lambda *_: risks.extend(changed))
    await finish(scenario, left, store, home, shelves)
    assert expected in seen
    assert risks == []


async def test_a_message_that_was_half_taken_becomes_one_item(
    release, kind, new_store, make_mail_server, tmp_path
):
    attachments = {"a.pdf": b"%PDF with no end", "b.xml": b"<b/>"}
    for step in steps(0, 4, 0 if kind == "sqlite" else 1):
        server, store, folder = make_mail_server(), new_store(), tmp_path / str(step)
        server.deliver(message(*attachments.items()))
        settings = {"folder": str(folder), "mark": "seen", "move_to": "Imported"}
        left = release("mail", store, settings=server.settings(**settings), step=step)

        with killed_at(step):
            async with Engine(
                [Job("mail", nothing, poller=server.mailbox(**settings))], store=store
            ) as engine:
                await engine.drain()
                await expect_states(engine, ["done"])
                assert (await engine.items())[0].data["subject"] == "Invoice"
            assert users_files(folder) == {f"done/{name}": data for name, data in attachments.items()}
            assert (len(server.messages()), len(server.messages("Imported"))) == (0, 1)
        if left["finished"]:
            break


async def test_submitted_items_and_a_schedule_carry_on_where_they_were(release, new_store, monkeypatch):
    monkeypatch.setattr(Every, "__str__", lambda self: "reworded since the first release")
    store, seen, clock = new_store(), [], VirtualClock(datetime.now(UTC) + timedelta(minutes=30))
    assert not release("plain", store)["finished"]
    jobs = [
        Job("work", lambda item: seen.append(item.data)),
        Job("hourly", nothing, schedule=Every("1h"), catch_up=99),
    ]

    async with Engine(jobs, store=store, clock=clock) as engine:
        done, failed, *_ = await engine.items("work")
        assert (done.state, done.tags, failed.state, failed.error) == ("done", {"n": 1}, "failed", "not yet")
        assert (await engine.submit("work", "again", key="k")).id == done.id
        await engine.retry(failed.id)
        await clock.advance()
        await engine.drain()

        assert sorted(seen) == ["delayed", "failed", "running", "waiting"]
        assert {item.state for item in await engine.items()} == {"done"}
        slots = [item.slot for item in await engine.items("hourly")]
        assert slots == [slots[0] + timedelta(hours=n) for n in range(24)]


async def test_a_killed_engines_running_item_is_listed_without_a_warning(release, new_store, caplog):
    store = new_store()
    assert not release("plain", store)["finished"]
    async with Client(store) as client:
        assert [item.data for item in await client.items(state="running")] == ["running"]
    assert not caplog.messages
