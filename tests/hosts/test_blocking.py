import gc
import inspect
import os
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anyio
import pytest
from support.flows import nothing

import jobflow
from jobflow import ConfigError, Job, NotFoundError, RetryPolicy, StateError, blocking


def until(check):
    deadline = time.monotonic() + 30
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run_script(text, *arguments):
    # Since 3.12, a fork warns of any other thread, even an idle worker that is on its way out.
    command = [
        sys.executable,
        "-W",
        "ignore:This process:DeprecationWarning",
        "-c",
        textwrap.dedent(text),
        *arguments,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.mark.parametrize("name", ["Client", "Engine"])
def test_the_blocking_classes_have_every_public_method_with_the_same_parameters(name):
    def parameters(kind):
        names = {name for name in dir(kind) if not name.startswith("_")} | {"__init__"}
        members = {name: getattr(kind, name) for name in names - {"aclose", "start", "stop", "backend"}}
        return {name: callable(each) and inspect.signature(each).parameters for name, each in members.items()}

    # To mend this, add a line such as `audit = _blocking(AsyncClient.audit)` to blocking/facade.py.
    assert parameters(getattr(blocking, name)) == parameters(getattr(jobflow, name))


def test_a_type_checker_sees_arguments_and_results(tmp_path):
    api = pytest.importorskip("mypy.api")
    (tmp_path / "host.py").write_text(
        textwrap.dedent("""
        from typing import assert_type
        from jobflow import Item, Summary
        from jobflow.blocking import Client, Engine
        from jobflow.events import Event

        with Engine([], store=":memory:", slots=2) as engine:
            assert_type(engine, Engine)
            assert_type(engine.submit("work", 1, priority=2), Item)
            assert_type(engine.drain(timeout="1s"), Summary)
            assert_type(next(engine.events()), Event)
        assert_type(Client("jobflow.db").start().run_now("work"), Item | None)

        Engine([], store=":memory:", slots="two")  # type: ignore[arg-type]
        Engine([])  # type: ignore[call-arg]
        Client("jobflow.db", slots=2)  # type: ignore[call-arg]
        engine.submit("work", priority="high")  # type: ignore[arg-type]
        engine.define("work", kind=1)  # type: ignore[arg-type]
        Client("jobflow.db").drain()  # type: ignore[attr-defined]
        """)
    )
    # Strict mode also fails an `ignore` that had nothing to ignore.
    report, _, code = api.run(["--strict", "--follow-imports=silent", str(tmp_path / "host.py")])
    assert code == 0, report


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_an_engine_works_in_the_background_restarts_and_leaves_no_thread(library, tmp_path):
    class Engine(blocking.Engine):
        backend = library

    async def work():
        return anyio.get_cancelled_exc_class().__module__.partition(".")[0]

    engine, earlier = Engine([Job("work", work)], store=tmp_path / "jobflow.db"), set(threading.enumerate())
    for _ in range(2):
        with engine:
            engine.submit("work")
            until(lambda: not engine.items(state="waiting") and not engine.items(state="running"))
            with pytest.raises(StateError, match="already running"):
                engine.start()
            with pytest.raises(NotFoundError):
                engine.item("nothing")
        for thread in set(threading.enumerate()) - earlier:
            thread.join(1)
            assert not (thread.is_alive() and thread.name.startswith("jobflow"))
    assert [item.data for item in engine.items()] == [library] * 2
    assert engine.status().stations == []
    engine.stop()


def test_a_start_that_fails_raises_the_engines_own_error():
    with pytest.raises(ConfigError, match="nowhere"), blocking.Engine([], store=":memory:", run=["nowhere"]):
        pass


def test_drain_needs_no_start_and_events_end_with_the_engine():
    engine = blocking.Engine([Job("work", nothing)], store=":memory:")
    with engine.events() as events:
        engine.submit("work")
        assert engine.drain().done == 1
        assert [type(event).__name__ for event in events] == ["AttemptStarted", "ItemDone"]
    engine.stop()


def test_handlers_can_call_their_engine_and_an_async_one_is_told_how(store):
    async def wrongly():
        engine.submit("leaf")

    async def rightly():
        await engine.asynchronous.submit("leaf", "async")

    def plainly():
        engine.submit("leaf", "plain")
        client.submit("leaf", "client")

    jobs = [Job(f.__name__, f, retry=RetryPolicy(retries=0)) for f in (wrongly, rightly, plainly)]
    with (
        blocking.Client(store) as client,
        blocking.Engine([*jobs, Job("leaf", nothing)], store=store) as engine,
    ):
        for job in jobs:
            engine.submit(job)
        engine.drain()
        assert {item.data for item in engine.items("leaf", "done")} == {"async", "plain", "client"}
        assert "await engine.asynchronous.submit" in engine.items("wrongly")[0].error


def test_a_client_serves_many_threads_while_one_keeps_stopping_it(store):
    client = blocking.Client(store)

    def request(number):
        if number % 20 == 0:
            client.stop()
        return client.item(client.submit("work", number)).data

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(request, range(100))) == list(range(100))
    client.stop()


