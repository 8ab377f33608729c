"""An engine as a service: signals, and starting and stopping from any task."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version

import anyio
import pytest
from support.flows import eventually

import jobflow
from jobflow import Condition, ConfigError, Engine, Found, Job, Poller, StateError, blocking
from jobflow.pollers import Query
from jobflow.testing import VirtualClock

SERVICE = """
import logging, os, signal, sys, anyio, jobflow, jobflow.blocking
logging.basicConfig(level="INFO", stream=sys.stdout)

def work():
    print("working")
    os.read(0, 1)

jobs = [jobflow.Job("work", work)]
signal.signal(signal.SIGTERM, own := lambda *_: None)
if sys.argv[1] == "blocking":
    jobflow.blocking.Engine(jobs, store="db", grace="1h").serve()
else:
    anyio.run(jobflow.Engine(jobs, store="db", grace="1h").serve, backend=sys.argv[1])
assert signal.getsignal(signal.SIGTERM) is own
"""


@pytest.mark.parametrize("host", ["blocking", "asyncio", "trio"])
@pytest.mark.parametrize(("second", "state"), [(False, "done"), (True, "waiting")])
def test_a_signal_stops_in_order_and_a_second_at_once(host, second, state, tmp_path):
    with blocking.Client(tmp_path / "db") as client:
        client.submit_many("work", [1, 2])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-uc", SERVICE, host], cwd=tmp_path, **pipes) as service:
            assert any("working" in line for line in service.stdout)
            service.send_signal(signal.SIGINT if second else signal.SIGTERM)
            assert any("Stopping" in line for line in service.stdout)
            service.send_signal(signal.SIGTERM) if second else service.stdin.close()
            assert service.wait(30) == 0
        assert [item.state for item in client.items()] == [state, "waiting"]


def test_serve_refuses_a_thread_that_gets_no_signals():
    engine = blocking.Engine([], store=":memory:")
    with ThreadPoolExecutor() as pool, pytest.raises(StateError, match="main thread"):
        pool.submit(engine.serve).result()


def test_serve_returns_when_another_thread_stops_the_engine():
    stopper = threading.Thread(target=lambda: engine.stop())
    engine = blocking.Engine([Job("stop", stopper.start)], store=":memory:")
    item = engine.submit("stop")
    engine.serve()
    stopper.join()
    assert (engine.running, engine.item(item).state) == (False, "done")


async def test_an_engine_is_started_and_stopped_by_different_tasks():
    engine = Engine([Job("work", lambda: 1)], store=":memory:")
    for start, stop in [(engine.start, engine.stop), (engine.__aenter__, engine.__aexit__)]:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(start)
        assert (await engine.wait(await engine.submit("work"))).state == "done"
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stop)
            tasks.start_soon(engine.stop)
        assert not engine.running


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_engine_that_is_never_stopped_lets_its_event_loop_end(backend):
    engine = Engine([Job("work", lambda: 1)], store=":memory:")
    anyio.run(engine.start, backend=backend)
    assert not engine.running


FIXTURE = """
import pytest, pytest_asyncio
from jobflow import Engine, Job

@pytest_asyncio.fixture
async def engine():
    async with Engine([Job("work", lambda: 1)], store=":memory:") as engine:
        yield engine

@pytest.mark.asyncio
async def test_work(engine):
    await engine.submit("work")
    assert (await engine.drain()).done == 1
"""


def test_the_ordinary_fixture_of_pytest_asyncio_works(tmp_path):
    (tmp_path / "test_it.py").write_text(FIXTURE)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "pytest_asyncio.plugin"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


async def test_a_delay_counts_by_the_engines_clock():
    clock = VirtualClock()
    async with Engine([Job("work", lambda: 1)], store=":memory:", clock=clock) as engine:
        await engine.submit("work", delay="5m")
        await engine.submit_many("work", [1], delay=300)
        await clock.advance("4m59s")
        assert await engine.count(state="waiting") == 2
        await clock.advance("1s")
        assert await engine.count(state="done") == 2
        with pytest.raises(ConfigError, match="at= and delay="):
            await engine.submit("work", delay=1, at=clock.now())


async def test_plain_methods_and_handlers_run_in_threads_inside_the_thread_context():
    inside, seen = threading.local(), set()

    @contextmanager
    def context():
        inside.yes = True
        yield
        inside.yes = False

    def note(what):
        seen.add((what, getattr(inside, "yes", False)))

    class Rows(Poller):
        def poll(self, context):
            note("poll")
            yield Found(1, key=1)

    class Open(Condition):
        def holds(self, context):
            note("holds")
            return True

    jobs = [
        Job("work", lambda: note("handler"), poller=Rows(), start=Open() & ~~Open(), stop=~Open()),
        Job("query", lambda: None, poller=Query(lambda: note("query") or [], key=str)),
    ]
    subscribers = [lambda event: note("subscriber")]
    summary = await Engine(jobs, store=":memory:", thread_context=context, subscribers=subscribers).drain()
    assert (summary.done, seen) == (
        1,
        {(what, True) for what in ("poll", "holds", "handler", "query", "subscriber")},
    )


async def test_pollers_that_hang_take_only_their_share_of_the_threads_and_stop_no_other():
    released, hanging = threading.Event(), []

    class Hangs(Poller):
        def __init__(self, calls):
            self.calls = calls

        async def poll(self, context):
            async with anyio.create_task_group() as tasks:
                for _ in range(self.calls):
                    tasks.start_soon(context.run_sync, self.hang, context.job.name)
            return []

        def hang(self, job):
            hanging.append(job)
            released.wait(120)

    jobs = [Job(str(number), lambda: None, poller=Hangs(1 if number else 40)) for number in range(60)]
    jobs.append(
        Job(
            "query",
            lambda: None,
            poller=Query(lambda: [1] * (len(hanging) >= 75), key=str),
            poll_interval=0.05,
        )
    )
    try:
        async with Engine(jobs, store=":memory:") as engine:
            await eventually(lambda: engine.count("query", "done"))
            assert (len(hanging), hanging.count("0")) == (75, 16)
            released.set()
    finally:
        released.set()


def test_the_version_is_that_of_the_distribution():
    assert jobflow.__version__ == version("jobflow-engine")


def test_a_second_signal_ends_a_process_whose_event_loop_is_stuck(tmp_path):
    blocking.Client(tmp_path / "db").submit("work")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # In short sleeps: the kernel may give signals that come together to another thread, and wake no read.
    stuck = SERVICE.replace("os.read(0, 1)", "while True: select.select([], [], [], 0.01)")
    script = stuck.replace("def work", "async def work").replace("os, signal", "os, select, signal")
    with subprocess.Popen([sys.executable, "-uc", script, "asyncio"], cwd=tmp_path, **pipes) as service:
        assert any("working" in line for line in service.stdout)
        for number in (signal.SIGINT, signal.SIGTERM):
            service.send_signal(number)
        assert service.wait(30) in (128 + signal.SIGINT, 128 + signal.SIGTERM)
