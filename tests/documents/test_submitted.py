"""Files that come with `submit` or `Found`."""

import errno
import io
import sqlite3
from contextlib import closing
from itertools import count

import anyio
import fsspec
import pytest
from support.flows import drop, filed_in, nothing, states

from jobflow import (
    Client,
    ConfigError,
    Engine,
    Fail,
    FolderUnavailableError,
    Found,
    Hold,
    Job,
    Poller,
    StateError,
    StoreUnavailableError,
    blocking,
)
from jobflow.files.systems import LocalFileSystem
from jobflow.pollers import Folder, Immediately
from jobflow.stores import SQLiteStore


def read(item):
    return {file.relative_path: file.read_bytes().decode() for file in item.files}


@pytest.fixture
def files(tmp_path):
    return tmp_path / "files"


async def test_paths_bytes_and_streams_are_copied_handled_and_filed(store, files, tmp_path):
    original, stream = drop(tmp_path, "a.txt", "path"), io.BytesIO(b"stream")
    async with Client(store, files=files) as client:
        item = await client.submit("read", files={"a": original, "in/b": b"bytes", "c": stream})
        await client.submit("read", files=[original])
        original.write_text("changed later")
        assert read(item) == {"a": "path", "in/b": "bytes", "c": "stream"}
    async with Engine([Job("read", read)], store=store, files=files) as engine:
        await engine.drain()
        assert [each.data for each in await engine.items()] == [read(item), {"a.txt": "path"}]
        assert (await engine.audit()).faults == []
    assert set(filed_in(files)) == {"done/a", "done/in/b", "done/c", "done/a.txt"}
    assert (original.exists(), stream.closed) == (True, False)


async def test_by_default_they_live_beside_a_sqlite_file_or_in_a_temporary_folder(tmp_path):
    for store in (":memory:", tmp_path / "jobflow.db"):
        async with Engine([Job("read", read)], store=store) as engine:
            item = await engine.submit("read", files={"a": b"1"})
            await engine.drain()
            assert (await engine.item(item)).data == {"a": "1"}
    assert filed_in(tmp_path / "jobflow.db-files") == {"done/a": b"1"}


async def test_postgresql_has_no_default(postgres_url):
    async with Client(postgres_url) as client:
        with pytest.raises(ConfigError, match="files="):
            await client.submit("read", files={"a": b"1"})
        assert len(await client.items()) == 0


async def test_they_may_live_at_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/files"
    async with Engine([Job("read", read)], store=tmp_path / "db", files=url) as engine:
        await engine.submit("read", files={"a": b"1"})
        await engine.drain()
    async with Client(tmp_path / "db") as client:
        assert [read(item) for item in await client.items()] == [{"a": "1"}]
    assert fsspec.filesystem("memory").cat(f"{url}/done/a") == b"1"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"../a": b""}, "cannot name a file"),
        ({"/a": b""}, "cannot name a file"),
        ({".jobflow-manifest": b""}, "cannot name a file"),
        ({"a": b"", "a/b": b""}, "both as a file and as a folder"),
        ({"a": 7}, "is a int"),
        ({"a": io.StringIO("text")}, "binary stream"),
        (["x/a", "y/a"], "two named 'a'"),
        ([b"content"], "has no name"),
        ("a.pdf", "Use a list"),
    ],
)
async def test_bad_files_are_refused_and_leave_nothing(tmp_path, files, given, message):
    async with Client(tmp_path / "db", files=files) as client:
        with pytest.raises(ConfigError, match=message):
            await client.submit("read", files=given)
        assert (len(await client.items()), filed_in(files)) == (0, {})


async def test_a_missing_file_or_a_taken_key_leaves_no_copies(tmp_path, files):
    async with Client(tmp_path / "db", files=files) as client:
        with pytest.raises(FileNotFoundError):
            await client.submit("read", files={"a": b"1", "b": tmp_path / "missing"})
        first, second = [await client.submit("read", files={"a": content}, key=1) for content in (b"2", b"3")]
    copies = [content for name, content in filed_in(files).items() if not name.endswith("/.jobflow-manifest")]
    assert (second.id, copies) == (first.id, [b"2"])


async def test_the_files_of_a_transaction_that_rolled_back_are_swept(tmp_path, files, clock):
    async with Engine([Job("read", read)], store=tmp_path / "db", files=files, clock=clock) as engine:
        with closing(sqlite3.connect(tmp_path / "db")) as connection:
            for name, end in {"kept": connection.commit, "dropped": connection.rollback}.items():
                await engine.submit("read", files={name: b"1"}, connection=connection)
                end()
        await engine.drain()
        assert (await states(engine), len(filed_in(files)), (await engine.audit()).faults) == (
            ["done"],
            2,
            [],
        )
        await clock.advance("25h")
        await engine.drain()
    assert list(filed_in(files)) == ["done/kept"]


