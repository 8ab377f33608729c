"""An operator's retry beside an engine that was paused, and goes on with what it was doing."""

import errno
import os
import threading

from support.flows import drop, eventually, files_in, states

from jobflow import Engine, Fail, Job
from jobflow.files.systems import LocalFileSystem
from jobflow.pollers import Folder, Immediately


def is_withdrawn(path):
    return "/failed/.jobflow-" in path


async def test_a_recall_that_was_cut_off_finds_its_file_after_a_late_filer_has_tidied_up(inbox):
    filed, withdrawn, tidied = threading.Event(), threading.Event(), threading.Event()

    class Disk(LocalFileSystem):
        def publish(self, source, target):
            super().publish(source, target)
            if target.endswith(".reason.txt"):
                filed.set()
                withdrawn.wait(60)

        def remove_folder(self, folder):
            removed = super().remove_folder(folder)
            if withdrawn.is_set():
                tidied.set()
            return removed

        def move(self, source, target, expected=None):
            if is_withdrawn(source) and not withdrawn.is_set():
                withdrawn.set()
                tidied.wait(60)
                raise OSError(errno.EIO, "cut off")
            super().move(source, target, expected)

    def second_time_lucky(item):
        if not filed.is_set():
            raise Fail("not yet")

    async def is_filed():
        return filed.is_set()

    async def has_ended():
        return await states(engine) in (["done"], ["failed"])

    drop(inbox, "a", "ours")
    job = Job("read", second_time_lucky, poller=Folder(inbox, filesystem=Disk(), ready=Immediately()))
    async with Engine([job], store=":memory:", poll_interval=0.05) as engine:
        await eventually(is_filed)
        await engine.retry((await engine.items())[0])
        await eventually(has_ended)
        await engine.drain()
    assert (files_in(inbox / "done"), os.listdir(inbox / "failed")) == ({"a": b"ours"}, [])


async def test_a_late_recall_does_not_take_the_next_filing_for_a_second_copy(inbox, clock):
    steps = ["cut off", "overtaken"]

    class Disk(LocalFileSystem):
        def move(self, source, target, expected=None):
            super().move(source, target, expected)
            if is_withdrawn(source) and steps[:1] == ["cut off"]:
                raise OSError(errno.EIO, steps.pop(0))

        def stat(self, path):
            entry = super().stat(path)
            if steps == ["overtaken"] and path.endswith("/a") and "/.jobflow/" in path:
                steps.pop()
                os.rename(path, inbox / "failed/a")  # another engine ran it meanwhile, and it failed again
            return entry

    def refuse(item):
        raise Fail("no")

    drop(inbox, "a", "ours")
    job = Job("read", refuse, poller=Folder(inbox, filesystem=Disk(), ready=Immediately()))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.drain()
        await engine.retry((await engine.items())[0])
        await clock.advance("1m")
    assert not steps
    assert files_in(inbox / "failed").get("a") == b"ours"
