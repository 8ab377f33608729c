"""Files that a refused withdrawal has hidden, and that a sweep puts back in `done` or `failed`."""

import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from support.flows import drop, fails_once, filed_in, nothing, states

from jobflow import Client, Engine, Fail, Job
from jobflow.files.systems import LocalFileSystem
from jobflow.pollers import Folder, Immediately
from jobflow.stores import SQLiteStore
from jobflow.testing import VirtualClock

NOW = {"ready": Immediately()}


def reject():
    raise Fail("no")


class Replaces(LocalFileSystem):
    def publish(self, source, target):
        raise io.UnsupportedOperation


class Taken(LocalFileSystem):
    """Someone has a plain name for just the moment in which a file is to be put back under it."""

    def publish(self, source, target):
        if "-withdrawn-" in source and ".recovered-" not in target:
            raise FileExistsError(target)
        return super().publish(source, target)


class CutOff(LocalFileSystem):
    """While it is down, a withdrawal hides its files and gets no further."""

    is_down = True

    def sync(self, paths):
        if self.is_down and any("-withdrawn-" in path for path in paths):
            raise OSError("down")
        super().sync(paths)


class Overtaken(SQLiteStore):
    """An operator changes the item just before each of two withdrawals is committed."""

    refusals = 2

    async def commit(self, transitions, now):
        for record in (each.record for each in transitions if each.record):
            if record.file_state in ("restoring", "deleting") and self.refusals:
                self.refusals -= 1
                await self.update(list((await self.get([record.id])).values()), now)
        return await super().commit(transitions, now)


def hide(path, item):
    """As a late engine does, whose try began from an earlier version of the item."""
    owner = item.record.files.partition(f"-{item.id}")[0][-16:]
    folder = path.parent / f".jobflow-work/{owner}-{item.id}-0-withdrawn-00000000-0"
    folder.mkdir(parents=True, exist_ok=True)
    path.rename(folder / path.name)


def sweep(archive, store, clock, disk):
    """By another engine, whose job shares the archive. It may be called from a filesystem's method."""
    (inbox := store.parent / "other").mkdir(exist_ok=True)
    job = Job("other", nothing, poller=Folder(str(inbox), done=str(archive), filesystem=disk))
    with ThreadPoolExecutor() as thread:
        thread.submit(anyio.run, Engine([job], store=store, clock=VirtualClock(clock.now())).drain).result()


async def erase(engine, clock, items):
    async with anyio.create_task_group() as tasks:
        for item in items:
            tasks.start_soon(engine.erase, item)
        await clock.advance("2m")


@pytest.mark.parametrize(("disk", "is_touched"), [(Replaces, False), (Replaces, True), (Taken, False)])
@pytest.mark.parametrize("erases", [False, True], ids=["retry", "erase"])
async def test_a_file_that_is_put_back_twice_is_still_found(inbox, clock, disk, is_touched, erases):
    drop(inbox, "a")
    job = Job("read", fails_once, poller=Folder(str(inbox), filesystem=disk(), **NOW))
    async with Engine([job], store=(store := Overtaken(":memory:")), clock=clock) as engine:
        await engine.drain()
        if is_touched:
            for path in inbox.glob("failed/a*"):
                os.utime(path, (1e9, 1e9))
        if erases:
            await erase(engine, clock, await engine.items())
        else:
            await engine.retry(*await engine.items())
            await clock.advance("30s")
        assert (store.refusals, await states(engine)) == (0, [] if erases else ["done"])
    assert list(filed_in(inbox).values()) == ([] if erases else [b"content"])


async def test_a_deletion_goes_on_from_a_try_that_hid_a_recovered_file(inbox, clock, monkeypatch):
    class Disk(CutOff, Taken):
        pass

    drop(inbox, "a")
    disk, store = Disk(), SQLiteStore(":memory:")
    job = Job("read", nothing, poller=Folder(str(inbox), filesystem=disk, keep="1m", **NOW))
    async with Engine([job], store=store, clock=clock) as engine:
        await clock.advance("2m")
        [item] = await engine.items()
        await store.update([item.record], clock.time())  # which ends the try, so the file is put back
        await clock.advance("1m")
        assert list(inbox.glob("done/.jobflow-work/*/a*.recovered-*"))
        monkeypatch.setattr(CutOff, "is_down", False)
        await clock.advance("1m")
    assert filed_in(inbox) == {}


async def test_a_deletion_that_lost_its_claim_puts_the_file_back_and_ends(inbox, clock, monkeypatch):
    drop(inbox, "a")
    disk, store = CutOff(), SQLiteStore(":memory:")
    job = Job("read", nothing, poller=Folder(str(inbox), filesystem=disk, keep="1m", **NOW))
    async with Engine([job], store=store, clock=clock) as engine:
        await clock.advance("2m")
        await store.delete_notes(await store.notes("claim"))  # as a later filing of that name does
        monkeypatch.setattr(CutOff, "is_down", False)
        await clock.advance("1m")
        assert [item.record.finalize_at for item in await engine.items()] == [None]
    assert list(filed_in(inbox)) == ["done/a"]


