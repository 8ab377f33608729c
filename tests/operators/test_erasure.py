"""`erase`. The fault simulator has its crashes."""

import os
from functools import partial

import pytest
from support import heavy
from support.flows import drop, filed_in, files_in, nothing, states

from jobflow import (
    Client,
    Engine,
    Fail,
    FolderUnavailableError,
    Found,
    Hold,
    Job,
    NotFoundError,
    Part,
    Poller,
    Split,
    StateError,
    StoreUnavailableError,
)
from jobflow.files.systems import LocalFileSystem
from jobflow.pollers import Folder, Immediately
from jobflow.stores import SQLiteStore

NOW = {"ready": Immediately()}


@pytest.mark.parametrize("ending", ["waiting", "held", "done", "failed"])
async def test_an_item_goes_with_its_parts_and_all_their_files(store, inbox, ending):
    def end(item):
        if ending == "failed":
            raise Fail("secret")
        return Hold("secret") if ending == "held" else "secret"

    drop(inbox, "secret", "secret\nlines")
    jobs = [
        Job("split", heavy.split_lines, poller=Folder(inbox, deduplicate=True, **NOW), then="end"),
        Job("convert", heavy.convert),
        Job("end", end),
    ]
    await Engine(jobs, store=store, run=["split"] if ending == "waiting" else None).drain()
    async with Client(store) as client:
        item, *parts = await client.items()
        erasure = await client.erase(item, by="legal", reason="on request")
        assert (erasure.items, "backups" in str(erasure)) == ([item.id, *(part.id for part in parts)], True)
        assert (await client.count(), filed_in(inbox)) == (0, {})
        with pytest.raises(NotFoundError, match=r"erased by legal at .*: on request"):
            await client.item(parts[0])
        assert (await client.explain(item.id)).reason == "erased"
    drop(inbox, "again", "secret\nlines")
    async with Engine(jobs, store=store) as engine:
        assert ((await engine.drain()).problems, await engine.count()) == ([], 3)


async def test_it_does_not_claim_to_have_erased_an_item_that_was_pruned_meanwhile(inbox):
    class PrunesFirst(SQLiteStore):
        doomed = ()

        async def write_notes(self, changes, now):
            await self.delete(self.doomed)
            return await super().write_notes(changes, now)

    drop(inbox, "secret")
    store = PrunesFirst(":memory:")
    await Engine([Job("read", nothing, poller=Folder(inbox, **NOW))], store=store).drain()
    async with Client(store) as client:
        [item] = await client.items()
        store.doomed = [item.record]
        with pytest.raises(NotFoundError, match="pruned just before it could be erased"):
            await client.erase(item)
    assert list(filed_in(inbox)) == ["done/secret"]


@pytest.mark.parametrize("files", [None, {"secret": b"1"}])
async def test_an_item_that_is_being_erased_is_not_pruned_before_its_trace_is_left(files):
    class PrunesAtOnce(SQLiteStore):
        async def get(self, ids):
            await self.prune(["check"], ["cancelled"], 1e12, 10)
            return await super().get(ids)

    async with Client(PrunesAtOnce(":memory:")) as client:
        item = await client.submit("check", files=files)
        await client.erase(item)
        assert ((await client.explain(item.id)).reason, await client.count()) == ("erased", 0)


async def test_a_plain_client_does_not_make_engines_file_by_copying(tmp_path, inbox):
    job = Job("read", nothing, poller=Folder(inbox, **NOW))
    drop(inbox, "a")
    await Engine([job], store=tmp_path / "db").drain()
    async with Client(tmp_path / "db") as client:
        await client.erase(*await client.items())
    drop(inbox, "b")
    os.link(inbox / "b", tmp_path / "same")
    await Engine([job], store=tmp_path / "db").drain()
    assert (inbox / "done/b").samefile(tmp_path / "same")


async def test_nothing_of_it_stays_in_the_file_of_a_sqlite_store(tmp_path, inbox):
    drop(inbox, "secret")
    job = Job("read", lambda: "secret", poller=Folder(inbox, tags={"who": "secret"}, **NOW))
    async with Engine([job], store=tmp_path / "db") as engine:
        await engine.drain()
        await engine.erase(*await engine.items())
    assert [name for name, content in files_in(tmp_path).items() if b"secret" in content] == []


