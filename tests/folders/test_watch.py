"""File events, in real time. The engines here would not poll again for an hour."""

import itertools
import logging
import shutil
import sys
import threading

import anyio
import pytest
from support.flows import ODD_BYTE, drop, eventually, files_in, nothing, problems

from jobflow import ConfigError, Engine, Job
from jobflow.pollers import Folder, Immediately

watchfiles = pytest.importorskip("watchfiles")


def engine_for(*folders, clock=None, poll_interval="1h", **options):
    jobs = [Job(f.name, nothing, poller=Folder(f, ready=Immediately(), **options)) for f in folders]
    return Engine(jobs, store=":memory:", poll_interval=poll_interval, clock=clock)


def watchers():
    return [thread for thread in threading.enumerate() if thread.name == "jobflow-watch"]


async def until_noticed(folder, done):
    """Files keep coming, since those before the watcher has started raise no event."""
    before, numbers = len(files_in(done)), itertools.count()

    async def noticed():
        drop(folder, f"{before}-{next(numbers)}")
        await anyio.sleep(0.1)
        return len(files_in(done)) > before

    await eventually(noticed)


async def test_an_event_brings_the_poll_forward_with_one_thread_and_no_token_of_the_hosts(tmp_path):
    folders = [tmp_path / name for name in "abc"]
    for folder in folders:
        (folder / "sub").mkdir(parents=True)
    async with engine_for(*folders, recursive=True) as engine:
        await engine.drain()
        for folder in (*folders, folders[0] / "sub"):
            await until_noticed(folder, tmp_path / folder.relative_to(tmp_path).parts[0] / "done")
        assert len(watchers()) == 1
        assert anyio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
    await eventually(lambda: anyio.to_thread.run_sync(lambda: not watchers()))


async def test_events_resume_after_an_odd_name_and_after_the_folder_is_replaced(inbox, tmp_path):
    async with engine_for(inbox) as engine:
        await engine.drain()
        await until_noticed(inbox, inbox / "done")
        drop(inbox, f"odd{ODD_BYTE}")
        await engine.drain()
        shutil.copytree(inbox, tmp_path / "copy")
        inbox.rename(tmp_path / "old")
        (tmp_path / "copy").rename(inbox)
        await until_noticed(inbox, inbox / "done")


async def test_events_add_nothing_to_the_hosts_log(inbox, caplog):
    caplog.set_level(logging.INFO)
    async with engine_for(inbox) as engine:
        await engine.drain()
        await until_noticed(inbox, inbox / "done")
    assert [record for record in caplog.records if record.name.startswith("watchfiles")] == []


async def test_with_every_event_lost_nothing_else_changes(inbox, monkeypatch):
    def refuse(*_, **__):
        raise OSError("OS file watch limit reached")

    monkeypatch.setattr(watchfiles, "watch", refuse)
    async with engine_for(inbox, poll_interval=0.1) as engine:
        await until_noticed(inbox, inbox / "done")
        assert await problems(engine) == ""


async def test_nothing_is_watched_when_it_is_turned_off_or_time_is_virtual(inbox, clock):
    for engine in (engine_for(inbox, watch=False), engine_for(inbox, clock=clock)):
        async with engine:
            await engine.drain()
            assert watchers() == []


def test_demanding_it_needs_the_extra_and_a_local_folder(monkeypatch):
    with pytest.raises(ConfigError, match="needs a local folder"):
        Folder("memory://inbox", watch=True)
    monkeypatch.setitem(sys.modules, "watchfiles", None)
    with pytest.raises(ConfigError, match=r"jobflow-engine\[watch\]"):
        Folder("inbox", watch=True)