@pytest.mark.parametrize("erases", [False, True], ids=["keep", "erase"])
@pytest.mark.parametrize("other_disk", [LocalFileSystem, Taken], ids=["own name", "spare name"])
@pytest.mark.parametrize("is_changed", [False, True], ids=["same", "changed"])
async def test_a_deletion_judges_a_file_that_is_elsewhere_at_each_look(
    inbox, tmp_path, clock, erases, other_disk, is_changed
):
    path, store, dodges = inbox / "done/a", tmp_path / "db", []

    class Disk(LocalFileSystem):
        def stat(self, looked_at):
            if looked_at == str(path) and dodges and path.exists():
                if is_changed:
                    path.write_text("another's")
                hide(path, dodges.pop())
                sweep(path.parent, store, clock, other_disk())
                return None  # as it was between the two
            return super().stat(looked_at)

    drop(inbox, "a")
    folder = Folder(str(inbox), filesystem=Disk(), keep="forever" if erases else "1m", **NOW)
    async with Engine([Job("read", nothing, poller=folder)], store=store, clock=clock) as engine:
        await engine.drain()
        dodges += [*await engine.items()] * 5
        await erase(engine, clock, dodges[:1] if erases else [])
        assert [item.record.file_state for item in await engine.items()] == ([] if erases else ["deleted"])
    assert len(dodges) < 5
    assert list(filed_in(inbox).values()) == ([b"another's"] if is_changed else [])


@pytest.mark.parametrize("erases", [False, True], ids=["move", "erase"])
async def test_a_spare_name_is_found_after_a_later_item_has_had_the_plain_one(inbox, tmp_path, clock, erases):
    drop(inbox, "a", "first")
    job, store = Job("read", nothing, poller=Folder(inbox, **NOW)), tmp_path / "db"
    async with Engine([job], store=store, clock=clock) as engine:
        await engine.drain()
        [first] = await engine.items()
        hide(inbox / "done/a", first)
        sweep(inbox / "done", store, clock, Taken())
        drop(inbox, "a", "the second")
        await engine.drain()
        if erases:
            await erase(engine, clock, [first])
        else:
            await engine.move(first, job)
            await clock.advance("30s")
        assert await states(engine) == ["done"] * (1 if erases else 2)
    assert (files := filed_in(inbox)).pop("done/a") == b"the second"
    assert list(files.values()) == ([] if erases else [b"first"])


@pytest.mark.parametrize("erased", [1, 2])
async def test_a_spare_name_that_two_items_may_own_goes_with_the_last(inbox, tmp_path, clock, erased):
    drop(inbox, "a")
    job, store = Job("read", nothing, poller=Folder(inbox, **NOW)), tmp_path / "db"
    async with Engine([job], store=store, clock=clock) as engine:
        await engine.drain()
        shutil.move(inbox / "done/a", inbox / "a")
        await engine.drain()
        items = await engine.items()
        hide(inbox / "done/a", items[1])
        sweep(inbox / "done", store, clock, Taken())
        drop(inbox, "a", "a later one")
        await engine.drain()
        await erase(engine, clock, items[:erased])
        assert len(await engine.items()) == len(filed_in(inbox)) == 3 - erased


async def test_a_file_is_put_back_beside_a_copy_that_was_filed_under_its_name(inbox, tmp_path, clock):
    job, store = Job("read", reject, poller=Folder(inbox, **NOW)), tmp_path / "db"
    async with Engine([job], store=store, clock=clock) as engine:
        for content in ("first", "second"):
            drop(inbox, "a", content)
            await engine.drain()
        _, item = await engine.items()
        hide(inbox / f"failed/a.{item.id}", item)
        os.utime(drop(inbox, f"failed/a.{item.id}", "second"), (1e9, 1e9))
        await engine.drain()
    assert list(filed_in(inbox).values()).count(b"second") == 2
    assert not list(inbox.glob("failed/.jobflow-work/*"))


async def test_an_item_that_has_lost_its_name_forgets_it(inbox, clock):
    drop(inbox, "a")
    job = Job("read", nothing, poller=Folder(inbox, **NOW))
    async with Engine([job], store=":memory:", clock=clock, keep_records="1h") as engine:
        await engine.drain()
        [first] = await engine.items()
        shutil.move(inbox / "done/a", inbox / "a")
        await engine.drain()
        await engine.move(first, job)  # which fails it, so it outlasts the record of the second
        await clock.advance("3h")
        await erase(engine, clock, [first])
        assert await states(engine) == []
    assert list(filed_in(inbox)) == ["done/a"]


async def test_a_spare_name_that_cannot_be_looked_for_holds_up_only_its_own_item(inbox, tmp_path, clock):
    class Disk(LocalFileSystem):
        def stat(self, path):
            if "failed/a.recovered-" in path:
                raise PermissionError(13, "no")
            return super().stat(path)

    def engine(handler):
        job = Job("read", handler, poller=Folder(str(inbox), filesystem=Disk(), **NOW))
        return Engine([job], store=tmp_path / "db", clock=clock)

    drop(inbox, "a")
    drop(inbox, "b")
    await engine(reject).drain()
    async with Client(tmp_path / "db", clock=clock) as client:
        for item in await client.items():
            await client.retry(item)
    async with engine(nothing):
        await clock.advance("1m")
    assert "done/b" in filed_in(inbox)
