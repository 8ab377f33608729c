import logging
import os
import shutil
import threading
import time

import anyio
import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.documents import PDF
from support.flows import drop, eventually, files_in, forever, nothing, problems, queued, states

from jobflow import Client, ConfigError, Engine, Fail, Job, RetryPolicy, check
from jobflow.files.systems import LocalFileSystem
from jobflow.pollers import Folder, Immediately

NOW = {"ready": Immediately()}


async def run(poller, clock, handler=None, **settings):
    """Drain one job, and give the files that its handler saw."""
    seen = []
    job = Job(
        "read", handler or (lambda item: seen.append(item.file.relative_path)), poller=poller, **settings
    )
    await Engine([job], store=":memory:", clock=clock).drain()
    return seen


def reject(item):
    raise Fail("no invoice number")


async def test_a_file_goes_through_the_handler_into_done(store, inbox, clock):
    def read(item):
        with item.file.open() as stream:
            return [item.file.name, stream.read().decode(), item.file.local_path().read_text()]

    drop(inbox, "a.xml", "<a/>")
    drop(inbox, "notes.txt")
    async with Engine([Job("read", read, poller=Folder(inbox, "*.xml"))], store=store, clock=clock) as engine:
        await engine.drain()
        [item] = await engine.items()
        assert item.data == ["a.xml", "<a/>", "<a/>"]
        assert item.file.read_bytes() == b"<a/>"
    assert files_in(inbox / "done") == {"a.xml": b"<a/>"}
    assert sorted(os.listdir(inbox)) == [".jobflow", "done", "notes.txt"]
    assert os.listdir(inbox / ".jobflow" / "read") == []

    async with Client(store) as client:
        [item] = await client.items()
    assert (item.file.name, item.file.read_bytes()) == ("a.xml", b"<a/>")


async def test_an_injected_fsspec_filesystem_works_the_same(tmp_path, clock):
    memory, root, copies = fsspec.filesystem("memory"), f"/{tmp_path.name}", []
    for name in ("scan[1].pdf", "scan1.pdf", "bad.pdf", "sub/what?.pdf"):
        memory.pipe_file(f"{root}/{name}", PDF + name.encode() + PDF)

    def read(item):
        copies.append(item.file.local_path())
        assert copies[-1].read_bytes() == PDF + item.file.relative_path.encode() + PDF
        if item.file.name == "bad.pdf":
            reject(item)

    await run(Folder(root, "*.pdf", recursive=True, filesystem=memory), clock, read)
    found = {name.removeprefix(root + "/") for name in memory.find(root)}
    assert found == {
        *(".jobflow/folder-id", "done/scan[1].pdf", "done/scan1.pdf", "done/sub/what?.pdf"),
        *("failed/bad.pdf", "failed/bad.pdf.reason.txt"),
    }
    assert memory.cat_file(f"{root}/done/scan[1].pdf") == PDF + b"scan[1].pdf" + PDF
    assert [copy.exists() for copy in copies] == [False] * 4


@pytest.mark.parametrize(
    ("pattern", "options", "expected"),
    [
        ("*.xml, ?.pdf", {}, ["a,b.xml", "a.pdf", "a.xml"]),
        (["a,b.*", "scan[1].*"], {}, ["a,b.xml", "scan[1].pdf"]),
        ("*.xml", {"ignore_case": True}, ["B.XML", "a,b.xml", "a.xml"]),
        ("\u00e4*", {}, ["a\u0308.txt"]),
    ],
)
async def test_patterns_know_only_star_and_question_mark(inbox, clock, pattern, options, expected):
    for name in ("a.xml", "B.XML", "a,b.xml", "a.pdf", "scan1.pdf", "scan[1].pdf", "a\u0308.txt"):
        drop(inbox, name)
    assert await run(Folder(inbox, pattern, order="name", **options), clock) == expected