@pytest.mark.parametrize("source", ["submit", "blocking", "poller"])
@pytest.mark.parametrize("is_bucket", [False, True])
async def test_files_that_came_after_a_backup_outlast_a_restore(tmp_path, files, clock, source, is_bucket):
    class Portal(Poller):
        async def poll(self, context):
            return [Found(key=1, files=upload)]

    store, upload, job = tmp_path / "db", {"a": b"1", "in/b": b"2"}, Job("read", read)
    files = f"memory://{files}" if is_bucket else files
    async with Engine([job], store=store, files=files, clock=clock) as engine:
        await engine.submit("read", files={"early": b"0"})
        await engine.drain()
    backup = store.read_bytes()
    if source == "poller":
        await Engine([Job("read", read, poller=Portal())], store=store, clock=clock, run=[]).drain()
    elif source == "blocking":
        with blocking.Client(store) as client:
            client.submit("read", files=upload)
    else:
        async with Client(store, clock=clock) as client:
            await client.submit("read", files=upload)
    store.write_bytes(backup)

    async with Engine([job], store=store, clock=clock) as engine:
        await engine.drain()
        [item] = await engine.items(state="cancelled")
        await clock.advance("25h")
        await engine.drain()
        assert (await engine.audit()).faults == []
        with pytest.raises(StateError, match="Move it"):
            await engine.retry(item)
        await engine.move(item, to="read")
        await engine.drain()
        assert (await engine.item(item)).data == {"a": "1", "in/b": "2"}


async def forget_an_upload(store, files):
    await Engine([], store=store, files=files).drain()
    backup = store.read_bytes()
    async with Client(store, files=files) as client:
        await client.submit("read", files={"a": b"1", "b": b"2"})
    store.write_bytes(backup)


async def test_a_drain_finishes_the_sweep_that_the_start_began(tmp_path, files):
    path, sweeps = tmp_path / "db", count()

    class Uneven(SQLiteStore):
        """Lets the start's sweep overtake the drain's. The lag is real: virtual time waits for a store."""

        async def write_notes(self, changes, now):
            if changes[0].note.scope == "intake" and next(sweeps) == 0:
                await anyio.sleep(0.1)
            return await super().write_notes(changes, now)

        async def commit(self, transitions, now):
            if transitions[0].added:
                await anyio.sleep(0.2)
            return await super().commit(transitions, now)

    await forget_an_upload(path, files)
    async with Engine([], store=Uneven(path), files=files) as engine:
        await engine.drain()
        assert await states(engine) == ["cancelled"]
        assert {"failed/a", "failed/b"} <= set(filed_in(files))


async def test_a_drain_in_virtual_time_waits_out_an_outage_during_a_sweep(tmp_path, files, clock):
    path, adoptions = tmp_path / "db", count()

    class Blinking(SQLiteStore):
        async def commit(self, transitions, now):
            if transitions[0].added and next(adoptions) < 20:
                raise StoreUnavailableError("The store has blinked.")
            return await super().commit(transitions, now)

    await forget_an_upload(path, files)
    async with Engine([], store=Blinking(path), files=files, clock=clock) as engine:
        with anyio.fail_after(20):
            await engine.drain()
        assert await states(engine) == ["cancelled"]


async def test_files_that_the_hosts_own_connection_committed_outlast_a_restore(tmp_path, files, clock):
    store, jobs = tmp_path / "db", [Job.manual("check")]
    await Engine(jobs, store=store, files=files, clock=clock).drain()
    backup = store.read_bytes()
    async with Engine(jobs, store=store, files=files, clock=clock) as engine:
        with closing(sqlite3.connect(store)) as connection:
            for name, end in {"kept": connection.commit, "dropped": connection.rollback}.items():
                await engine.submit("check", files={name: b"1"}, connection=connection)
                end()
        await clock.advance("11m")
    store.write_bytes(backup)
    await clock.advance("25h")
    async with Engine(jobs, store=store, files=files, clock=clock) as engine:
        await engine.drain()
        assert [item.file.name for item in await engine.items(state="cancelled")] == ["kept"]
        await engine.drain()
    assert set(filed_in(files)) == {"failed/kept", "failed/kept.reason.txt"}