async def test_it_says_which_files_it_leaves(tmp_path, inbox):
    drop(inbox, "taken")
    drop(tmp_path, "other/in place")
    jobs = [
        Job("take", nothing, poller=Folder(inbox, **NOW)),
        Job("leave", nothing, poller=Folder(tmp_path / "other", done=None, **NOW)),
    ]
    async with Engine(jobs, store=":memory:") as engine:
        await engine.drain()
        drop(inbox, "done/taken", "somebody else's")
        left = {(await engine.erase(item)).left[0] for item in await engine.items()}
        assert (await engine.drain()).done == 0
    assert left == {"'taken', which was moved or changed in done", "'in place', which was left in place"}
    assert set(filed_in(tmp_path)) == {"inbox/done/taken", "other/in place"}


async def test_an_engine_finishes_what_a_client_cannot_reach(tmp_path, inbox):
    drop(inbox, "a")
    job = Job("read", lambda: "secret", poller=Folder(inbox, **NOW))
    await Engine([job], store=tmp_path / "db").drain()
    away = inbox.rename(tmp_path / "away")
    async with Client(tmp_path / "db") as client:
        with pytest.raises(FolderUnavailableError, match="will finish"):
            await client.erase(*await client.items())
        assert [item.data for item in await client.items()] == [None]
    away.rename(inbox)
    async with Engine([job], store=tmp_path / "db") as engine:
        await engine.drain()
        assert (await states(engine), filed_in(inbox)) == ([], {})


def split_in_two():
    return Split([Part(n, files={"page": b"secret"}) for n in range(2)], to="check")


async def test_parts_that_ended_long_before_their_parent_are_reached(store, inbox, clock):
    drop(inbox, "a")
    jobs = [Job("split", split_in_two, poller=Folder(inbox, **NOW), then="approve"), Job("check", nothing)]
    engine = partial(Engine, [*jobs, Job.manual("approve")], store=store, clock=clock)
    await engine().drain()
    await clock.advance("20d")
    async with engine() as running:
        parent = await running.release((await running.items())[0])
        await running.drain()
    await clock.advance("20d")
    async with engine() as running:
        await running.drain()
        assert len((await running.erase(parent)).items) == 3
    assert filed_in(inbox / "done") == {}


async def test_a_later_file_of_that_name_in_another_done_does_not_save_it(tmp_path, inbox):
    async with Engine([Job("a", nothing, poller=Folder(inbox, **NOW))], store=tmp_path / "db") as engine:
        item = await engine.submit("a", files={"scan": b"secret"})
        await engine.drain()
        drop(inbox, "scan", "another")
        await engine.drain()
        await engine.erase(item)
    assert [path.read_text() for path in tmp_path.rglob("scan")] == ["another"]


async def test_an_output_that_was_touched_is_named_and_stops_a_move(inbox):
    drop(inbox, "a")
    job = Job("read", lambda item: item.output("text").write_text("x"), poller=Folder(inbox, **NOW))
    async with Engine([job], store=":memory:") as engine:
        await engine.drain()
        os.utime(inbox / "done/text", (1e9, 1e9))
        [item] = await engine.items()
        with pytest.raises(StateError, match="'text' is no longer where it was filed"):
            await engine.move(item, job)
        assert (await engine.erase(item)).left[0] == "'text', which was moved or changed in done"
    assert (inbox / "done/text").exists()  # it may be a later item's, with the same content


async def test_a_failed_file_that_was_only_touched_is_erased(inbox):
    def end(item):
        raise Fail("no")

    drop(inbox, "a")
    async with Engine([Job("read", end, poller=Folder(inbox, **NOW))], store=":memory:") as engine:
        await engine.drain()
        os.utime(inbox / "failed/a", (1e9, 1e9))
        await engine.erase(*await engine.items())
    assert filed_in(inbox) == {}


@pytest.mark.parametrize("then", [None, "check"])
async def test_a_parent_does_not_go_on_without_an_erased_part(tmp_path, then):
    jobs = [Job("split", split_in_two, then=then), Job.manual("check")]
    async with Engine(jobs, store=tmp_path / "db") as engine:
        parent = await engine.submit("split")
        await engine.drain()
        first, second = await engine.items(parent=parent)
        await engine.erase(second)
        await engine.release(first)
        await engine.drain()
        assert (await engine.item(parent)).error.startswith("1 of its parts were erased")


async def test_a_cancelled_items_file_is_erased_after_its_record_was_due_to_go(tmp_path, clock):
    async with Engine([Job.manual("check")], store=tmp_path / "db", keep_records=100, clock=clock) as engine:
        item = await engine.cancel(await engine.submit("check", files={"a": b"1"}))
        await clock.advance(103)  # and before the next pruning
        assert (tmp_path / "db-files/failed/a").exists()
        await engine.erase(item)
    assert not (tmp_path / "db-files/failed/a").exists()