async def test_a_file_that_matches_only_in_another_case_is_logged_once_and_counted(inbox, clock, caplog):
    drop(inbox, "A.XML")
    async with Engine(
        [Job("read", nothing, poller=Folder(inbox, "*.xml"))], store=":memory:", clock=clock
    ) as engine:
        await clock.advance("10s")
        assert (await engine.status()).jobs["read"].intake.other_case == 1
    assert [record.levelno for record in caplog.records if "A.XML" in record.getMessage()] == [
        logging.WARNING
    ]


async def test_hidden_and_temporary_files_and_our_own_folders_are_never_input(inbox, clock):
    ignored = [".hidden", "a.PART", "a.Tmp", "a.pdf.crdownload", "~$a.docx", "THUMBS.DB", ".git/config"]
    for name in [*ignored, "done/old.pdf", "failed/old.pdf", "sub/done/deep.pdf", "a.pdf"]:
        drop(inbox, name)
    assert await run(Folder(inbox, recursive=True, order="name"), clock) == ["a.pdf", "sub/done/deep.pdf"]
    assert set(files_in(inbox / "done")) == {"old.pdf", "a.pdf", "sub/done/deep.pdf"}


async def test_a_recursive_job_leaves_the_done_folder_of_its_neighbour_alone(inbox, clock):
    drop(inbox, "archive/a.xml")
    jobs = [
        Job("xml", nothing, poller=Folder(inbox, "*.xml", recursive=True)),
        Job("pdf", nothing, poller=Folder(inbox, "*.pdf", done="archive")),
    ]
    assert (await Engine(jobs, store=":memory:", clock=clock).drain()).done == 0


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize(
    ("order", "expected"),
    [("oldest", "cbdea"), ("newest", "abdec"), ("name", "abcde"), ("name descending", "edcba")],
)
async def test_files_run_in_order_and_equal_times_fall_back_to_name(inbox, clock, order, expected, limit):
    for name, mtime in zip("edcba", (200, 200, 100, 200, 300), strict=True):
        drop(inbox, name, mtime=mtime)
    assert await run(Folder(inbox, order=order, max_per_poll=limit), clock) == list(expected)


async def test_max_per_poll_paces_the_taking(inbox, clock):
    for number in range(10):
        drop(inbox, f"{number}.txt")
    job = Job("read", nothing, poller=Folder(inbox, max_per_poll=3, **NOW), poll_interval="1m")
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await clock.advance("1m")
        assert len(await engine.items()) == 6
        assert (await engine.status()).jobs["read"].intake.queued == 4


async def test_a_backlog_too_large_to_list_each_time_is_still_taken_whole_and_in_order(inbox, clock):
    names = [f"{number:04}.txt" for number in range(1200)]
    for name in names:
        drop(inbox, name)
    assert await run(Folder(inbox, order="name", max_per_poll=150), clock) == names


async def test_folders_run_in_parallel(tmp_path, clock):
    jobs = [Job(name, forever, poller=Folder(drop(tmp_path / name, "a").parent, **NOW)) for name in "xy"]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        await clock.advance()
        assert await states(engine) == ["running", "running"]


def overlap(first, second, **options):
    jobs = [
        Job("a", nothing, poller=Folder("in", first, ignore=[])),
        Job("b", nothing, poller=Folder("in", second, ignore=[], **options)),
    ]
    return [fault.message for fault in check(jobs)]


async def test_overlapping_jobs_are_refused_at_start_with_a_name_that_both_match(inbox):
    jobs = [
        Job("first", nothing, poller=Folder(inbox, "a*")),
        Job("second", nothing, poller=Folder(inbox, "*b")),
    ]
    with pytest.raises(ConfigError, match="file named 'ab'"):
        await Engine(jobs, store=":memory:").drain()
    assert not overlap("*.xml", "*.XML")
    assert "'a.xml'" in overlap("*.xml", "*.XML", ignore_case=True)[0]


