import hashlib
import os
import shutil
from datetime import UTC, datetime, timedelta

import anyio
import pytest
from support.flows import drop, eventually, files_in

from jobflow import (
    Client,
    ConfigError,
    Engine,
    Fail,
    FolderUnavailableError,
    Hold,
    Job,
    Kind,
    Snooze,
    StoreUnavailableError,
    blocking,
)
from jobflow.files.systems.local import LocalFileSystem
from jobflow.pollers import Folder, Immediately, Mailbox, Marker
from jobflow.stores import SQLiteStore
from jobflow.testing import VirtualClock

FATES = ["done", "failed", "held", "waiting"]


def sha(*contents):
    return [hashlib.sha256(content.encode()).hexdigest() for content in contents]


def obey(item):
    match item.file.read_bytes().decode():
        case "failed":
            raise Fail("as asked")
        case "waiting":
            raise Snooze("1d")
        case "held":
            return Hold("as asked")


def engine_for(inbox, store, handler=obey, name="read", **options):
    return Engine(
        [Job(name, handler, poller=Folder(inbox, **{"ready": Immediately()} | options))], store=store
    )


def counts(audit):
    return {state: count for state, count in audit.counts.items() if count}


def names(lines):
    return sorted(path.rpartition("/")[2] for line in lines for path in line.paths)


@pytest.fixture
def db(tmp_path):
    return str(tmp_path / "jobflow.db")


async def worked(inbox, store, **options):
    for fate in FATES:
        drop(inbox, f"{fate}.txt", fate)
    engine = engine_for(inbox, store, **options)
    await engine.drain()
    return engine


async def test_the_account_has_every_input_once_and_changes_nothing(inbox, store):
    engine = await worked(inbox, store)
    drop(inbox, "new.txt", "new")
    drop(inbox, "upload.part", "ignored")
    before = files_in(inbox)

    audit = await engine.audit(sha(*FATES, "new"))
    await engine.aclose()

    assert counts(audit) == dict.fromkeys([*FATES, "inbox"], 1)
    assert audit.sound
    assert str(audit).startswith("Audit of 5 files, of 5 that arrived: sound")
    assert files_in(inbox) == before


async def test_an_audit_registers_no_job_and_makes_no_folder(inbox, db, tmp_path):
    mail = Mailbox("localhost", username="a", password="b", folder=tmp_path / "mail")
    jobs = [Job("read", obey, poller=Folder(inbox)), Job("mail", obey, poller=mail)]
    assert list((await Engine(jobs, store=db).audit()).jobs) == ["read", "mail"]
    async with Client(db) as client:
        assert not {"read", "mail"} & set((await client.status()).jobs)
    assert list(inbox.iterdir()) == []
    assert not (tmp_path / "mail").exists()


async def test_a_mailbox_has_its_queue_and_shelves_audited_but_no_inbox(inbox, db):
    await worked(inbox, db)
    drop(inbox, "not mail.txt")
    mail = Mailbox("localhost", username="a", password="b", folder=inbox)
    audit = await Engine([Job("read", obey, poller=mail)], store=db).audit(sha(*FATES))
    assert (counts(audit), audit.sound) == (dict.fromkeys(FATES, 1), True)


async def test_a_file_that_is_not_where_its_record_says_is_missing(inbox, db):
    engine = await worked(inbox, db)
    for fate in FATES:
        next(inbox.rglob(f"{fate}.txt")).unlink()

    audit = await engine.audit()
    assert names(audit.missing) == ["failed.txt", "held.txt", "waiting.txt"]  # a consumer may empty done
    assert "3 faults" in str(audit)
    assert {line.digest for line in (await engine.audit(sha(*FATES))).lost} == set(sha(*FATES))


async def test_files_of_another_store_or_of_no_job_are_stranded(inbox, db, tmp_path):
    await worked(inbox, db)
    for auditor, why in [
        (engine_for(inbox, str(tmp_path / "other.db")), "another store took it"),
        (engine_for(inbox, str(tmp_path / "other.db"), name="renamed"), "this store knows no such job"),
    ]:
        audit = await auditor.audit(sha(*FATES))
        assert names(audit.faults) == names(audit.stranded) == ["held.txt", "waiting.txt"]
        assert {line.detail for line in audit.stranded} == {why}


