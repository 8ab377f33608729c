import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import anyio
import pytest
from support import heavy
from support.flows import drop, eventually, forever, problems, states

from jobflow import ConfigError, Engine, Job, RetryPolicy
from jobflow.pollers import Folder, Immediately

ONCE = RetryPolicy(retries=0)


@pytest.fixture(scope="module")
def dask():
    from distributed import Client, LocalCluster

    # The scheduler and the workers serve health routes even without a dashboard.
    loopback = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs=loopback,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client.get_executor()


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def threads():
    with ThreadPoolExecutor(1, "mine") as pool:
        yield pool


@pytest.fixture(params=["threads", "processes", "dask"])
def executor(request):
    return request.getfixturevalue(request.param)


async def test_results_errors_tags_and_files_cross_any_executor(executor, inbox):
    drop(inbox, "a.txt", "text")
    jobs = [
        Job("act", heavy.act, run_in=executor, retry=ONCE),
        Job("read", heavy.read, run_in=executor, poller=Folder(inbox, ready=Immediately())),
    ]
    async with Engine(jobs, store=":memory:") as engine:
        await engine.submit_many("act", ["hold", "jam"])
        await engine.drain()
        (held, jammed), [read] = await engine.items("act"), await engine.items("read")
    assert (held.state, held.data, held.tags) == ("held", [2], {"tried": True})
    assert jammed.error == "Jammed: tray 2 jammed at sheet 7"
    assert "raise Jammed(2, 7)" in jammed.attempts[-1].traceback
    assert read.data["contents"] == ["text"] * 3


async def test_a_call_that_cannot_be_stopped_keeps_its_slot(executor, tmp_path):
    gate = tmp_path / "gate"
    async with Engine([Job("work", heavy.wait_for_file, run_in=executor)], store=":memory:") as engine:
        first, _ = await engine.submit_many("work", [str(gate), str(tmp_path)])
        await eventually(anyio.Path(f"{gate}.started").exists)
        await engine.cancel(first)
        assert "keeps its slot" in await eventually(lambda: problems(engine))
        await anyio.sleep(0.2)
        assert "keeps its slot" in await problems(engine)
        gate.touch()
        await engine.drain()
        assert (await states(engine), await problems(engine)) == (["cancelled", "done"], "")


async def test_a_call_that_is_still_queued_at_its_timeout_never_runs(threads):
    gate, calls = threading.Event(), []
    threads.submit(gate.wait, 60)
    job = Job("work", calls.append, run_in=threads, timeout=0.05, retry=ONCE)
    async with Engine([job], store=":memory:") as engine:
        await engine.submit(job)
        assert (await engine.drain()).failed == 1
    gate.set()
    threads.shutdown()
    assert calls == []


async def test_a_thread_pool_takes_a_closure_and_enters_its_role_in_its_own_thread(threads):
    local = threading.local()

    @contextmanager
    def clerk():
        local.user = "clerk"
        yield

    job = Job("work", lambda: [local.user, threading.current_thread().name], run_in=threads, role="clerk")
    async with Engine([job], store=":memory:", roles={"clerk": clerk}) as engine:
        item = await engine.submit(job)
        await engine.drain()
        assert (await engine.item(item)).data == ["clerk", "mine_0"]


async def test_dask_takes_a_closure(dask):
    factor = 3
    job = Job("work", lambda item: [item.data * factor, os.getpid()], run_in=dask, concurrency=2)
    async with Engine([job], store=":memory:") as engine:
        await engine.submit_many(job, [1, 1, 2])
        await engine.drain()
        products, pids = zip(*(item.data for item in await engine.items()), strict=True)
    assert products == (3, 3, 6)
    assert os.getpid() not in pids


async def test_what_an_executor_cannot_run_is_refused_at_start(threads, processes, dask):
    lock = threading.Lock()
    for executor, handler, expected in [
        (threads, forever, "an async handler runs on the event loop"),
        (processes, lambda: None, "cannot be sent"),
        (dask, lambda: lock.locked(), "cannot be sent"),
    ]:
        with pytest.raises(ConfigError, match=expected):
            await Engine([Job("work", handler, run_in=executor)], store=":memory:").drain()


async def test_an_executor_that_was_shut_down_fails_the_attempt(threads):
    threads.shutdown()
    async with Engine([Job("work", heavy.pid, run_in=threads, retry=ONCE)], store=":memory:") as engine:
        item = await engine.submit("work")
        await engine.drain()
        assert "after shutdown" in (await engine.item(item)).error