async def test_an_unreadable_manifest_does_not_stop_the_sweep(tmp_path, files, clock):
    async with Client(tmp_path / "db", files=files, clock=clock) as client:
        await client.submit("check", files={"waiting": b"1"})
        with closing(sqlite3.connect(tmp_path / "db")) as connection:
            await client.submit("check", files={"rolled back": b"2"}, connection=connection)
    [manifest] = files.rglob(".jobflow-manifest")
    manifest.unlink()
    manifest.symlink_to(manifest)
    await clock.advance("25h")
    await Engine([Job.manual("check")], store=tmp_path / "db", files=files, clock=clock).drain()
    assert [path.read_bytes() for path in files.glob(".jobflow/*/*/[!.]*")] == [b"1"]


async def test_the_first_files_ever_submitted_outlast_a_restore(tmp_path, files, clock):
    store = tmp_path / "db"
    await Engine([], store=store, files=files, clock=clock).drain()
    assert not files.exists()
    backup = store.read_bytes()
    async with Client(store, files=files, clock=clock) as client:
        await client.submit("read", files={"a": b"1"})
    store.write_bytes(backup)
    await clock.advance("1d")
    assert len((await Engine([], store=store, files=files, clock=clock).audit()).stranded) == 1
    async with Engine([], store=store, files=files, clock=clock) as engine:
        await engine.drain()
        assert [item.file.read_bytes() for item in await engine.items(state="cancelled")] == [b"1"]


async def test_a_disk_that_fills_after_the_commit_fails_no_submit(store, files, monkeypatch, caplog):
    write = LocalFileSystem.write

    def write_all_but_manifests(self, path, content):
        if path.endswith("-manifest"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, path, content)

    async with Engine([Job("read", read)], store=store, files=files) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(LocalFileSystem, "write", write_all_but_manifests)
            item = await engine.submit("read", files={"a": b"1"})
        await engine.drain()
        assert ((await engine.item(item)).data, filed_in(files)) == ({"a": "1"}, {"done/a": b"1"})
    assert "A restore of the store would lose the files" in caplog.text


async def test_a_drain_files_a_cancelled_upload_in_the_folder_that_the_client_chose(store, files):
    async with Client(store, files=files) as client:
        await client.cancel(await client.submit("read", files={"a": b"1"}))
    await Engine([], store=store).drain()
    assert filed_in(files)["failed/a"] == b"1"


async def test_an_unreadable_folder_for_uploads_holds_up_no_other_files(store, files, inbox, clock):
    job = Job("read", nothing, poller=Folder(inbox, ready=Immediately()))
    drop(inbox, "a")
    await Engine([job], store=store, clock=clock, run=[]).drain()
    async with Client(store, files=files, clock=clock) as client:
        await client.submit("other", files={"b": b"1"})
        [item] = await client.items(job="read")
    files.rename(files.with_name("away"))
    files.symlink_to(files)
    async with Client(store, clock=clock) as client:
        await client.cancel(item)
    async with Engine([job], store=store, clock=clock) as engine:
        await clock.advance("1m")
        assert filed_in(inbox)["failed/a"] == b"content"
        assert any(str(files) in problem.message for problem in (await engine.status()).problems)
        with pytest.raises(FolderUnavailableError, match="cannot be audited"):
            await engine.audit()
        await engine.erase(item)
        assert "failed/a" not in filed_in(inbox)
        [upload] = await engine.items(job="other")
        with pytest.raises(OSError, match="symbolic links"):
            upload.file.read_bytes()
        files.unlink()
        files.with_name("away").rename(files)
        assert upload.file.read_bytes() == b"1"


async def test_a_failed_item_comes_back_with_its_files(store, files):
    def once(item):
        if not item.history:
            raise Fail("not yet")
        return read(item)

    async with Engine([Job("read", once)], store=store, files=files) as engine:
        item = await engine.submit("read", files={"a": b"1"})
        await engine.drain()
        assert set(filed_in(files)) == {"failed/a", "failed/a.reason.txt"}
        await engine.retry(item)
        await engine.drain()
    assert filed_in(files) == {"done/a": b"1"}


async def test_any_poller_can_bring_files(store, files):
    class Portal(Poller):
        async def poll(self, context):
            return [Found({"n": n}, key=n, files={"a": io.BytesIO(b"%d" % n)}) for n in (1, 2)]

    async with Engine([Job("read", read, poller=Portal())], store=store, files=files) as engine:
        await engine.drain()
        await engine.drain()
        assert [item.data for item in await engine.items()] == [{"a": "1"}, {"a": "2"}]
    assert sorted(filed_in(files).values()) == [b"1", b"2"]


def test_the_blocking_client_takes_files(tmp_path):
    with blocking.Engine([Job("read", read)], store=tmp_path / "db") as engine:
        item = engine.submit("read", files={"a": b"1"})
        engine.drain()
        assert engine.item(item).data == {"a": "1"}