async def test_the_queue_of_another_engines_job_in_the_same_folder_is_not_stranded(inbox, db):
    await worked(inbox, db)
    assert (await engine_for(inbox, db, name="other", pattern="*.pdf").audit()).sound


async def test_a_file_with_no_record_is_stranded_until_it_is_adopted(inbox, db):
    engine = await worked(inbox, db)
    held = next(inbox.rglob("held.txt")).parent
    drop(held.with_name(held.name[:17] + "0" * len(held.name[17:])), "orphan.txt", "orphan")
    assert names((await engine.audit()).stranded) == ["orphan.txt"]

    await engine.drain(timeout=0.5)
    assert (await engine.audit(sha(*FATES, "orphan"))).sound


async def test_contents_are_counted_as_often_as_they_arrived(inbox, db):
    engine = await worked(inbox, db)
    shutil.copy(inbox / "done/done.txt", inbox / "done/copy.txt")
    drop(inbox, "done/foreign.txt", "foreign")
    for name in ("copy.txt", "foreign.txt"):  # as a backlog of old scans would be
        os.utime(inbox / "done" / name, (1, 1))

    audit = await engine.audit(sha(*FATES))
    assert (names(audit.twice), names(audit.unknown)) == (["copy.txt", "done.txt"], ["foreign.txt"])
    assert (await engine.audit(sha(*FATES, "done", "foreign"))).sound
    [lost] = (await engine.audit(sha(*FATES, "done", "done", "foreign"))).faults
    assert (lost.kind, lost.detail) == ("lost", "3 arrived, 2 found")


async def test_what_an_operator_changed_is_no_fault_before_an_engine_moves_the_files(inbox, db):
    engine = await worked(inbox, db)
    async with Client(db) as client:
        await client.retry(*await client.items(state="failed"))
        await client.cancel(*await client.items(state="held"))

    audit = await engine.audit(sha(*FATES))
    assert (counts(audit), audit.sound) == ({"waiting": 2, "done": 1, "failed": 1}, True)
    assert names(audit.unfiled) == ["held.txt"]


async def test_markers_reasons_and_a_handlers_output_are_not_inputs(inbox, db):
    def write_beside(item):
        item.file.local_path().with_suffix(".out").write_text("output")
        return obey(item)

    for fate in FATES:
        drop(inbox, f"{fate}.txt.done", "")
    drop(inbox, "failed/failed.txt.reason.txt", "an earlier reason")
    engine = await worked(inbox, db, handler=write_beside, ready=Marker())
    audit = await engine.audit(sha(*FATES))
    assert (counts(audit), audit.faults) == (dict.fromkeys(FATES, 1), [])


async def test_outputs_that_have_outlived_their_record_are_no_faults(inbox, db):
    def read(item):
        item.output("text.out").write_text("text")
        item.output("copy.out").write_bytes(item.file.read_bytes())

    clock = VirtualClock(datetime.now(UTC))
    engine = Engine([Job("read", read, poller=Folder(inbox, ready=Immediately()))], store=db, clock=clock)
    drop(inbox, "a.txt", "scan")
    await engine.drain()
    await clock.jump(clock.now() + timedelta(days=31))
    await engine.drain()
    assert (await engine.count(), len(files_in(inbox / "done"))) == (0, 3)
    assert (await engine.audit(sha("scan"))).faults == []
    script = Engine([Job("read", read, poller=Folder(inbox))], store=db, keep_records="forever")
    assert (await script.audit(sha("scan"))).faults == []

    drop(inbox, "done/foreign.txt", "foreign")
    os.utime(inbox / "done/foreign.txt", (clock.time(), clock.time()))
    audit = await engine.audit(sha("scan", "gone"))
    assert ([fault.kind for fault in audit.faults], names(audit.unknown)) == (
        ["lost", "unknown"],
        ["foreign.txt"],
    )


@pytest.mark.parametrize("filed_after", [0, 5], ids=["kept its time", "got the time of a late filing"])
async def test_nor_if_the_pruning_was_cut_off(inbox, db, filed_after):
    class Torn(SQLiteStore):
        async def prune(self, *arguments):
            if await super().prune(*arguments):
                raise StoreUnavailableError("The answer was lost.")
            return 0

    def read(item):
        item.output("text.out").write_text("text")

    clock = VirtualClock(began := datetime.now(UTC))
    engine = Engine(
        [Job("read", read, poller=Folder(inbox, ready=Immediately()))], store=Torn(db), clock=clock
    )
    drop(inbox, "a.txt", "scan")
    await engine.drain()
    os.utime(inbox / "done/text.out", (0, (began + timedelta(days=filed_after)).timestamp()))
    for days in (31, 31 + filed_after):
        await clock.jump(began + timedelta(days=days))
        await engine.drain()
    assert (await engine.count(), (await engine.audit(sha("scan"))).faults) == (0, [])


