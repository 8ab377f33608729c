import os
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import anyio
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import heavy
from support.flows import drop, eventually, states

from jobflow import ConfigError, Engine, Job, RetryPolicy
from jobflow.pollers import Folder, Immediately

ONCE = RetryPolicy(retries=0)
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def in_process(handler, **settings):
    return Job("work", handler, **{"run_in": "process", "retry": ONCE, **settings})


async def run(job, *data, others=()):
    async with Engine([job, *others], store=":memory:") as engine:
        await engine.submit_many(job, data)
        await engine.drain()
        return await engine.items()


async def pids_in(path):
    await eventually(anyio.Path(path).exists)
    return [int(pid) for pid in path.read_text().split()]


def start_script(folder, text, *arguments):
    (folder / "script.py").write_text(textwrap.dedent(text))
    return subprocess.Popen(
        [sys.executable, *(arguments or ["script.py"])],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(heavy.__file__).parents[1]), *sys.path])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


async def test_a_worker_is_reused_and_ends_with_its_engine():
    [worker] = {item.data for item in await run(in_process(heavy.pid), 1, 2, 3)}
    assert worker != os.getpid()
    assert not heavy.is_running(worker)


@asyncio_only
async def test_a_handler_sees_its_item_and_may_change_the_tags(clock):
    job = in_process(heavy.describe, config={"dpi": 300})
    async with Engine([job], store=":memory:", clock=clock) as engine:
        item = await engine.submit(job, ["é"], tags={"fresh": 1, "kept": 2})
        await engine.drain()
        item = await engine.item(item)
    assert item.data == {"data": ["é"], "config": {"dpi": 300}, "id": item.id, "year": 2030}
    assert item.tags == {"kept": 2, "seen": True}


async def test_an_async_handler_runs_on_the_engines_library(anyio_backend):
    [item] = await run(in_process(heavy.library), None)
    assert item.data == anyio_backend


@asyncio_only
async def test_local_files_are_read_in_place_and_remote_ones_from_a_copy(inbox):
    memory = MemoryFileSystem()
    memory.pipe_file(f"{inbox.as_posix()}/far.txt", b"far")
    drop(inbox, "near.txt", "near")
    for filesystem, word in ((None, "near"), (memory, "far")):
        folder = Folder(inbox.as_posix(), ready=Immediately(), filesystem=filesystem)
        [item] = await run(in_process(heavy.read, poller=folder))
        assert (item.data["name"], item.data["contents"]) == (f"{word}.txt", [word] * 3)
        assert Path(item.data["path"]).is_relative_to(inbox) == (word == "near")
        assert not Path(item.data["path"]).exists()


@asyncio_only
async def test_a_handler_steers_its_item_as_it_does_in_a_thread():
    acts = ["retry", "fail", "snooze", "goto", "hold", "jam", "wordy", "http", "lock", "defaults"]
    policy = RetryPolicy(delay="1h", delays={429: "3h", "jam": "4h", heavy.Wordy: "5h"})

    async def outcomes(run_in):
        job = Job("work", heavy.act, run_in=run_in, retry=policy)
        return [
            (
                *(item.job, item.state, item.data, item.tags, item.reason),
                (item.error or "").partition("<")[0],
                round((item.due_at - item.created_at) / timedelta(hours=1)),
            )
            for item in await run(job, *acts, others=[Job.manual("triage")])
        ]

    seen = await outcomes("process")
    assert seen == await outcomes("thread")
    assert [outcome[-1] for outcome in seen] == [3, 0, 2, 0, 0, 4, 5, 3, 0, 0]
    assert seen[5][-2] == "Jammed: tray 2 jammed at sheet 7"


@asyncio_only
async def test_the_traceback_shows_the_handlers_line_and_an_interrupt_stays_in_the_worker():
    jam, interrupt, fine = await run(in_process(heavy.act), "jam", "interrupt", "fine")
    assert "raise Jammed(2, 7)" in jam.attempts[-1].traceback
    assert (interrupt.state, interrupt.error, fine.state) == ("failed", "KeyboardInterrupt", "done")


@asyncio_only
async def test_a_password_is_masked_before_a_long_traceback_is_cut(caplog):
    [item] = await run(in_process(heavy.act), "leaky")
    assert item.error == "OSError: ftp://me:***@nas"
    assert "hunter2" not in item.attempts[-1].traceback + caplog.text


@asyncio_only
async def test_an_error_arrives_even_if_its_attributes_raise():
    [item] = await run(in_process(heavy.touchy), None)
    assert item.error == "Touchy: slow down"


@asyncio_only
async def test_a_handler_that_changes_folder_does_not_move_the_next(tmp_path):
    first, second = await run(in_process(heavy.wander), str(tmp_path), str(tmp_path))
    assert first.data == second.data
    assert second.data[0] == os.getcwd()