@pytest.mark.parametrize("ending", ["waiting", "held", "done", "failed"])
async def test_a_plain_client_reads_files_and_outputs_in_any_state(store, inbox, files, ending):
    def convert(item):
        item.output("a.txt").write_text("text")

    def end():
        if ending == "failed":
            raise Fail("no")
        return Hold("look") if ending == "held" else None

    drop(inbox, "a", "scan")
    jobs = [Job("convert", convert, poller=Folder(inbox, ready=Immediately()), then="end"), Job("end", end)]
    run = ["convert"] if ending == "waiting" else None
    async with Engine(jobs, store=store, files=files, run=run) as engine:
        await engine.submit("convert", files={"a": b"scan"})
        await engine.drain()
    async with Client(store) as client:
        found = [
            (i.state, read(i), i.outputs["a.txt"].local_path().read_text()) for i in await client.items()
        ]
    assert found == [(ending, {"a": "scan"}, "text")] * 2


async def test_a_client_on_a_host_with_another_path_is_given_the_jobs(tmp_path, inbox):
    def job(folder):
        return Job("read", nothing, poller=Folder(folder, ready=Immediately()))

    drop(inbox, "a", "scan")
    await Engine([job(inbox)], store=tmp_path / "db").drain()
    moved = inbox.rename(tmp_path / "mounted elsewhere")
    async with Client(tmp_path / "db", jobs=[job(moved)]) as client:
        assert [read(item) for item in await client.items()] == [{"a": "scan"}]


@pytest.mark.parametrize("is_finished", [False, True])
async def test_a_new_host_does_not_take_a_dropped_mount_for_a_new_folder(tmp_path, is_finished):
    async with Client(tmp_path / "db", files=tmp_path / "here") as client:
        await client.submit("read", files={"a": b"1"})
    if is_finished:
        await Engine([Job("read", nothing)], store=tmp_path / "db").drain()
    async with Client(tmp_path / "db", files=tmp_path / "there") as other:
        with pytest.raises(FolderUnavailableError, match="To begin a new one"):
            await other.submit("read", files={"b": b"2"})
    assert not (tmp_path / "there").exists()


async def test_the_folder_can_be_replaced_on_purpose(tmp_path):
    for name in ("old", "new"):
        async with Engine([Job("read", nothing)], store=tmp_path / "db", files=tmp_path / name) as engine:
            await engine.submit("read", files={"a": b"1"})
            await engine.drain()
        assert filed_in(tmp_path / name) == {"done/a": b"1"}
        drop(tmp_path / "new", ".jobflow/folder-id", "")


async def test_a_replacement_that_was_cut_off_goes_on(tmp_path):
    class CutOff(SQLiteStore):
        async def write_notes(self, changes, now):
            raise SystemError("before the store heard of the new folder")

    async with Engine([Job("read", nothing)], store=tmp_path / "db", files=tmp_path / "old") as engine:
        await engine.submit("read", files={"a": b"1"})
        await engine.drain()
    drop(tmp_path / "new", ".jobflow/folder-id", "")
    async with Client(CutOff(tmp_path / "db"), files=tmp_path / "new") as client:
        with pytest.raises(SystemError):
            await client.submit("read", files={"b": b"2"})
    assert (tmp_path / "new/.jobflow/folder-id").read_text()

    async with Engine([Job("read", nothing)], store=tmp_path / "db", files=tmp_path / "new") as engine:
        await engine.submit("read", files={"b": b"2"})
        await engine.drain()
    assert filed_in(tmp_path / "new") == {"done/b": b"2"}


@pytest.mark.parametrize("old", [None, "a", "memory://a"])
async def test_nothing_is_submitted_into_a_folder_that_was_replaced(tmp_path, old):
    store, old = tmp_path / "db", tmp_path / old if old == "a" else old and f"{old}{tmp_path}"
    async with Engine([Job("read", read)], store=store, files=old) as engine:
        await engine.submit("read", files={"a": b"1"})
        await engine.drain()
    drop(tmp_path / "new", ".jobflow/folder-id", "")
    async with Engine([Job("read", read)], store=store, files=tmp_path / "new") as engine:
        await engine.submit("read", files={"b": b"2"})
        await engine.drain()
        if old:
            async with Client(store, files=old) as client:
                with pytest.raises(FolderUnavailableError, match="differs"):
                    await client.submit("read", files={"c": b"3"})
        async with Client(store) as client:
            await client.submit("read", files={"c": b"3"})
        await engine.drain()
    assert filed_in(tmp_path / "new") == {"done/b": b"2", "done/c": b"3"}