@pytest.mark.parametrize("handler", [nothing, lambda item: len(item.file.read_bytes())])
async def test_a_look_alike_in_done_is_not_erased_or_fetched_back(inbox, handler):
    drop(inbox, "a", "ours")
    async with Engine([Job("read", handler, poller=Folder(inbox, **NOW))], store=":memory:") as engine:
        await engine.drain()
        [item], filed = await engine.items(), inbox / "done/a"
        assert item.file.read_bytes() == b"ours"
        times = filed.stat().st_atime_ns, filed.stat().st_mtime_ns
        filed.write_text("mine")
        os.utime(filed, ns=times)

        with pytest.raises(StateError, match="'a'"):
            await engine.move(item, "read")
        assert "'a', which was moved or changed in done" in (await engine.erase(item)).left
    assert filed.read_text() == "mine"


@pytest.mark.parametrize("then", [None, "edit"])
async def test_a_file_that_a_tool_edited_unseen_is_still_known_after_filing(inbox, then):
    def edit(item):
        item.file.read_bytes()
        before = (path := item.file.local_path()).stat()
        path.write_text("tidy")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    drop(inbox, "a", "scan")
    first = (lambda item: len(item.file.read_bytes())) if then else edit
    jobs = [Job("read", first, poller=Folder(inbox, **NOW), then=then), Job("edit", edit)]
    async with Engine(jobs, store=":memory:") as engine:
        await engine.drain()
        [item] = await engine.items()
        assert item.file.read_bytes() == b"tidy"
        await engine.erase(item)
    assert filed_in(inbox) == {}


async def test_a_file_is_still_known_on_a_mount_that_stamps_what_it_renames(inbox):
    class Stamping(LocalFileSystem):
        def publish(self, source, target):
            super().publish(source, target)
            os.utime(target, (2e9, 2e9))

    drop(inbox, "a", "scan")
    job = Job("read", nothing, poller=Folder(inbox, filesystem=Stamping(), **NOW))
    async with Engine([job], store=":memory:") as engine:
        await engine.drain()
        [item] = await engine.items()
        assert item.file.read_bytes() == b"scan"
        await engine.erase(item)
    assert filed_in(inbox) == {}


@pytest.mark.parametrize("way", ["submit", "run_now", "poller"])
@pytest.mark.parametrize("fate", ["refused", "added", "erased"])
async def test_an_addition_that_got_no_answer_is_made_once_and_stays_erased(tmp_path, way, fate):
    class Store(SQLiteStore):
        has_failed = False

        async def add(self, records, now, **options):
            if self.has_failed:
                return await super().add(records, now, **options)
            self.has_failed = True
            if fate != "refused":
                await super().add(records, now)
            if fate == "erased":
                async with Client(tmp_path / "db") as operator:
                    await operator.erase(records[0].id)
            raise StoreUnavailableError("The answer was lost.")

    class Rows(Poller):
        async def poll(self, context):
            return [Found(text, key=text) for text in ("secret", "secret", "other")]

    job = Job("read", nothing, poller=Rows() if way == "poller" else None)
    async with Engine([job], store=(store := Store(tmp_path / "db")), run=[]) as engine:
        if way == "submit":
            items = await engine.submit_many(job, ["secret", "secret", "other"], key=str)
            assert [item.data for item in items] == ["secret", "secret", "other"]
            assert items[0].id == items[1].id
        elif way == "run_now":
            await engine.run_now(job)
        await engine.drain()
        added = [None] if way == "run_now" else ["secret", "other"]
        assert [item.data for item in await engine.items()] == added[fate == "erased" :]
    assert store.has_failed


async def test_an_item_stays_erased_if_the_store_fails_just_after_a_poll_has_added_it(tmp_path):
    erased = []

    class Store(SQLiteStore):
        async def write_notes(self, changes, now):
            if not erased and any(change.note.scope.startswith("listed") for change in changes):
                async with Client(tmp_path / "db") as operator:
                    erased.append(await operator.erase(*await operator.items()))
                raise StoreUnavailableError("It is locked.")
            return await super().write_notes(changes, now)

    class Rows(Poller):
        async def poll(self, context):
            return [Found("secret", key=1)]

    engine = Engine([Job("read", nothing, poller=Rows())], store=Store(tmp_path / "db"), run=[])
    await engine.drain()
    assert (len(erased), await states(engine)) == (1, [])