async def test_keep_failed_excuses_no_file(inbox, db):
    def reject():
        raise Fail("as asked")

    clock = VirtualClock(datetime.now(UTC))
    drop(inbox, "done/foreign.txt", "foreign")
    jobs = [Job("read", obey, poller=Folder(inbox)), Job("other", reject, keep_failed="1m")]
    async with Engine(jobs, store=db, clock=clock) as engine:
        await engine.submit("other")
        await clock.advance("5m")
        assert await engine.count() == 0
    assert names((await engine.audit([])).unknown) == ["foreign.txt"]


@pytest.mark.parametrize("mount_point_stays", [True, False])
async def test_a_dropped_mount_is_an_error_and_not_an_empty_folder(inbox, db, mount_point_stays):
    engine = await worked(inbox, db)
    shutil.rmtree(inbox)
    if mount_point_stays:
        inbox.mkdir()
    with pytest.raises(FolderUnavailableError, match="Is it mounted"):
        await engine.audit()


async def test_an_inbox_or_a_used_shelf_that_does_not_exist_is_an_error(inbox, db, tmp_path):
    engine = await worked(inbox, db, done=tmp_path / "archive")
    shutil.rmtree(tmp_path / "archive")
    with pytest.raises(FolderUnavailableError, match="archive"):
        await engine.audit()
    with pytest.raises(FolderUnavailableError, match="mistyped"):
        await engine_for(tmp_path / "mistyped", db).audit()


async def test_an_unreadable_file_is_an_error(inbox, db):
    class Unreadable(LocalFileSystem):
        def open(self, path):
            if path.endswith("held.txt"):
                raise PermissionError(path)
            return super().open(path)

    await worked(inbox, db)
    with pytest.raises(FolderUnavailableError, match=r"held\.txt"):
        await engine_for(str(inbox), db, filesystem=Unreadable()).audit(sha(*FATES))


async def test_files_on_the_move_raise_no_alarm(inbox, store):
    contents = [f"file {number}" for number in range(200)]
    for content in contents:
        drop(inbox, f"{content}.txt", content)

    async with engine_for(inbox, store) as engine:

        async def all_done():
            audit = await engine.audit(sha(*contents))
            assert audit.faults == []
            return audit.counts["done"] == len(contents)

        await eventually(all_done)


async def test_a_running_item_is_counted_as_running(inbox, db):
    started, leave = anyio.Event(), anyio.Event()

    async def wait(item):
        started.set()
        await leave.wait()

    drop(inbox, "a.txt")
    async with engine_for(inbox, db, wait) as engine:
        await started.wait()
        audit = await engine.audit()
        leave.set()
    assert counts(audit) == {"running": 1}


async def test_stored_jobs_are_audited_and_those_that_move_nothing_are_named(inbox, db, tmp_path):
    drop(inbox, "a.txt")
    async with Client(db, kinds={"obey": Kind(obey)}) as client:
        await client.define("stored", "obey", poller=Folder(inbox))
    audit = await engine_for(tmp_path, db, done=None).audit()
    assert (audit.jobs["stored"]["inbox"], audit.left_out) == (1, ["read"])


async def test_digests_may_be_bytes_or_capitals_but_not_names(inbox, db):
    engine = await worked(inbox, db)
    first, second, *rest = sha(*FATES)
    assert (await engine.audit(iter([bytes.fromhex(first), f"{second.upper()}\n", *rest]))).sound
    for wrong in (first, ["done.txt"], [None], 4):
        with pytest.raises(ConfigError, match="sha256"):
            await engine.audit(wrong)


def test_the_blocking_engine_audits_too(inbox, db):
    drop(inbox, "a.txt", "a")
    engine = blocking.Engine([Job("read", obey, poller=Folder(inbox))], store=db)
    assert counts(engine.audit(sha("a"))) == {"inbox": 1}