@given(*[st.text("ab*?", min_size=1, max_size=4)] * 2)
def test_overlap_is_decided_exactly(first, second):
    from fnmatch import fnmatchcase
    from itertools import product

    names = ("".join(letters) for length in range(1, 9) for letters in product("ab", repeat=length))
    messages = overlap(first, second)
    assert bool(messages) == any(fnmatchcase(name, first) and fnmatchcase(name, second) for name in names)
    for message in messages:
        name = message.partition("named '")[2].partition("'")[0]
        assert fnmatchcase(name, first)
        assert fnmatchcase(name, second)


ODD_NAMES = [
    "scan[1].pdf",
    "scan1.pdf",
    " two  spaces",
    "\u8acb\u6c42\u66f8.pdf",
    "-rf",
]
ODD_NAMES += ["x" * 251 + ".pdf", "x" * 250 + "y.pdf", "\u00e4" * 127]
if os.name != "nt":  # where no file has such a name
    ODD_NAMES += ["what?.pdf", "space ", "line\nbreak", os.fsdecode(b"latin-\xe4.pdf")]


@pytest.mark.parametrize(("handler", "shelf"), [(nothing, "done"), (reject, "failed")])
async def test_names_are_literal_and_a_reused_name_replaces_nothing(store, inbox, clock, handler, shelf):
    job = Job("read", handler, poller=Folder(inbox, **NOW), concurrency=4)
    async with Engine([job], store=store, clock=clock) as engine:
        for round_ in "12":
            for number, name in enumerate(ODD_NAMES):
                drop(inbox, name, f"file {round_} {number}")
            await engine.drain()
        assert sorted(item.file.name for item in await engine.items()) == sorted(ODD_NAMES * 2)

    filed = files_in(inbox / shelf)
    assert [filed[name] for name in ODD_NAMES] == [f"file 1 {n}".encode() for n in range(len(ODD_NAMES))]
    assert len({content for content in filed.values() if content.startswith(b"file")}) == 2 * len(ODD_NAMES)
    assert len(filed) == (2 if shelf == "done" else 4) * len(ODD_NAMES)
    assert queued(inbox) == {}


async def test_a_scanner_that_reuses_a_name_cannot_replace_waiting_work(inbox, clock):
    job = Job("read", nothing, poller=Folder(inbox))
    store = inbox.parent / "jobflow.db"
    async with Engine([job], store=store, clock=clock, run=[]):
        for page in ("one", "two", "three"):
            drop(inbox, "scan.txt", page)
            await clock.advance("6s")
    await Engine([job], store=store, clock=clock).drain()
    assert sorted(files_in(inbox / "done").values()) == [b"one", b"three", b"two"]


async def test_a_failed_file_gets_a_readable_reason(inbox, clock):
    drop(inbox, "sub/a.xml", "<a/>")
    await run(Folder(inbox, recursive=True), clock, lambda item: 1 / 0, retry=RetryPolicy(retries=1, delay=0))
    failed = files_in(inbox / "failed")
    reason = failed.pop("sub/a.xml.reason.txt").decode()
    assert failed == {"sub/a.xml": b"<a/>"}
    assert reason.startswith("ZeroDivisionError: division by zero\n")
    assert reason.count("Traceback") == 2


async def test_links_and_fifos_are_left_alone_and_stop_nothing(inbox, tmp_path, clock):
    secret = drop(tmp_path / "private", "secret.txt")
    (inbox / "link.txt").symlink_to(secret)
    (inbox / "outside").symlink_to(secret.parent)
    (inbox / "loop").symlink_to(inbox / "loop")
    (inbox / "back").symlink_to(inbox)
    os.mkfifo(inbox / "pipe.txt")
    drop(inbox, "plain.txt")
    job = Job("read", nothing, poller=Folder(inbox, recursive=True))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.drain()
        assert (await engine.status()).jobs["read"].intake.blocked == 5
    assert list(files_in(inbox / "done")) == ["plain.txt"]
    assert secret.exists()