def test_a_dropped_client_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    client = blocking.Client(tmp_path / "jobflow.db")
    client.submit("work")
    assert set(threading.enumerate()) - before
    del client
    gc.collect()
    until(lambda: not set(threading.enumerate()) - before)
    assert not (tmp_path / "jobflow.db-wal").exists()


def test_a_client_that_was_used_before_a_fork_works_on_both_sides_and_lets_them_exit(store):
    script = """
        import os, sys
        from jobflow.blocking import Client

        client = Client(sys.argv[1])
        client.submit("work", "before")
        for _ in range(2):
            if os.fork() == 0:
                client.submit("work", "child")
                sys.exit()
            client.submit("work", "parent")
            os.wait()
        print(*sorted(item.data for item in client.items()))
    """
    assert run_script(script, store) == ["before child child parent parent"]


def test_a_running_engine_stays_in_the_parent_and_leaves_in_order_at_exit(tmp_path):
    script = """
        import os, sys, threading, time
        from jobflow import Job, StateError
        from jobflow.blocking import Engine

        began = threading.Event()
        engine = Engine([Job("work", lambda: began.set() or time.sleep(0.3))], store=sys.argv[1]).start()
        if os.fork() == 0:
            try:
                engine.submit("work")
            except StateError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        engine.submit("work")
        began.wait()
    """
    [line] = run_script(script, str(tmp_path / "jobflow.db"))
    assert line.endswith("Start engines after the fork.")
    with blocking.Client(tmp_path / "jobflow.db") as client:
        assert ([item.state for item in client.items()], client.status().stations) == (["done"], [])


def connect(store):
    if os.path.isabs(store):
        return sqlite3.connect(store)
    import psycopg

    return psycopg.connect(store.rpartition("schema=")[0].rstrip("?&"))


def test_a_submit_joins_the_callers_transaction(store):
    blocking.Client(store).start().stop()
    client = blocking.Client(store)  # its first call is the one with a connection
    with closing(connect(store)) as connection:
        for word, finish in (("undone", connection.rollback), ("kept", connection.commit)):
            client.submit("work", word, connection=connection)
            client.submit_many("work", [word], connection=connection)
            assert client.items() == []
            finish()
    assert [item.data for item in client.items()] == ["kept", "kept"]
    client.stop()


def test_an_async_connection_is_refused(postgres_url, postgres_server):
    import psycopg

    async def submit():
        async with await psycopg.AsyncConnection.connect(postgres_server.url) as connection:
            blocking.Client(postgres_url).submit("work", connection=connection)

    with pytest.raises(ConfigError, match="connection= is async"):
        anyio.run(submit)


def test_submit_many_reads_its_values_on_the_callers_thread():
    with closing(sqlite3.connect(":memory:")) as rows, blocking.Client(":memory:") as client:
        cursor = rows.execute(
            "WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 2500) SELECT * FROM n"
        )
        assert client.submit_many("work", cursor)[-1].data == [2500]