@asyncio_only
async def test_a_crash_fails_only_its_attempt_and_says_how():
    job = in_process(heavy.act, concurrency=2)
    exited, killed, terminated, fine = await run(job, "exit", "kill", "terminate", "fine")
    assert "exit status 3" in exited.error
    if os.name != "nt":
        assert "signal 9 (SIGKILL)" in killed.error
        assert "signal 15 (SIGTERM)" in terminated.error
    assert fine.state == "done"


@asyncio_only
async def test_a_worker_that_died_while_idle_costs_no_attempt():
    async with Engine([in_process(heavy.pid)], store=":memory:") as engine:
        item = await engine.submit("work")
        await engine.drain()
        worker = (await engine.item(item)).data
        supervisor = int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(worker)]))
        os.kill(worker, signal.SIGKILL)
        await eventually(lambda: anyio.to_thread.run_sync(lambda: not heavy.is_running(supervisor)))
        await engine.submit("work")
        await engine.drain()
        assert await states(engine) == ["done", "done"]


@asyncio_only
async def test_what_a_worker_prints_is_seen_even_if_it_crashes(capfd):
    await run(in_process(heavy.chatter), None)
    assert capfd.readouterr() == (f"to stdout{os.linesep}", f"to stderr{os.linesep}")


@pytest.mark.parametrize("how", ["timeout", "cancel", "leave"])
async def test_stopping_an_attempt_kills_its_worker_and_all_that_it_started(how, tmp_path, clock):
    job = in_process(heavy.hang, timeout=5)
    async with Engine([job], store=":memory:", grace=0, clock=clock) as engine:
        item = await engine.submit(job, str(tmp_path / "pids"))
        pids = await pids_in(tmp_path / "pids")
        assert all(map(heavy.is_running, pids))
        if how == "timeout":
            await clock.advance(5)
        if how == "cancel":
            await engine.cancel(item)
        if how != "leave":
            await engine.drain()
            assert not any(map(heavy.is_running, pids))
    assert not any(map(heavy.is_running, pids))
    assert await states(engine) == [{"timeout": "failed", "cancel": "cancelled", "leave": "waiting"}[how]]


@asyncio_only
async def test_workers_die_with_a_killed_engine(tmp_path):
    script = """
        import anyio
        from support.heavy import hang
        from jobflow import Engine, Job

        async def main():
            engine = Engine([Job("work", hang, run_in="process")], store=":memory:")
            await engine.submit("work", "pids")
            await engine.drain()

        anyio.run(main)  # no guard is needed, since the handler is not in this script
    """
    with start_script(tmp_path, script) as engine:
        try:
            pids = await pids_in(tmp_path / "pids")
        finally:
            engine.kill()
    await eventually(lambda: anyio.to_thread.run_sync(lambda: not any(map(heavy.is_running, pids))))


SCRIPT = """
import anyio
from jobflow import Engine, Job, RetryPolicy

class Torn(Exception):
    pass

def work():
    raise Torn("page 3")

async def main():
    policy = RetryPolicy(retries=1, delay=0, on=Torn)
    async with Engine([Job("work", work, run_in="process", retry=policy)], store=":memory:") as engine:
        item = await engine.submit("work")
        await engine.drain(retries=True)
        item = await engine.item(item)
        print(item.attempt, item.error)
"""
GUARDED = SCRIPT + "if __name__ == '__main__': anyio.run(main)"


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        (GUARDED, [], "2 Torn: page 3"),
        (GUARDED, ["-m", "script"], "2 Torn: page 3"),
        (SCRIPT + "anyio.run(main)", [], "each worker would run all of it. Put its work under `if __name__"),
        (SCRIPT + "anyio.run(main)  # __main__", [], "1 ConfigError: A worker process imported a handler"),
        ("", ["-c", GUARDED], "defined in a notebook, at a prompt"),
    ],
    ids=["guarded", "as a module", "no guard", "no real guard", "no file"],
)
def test_a_handler_in_the_script_works_or_says_what_is_wrong(script, arguments, expected, tmp_path):
    with start_script(tmp_path, script, *arguments) as process:
        assert expected in process.communicate(timeout=60)[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"handler": lambda: None}, "its handler <lambda> cannot be sent"),
        ({"config": threading.Lock()}, "its config cannot be sent"),
        ({"role": "clerk"}, "the role 'clerk' would not apply"),
        ({"turn": nullcontext}, "what its turn= gives would stay"),
    ],
)
async def test_what_cannot_hold_in_a_process_is_refused_at_start(settings, expected):
    job = in_process(**{"handler": heavy.pid, **settings})
    with pytest.raises(ConfigError, match=f"'work' cannot have run_in='process': {expected}"):
        await Engine([job], store=":memory:", roles={"clerk": nullcontext}).drain()