async def test_a_missing_folder_is_reported_by_name_and_picked_up_when_it_appears(tmp_path, clock):
    job = Job("read", nothing, poller=Folder(tmp_path / "later"))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.submit(job)
        summary = await engine.drain()
        assert summary.done == 1
        assert (tmp_path / "later").as_posix() in summary.problems[0].message
        assert not (tmp_path / "later").exists()

        drop(tmp_path / "later", "a.txt")
        await clock.advance("6s")
        assert list(files_in(tmp_path / "later" / "done")) == ["a.txt"]
        assert await problems(engine) == ""


async def test_a_known_folder_without_its_marker_is_an_outage(store, inbox, tmp_path, clock):
    drop(inbox, "a.txt")
    job = Job("read", lambda item: len(item.file.read_bytes()), poller=Folder(inbox))
    await Engine([job], store=store, clock=clock, run=[]).drain()
    inbox.rename(tmp_path / "unmounted")
    drop(inbox, "under the mount point.txt")

    async with Engine([job], store=store, clock=clock) as engine:
        await engine.drain()
        assert "dropped mount" in await problems(engine)
        assert [(item.state, item.history) for item in await engine.items()] == [("waiting", ())]
        assert os.listdir(inbox) == ["under the mount point.txt"]

        shutil.rmtree(inbox)
        (tmp_path / "unmounted").rename(inbox)
        await engine.drain()
        assert (await states(engine), await problems(engine)) == (["done"], "")


async def test_a_folder_that_was_replaced_on_purpose_is_accepted_with_an_empty_marker(inbox, clock):
    async with Engine([Job("read", nothing, poller=Folder(inbox))], store=":memory:", clock=clock) as engine:
        await engine.drain()
        shutil.rmtree(inbox)
        drop(inbox, "a.txt")
        assert (await engine.drain()).done == 0
        drop(inbox, ".jobflow/folder-id", "")
        assert (await engine.drain()).done == 1


async def test_a_mount_that_drops_under_a_handler_costs_no_attempt(inbox, tmp_path, clock):
    attempts = []

    def read(item):
        attempts.append(item.attempt)
        if len(attempts) == 1:
            inbox.rename(tmp_path / "away")
        item.file.read_bytes()

    drop(inbox, "a.txt")
    job = Job("read", read, poller=Folder(inbox), retry=RetryPolicy(retries=0))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await clock.advance("1m")
        (tmp_path / "away").rename(inbox)
        await clock.advance("1m")
        assert (attempts, await states(engine)) == ([1, 1], ["done"])


async def test_a_copy_that_keeps_a_year_old_mtime_still_has_to_be_quiet(inbox, clock):
    last_year = time.time() - 365 * 86_400
    job = Job("read", lambda item: item.file.read_bytes().decode(), poller=Folder(inbox))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        for written in ("a", "ab", "abc"):
            drop(inbox, "old.txt", written, mtime=last_year)
            await clock.advance("1.5s")
            assert await engine.items() == []
        await clock.advance("4.5s")
        assert [item.data for item in await engine.items()] == ["abc"]


async def test_a_mount_that_stalls_while_idle_delays_no_other_folder(tmp_path):
    stalled, over = threading.Event(), threading.Event()

    class Mount(LocalFileSystem):
        def list(self, folder):
            if stalled.is_set():
                over.wait(60)
            return super().list(folder)

    folders = [drop(tmp_path / name, "first").parent for name in ("stalling", "sound")]
    jobs = [
        Job("stalling", nothing, poller=Folder(folders[0], filesystem=Mount(), watch=False, **NOW)),
        Job("sound", nothing, poller=Folder(folders[1], watch=False, **NOW)),
    ]
    async with Engine(jobs, store=":memory:", poll_interval=0.05) as engine:
        await engine.drain()
        await anyio.sleep(0.2)  # for both to fall idle
        stalled.set()
        drop(folders[1], "second")

        async def taken():
            return (folders[1] / "done" / "second").exists()

        await eventually(taken, seconds=10)
        over.set()
