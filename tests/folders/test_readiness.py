import os
import sys
from unicodedata import normalize

import pytest
from support.documents import PDF
from support.flows import drop, files_in, nothing, problems, queued, states

from jobflow import Engine, Job, RetryPolicy
from jobflow.files.systems import LocalFileSystem
from jobflow.pollers import Companions, Folder, Immediately, Marker, Quiet, Subfolders

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of an open writer")


def read(item):
    return item.file.read_bytes().decode()


def append(inbox, content):
    """As a writer on another host does, whose open file this one cannot see."""
    [name] = queued(inbox)
    with open(inbox / ".jobflow" / name, "ab") as writer:
        writer.write(content)


@pytest.fixture
def engine_for(inbox, clock):
    def make(**options):
        job = Job("read", read, poller=Folder(inbox, **options))
        return Engine([job], store=inbox.parent / "jobflow.db", clock=clock)

    return make


async def data(engine):
    return [item.data for item in await engine.items(state="done")]


@on_linux
@pytest.mark.parametrize("ready", [Quiet(), Marker(), lambda file: True], ids=["quiet", "marker", "function"])
async def test_a_file_that_is_open_for_writing_is_neither_taken_nor_given_up_on(
    inbox, clock, engine_for, ready
):
    async with engine_for(pattern="*.csv", ready=ready) as engine:
        with open(inbox / "a.csv", "wb", buffering=0) as writer:
            writer.write(b"1,2")
            drop(inbox, "a.csv.done", "")
            await clock.advance("59m")
            assert "open for writing" in str(await engine.explain("a.csv"))
            assert await problems(engine) == ""
            await clock.advance("2m")
            assert "'a.csv' has not changed for 1h" in await problems(engine)
        await clock.advance("5s")
        assert (await data(engine), await problems(engine)) == (["1,2"], "")


async def test_a_file_that_changes_after_it_was_filed_shows_in_the_audit(inbox, engine_for):
    drop(inbox, "a.csv", "1,")
    await (engine := engine_for()).drain()
    with open(inbox / "done/a.csv", "a") as writer:
        writer.write("2")
    assert [line.detail for line in (await engine.audit()).faults] == [
        "it was changed after it was filed in done"
    ]


async def test_a_scanner_may_reopen_its_pdf_four_seconds_later(inbox, clock, engine_for):
    async with engine_for() as engine:
        for piece in (PDF, PDF[8:], PDF[8:]):
            with open(inbox / "scan.pdf", "ab") as writer:
                writer.write(piece)
            await clock.advance("4s")
        await clock.advance("2s")
        assert await data(engine) == [(PDF + PDF[8:] * 2).decode()]


async def test_recycle_bins_snapshots_and_partial_names_are_not_input(inbox, engine_for):
    for folder in ("#recycle", "@Recycle", "$Recycle.Bin", "~snapshot", "#snapshot", "lost+found", "real"):
        drop(inbox, f"{folder}/a.txt")
    for ending in ("!sync", "crswap", "_COPYING_"):
        drop(inbox, f"a.txt.{ending}")
    await engine_for(recursive=True).drain()
    assert list(files_in(inbox / "done")) == ["real/a.txt"]


async def test_a_writer_that_stalls_mid_file_is_waited_for_at_no_cost(inbox, clock):
    async with Engine([Job("read", read, poller=Folder(inbox))], store=":memory:", clock=clock) as engine:
        with open(inbox / "a.xml", "wb", buffering=0) as writer:
            writer.write(b"<a>first")
            await clock.advance("10m")
            assert (await engine.explain("a.xml")).reason == "not_ready"
            writer.write(b" second</a>")
        await clock.advance("6s")
        assert [(item.data, item.attempt) for item in await engine.items()] == [("<a>first second</a>", 1)]


async def test_a_file_that_grows_after_it_was_taken_starts_over(store, inbox, clock):
    seen = []

    def second_step(item):
        seen.append((item.data, read(item)))
        if len(seen) == 1:
            append(inbox, b" second")

    drop(inbox, "a.txt", "first")
    jobs = [
        Job("one", read, poller=Folder(inbox), then="two"),
        Job("two", second_step, retry=RetryPolicy(retries=0)),
    ]
    async with Engine(jobs, store=store, clock=clock) as engine:
        await engine.drain()
        [item] = await engine.items()
    assert seen == [("first", "first"), ("first second", "first second")]
    assert (item.state, item.attempt) == ("done", 1)
    assert files_in(inbox / "done") == {"a.txt": b"first second"}


async def test_a_file_that_grows_while_it_waits_is_not_given_to_the_handler_half_written(inbox, clock):
    job, store = Job("read", read, poller=Folder(inbox)), inbox.parent / "jobflow.db"
    drop(inbox, "a.jsonl", '{"a":0}')
    await Engine([job], store=store, clock=clock, run=[]).drain()
    append(inbox, b'{"a":')
    async with Engine([job], store=store, clock=clock) as engine:
        await engine.drain()
        assert (await engine.explain("a.jsonl")).reason == "not_ready"
        append(inbox, b"1}")
        await clock.advance("11s")
        assert [(item.data, len(item.attempts)) for item in await engine.items()] == [('{"a":0}{"a":1}', 1)]


async def test_a_handler_that_always_writes_to_its_input_fails_rather_than_loops(inbox, clock):
    def stamp(item):
        with item.file.local_path().open("ab") as stream:
            stream.write(b"!")

    drop(inbox, "a.txt")
    async with Engine([Job("stamp", stamp, poller=Folder(inbox))], store=":memory:", clock=clock) as engine:
        await clock.advance("2m")
        [item] = await engine.items()
    assert item.state == "failed"
    assert "must not write to its input" in item.error


async def test_a_file_that_never_becomes_ready_fails_after_an_hour_even_over_restarts(store, inbox, clock):
    drop(inbox, "cut.xml", "<a>")
    drop(inbox, "empty.txt", "")
    job = Job("read", nothing, poller=Folder(inbox))
    for _ in range(2):
        assert (await Engine([job], store=store, clock=clock).drain()).reasons
        await clock.advance("31m")
    async with Engine([job], store=store, clock=clock) as engine:
        await engine.drain()
        assert await states(engine) == ["failed", "failed"]
    failed = files_in(inbox / "failed")
    assert b"starts like XML but is cut short" in failed["cut.xml.reason.txt"]
    assert b"it is empty" in failed["empty.txt.reason.txt"]


async def test_a_file_waits_for_its_marker_which_cannot_announce_the_next_one(inbox, clock):
    async with Engine(
        [Job("read", read, poller=Folder(inbox, ready=Marker()))], store=":memory:", clock=clock
    ) as engine:
        drop(inbox, "a.pdf", "first")
        await clock.advance("1m")
        assert "'a.pdf.done'" in str(await engine.explain("a.pdf"))
        drop(inbox, "a.pdf.done", "")
        await clock.advance("1s")
        drop(inbox, "a.pdf", "half of the second")
        await clock.advance("1m")
        assert [item.data for item in await engine.items()] == ["first"]
    assert files_in(inbox / "done") == {"a.pdf": b"first", "a.pdf.done": b""}
    assert queued(inbox) == {}


async def test_nor_can_a_marker_that_came_just_before_its_file(inbox, engine_for):
    async with engine_for(ready=Marker()) as engine:
        drop(inbox, "a.csv.done", "", mtime=1000)
        await engine.drain()
        drop(inbox, "a.csv", "half", mtime=1001)
        await engine.drain()
        assert await data(engine) == []


@pytest.mark.parametrize("is_watched", [True, False], ids=["by the listings", "by the times"])
async def test_a_marker_that_came_before_its_file_does_not_vouch_for_it(inbox, clock, engine_for, is_watched):
    drop(inbox, "a.csv.done", "", mtime=2000)
    if not is_watched:
        drop(inbox, "a.csv", "half")
    async with engine_for(ready=Marker()) as engine:
        await clock.advance("1m")
        if is_watched:
            drop(inbox, "a.csv", "half", mtime=1000)
        await clock.advance("1m")
        assert "written again" in str(await engine.explain("a.csv"))
        drop(inbox, "a.csv", "whole")
        await clock.advance("1m")
        drop(inbox, "a.csv.done", "", mtime=3000)  # a copy may keep an old time
        await clock.advance("1s")
        assert await data(engine) == ["whole"]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.csv", {"ready": Marker()}, "'a.csv.done' did not come"),
        ("a.csv", {"batch": Companions(".csv", ".txt")}, "'a.txt' did not come"),
        ("box/a.csv", {"batch": Subfolders(), "ready": Marker()}, "'box.done' did not come"),
        ("a.pdf", {}, "does not start like"),
        ("a.csv", {"ready": lambda file: False}, "says no"),
    ],
)
async def test_a_retry_skips_no_readiness_rule(inbox, clock, engine_for, name, options, cause):
    drop(inbox, name, "text")
    async with engine_for(give_up_after="1m", **options) as engine:
        for _ in range(2):
            await clock.advance("2m")
            await engine.retry(*await engine.items(state="failed"))
        await clock.advance("2m")
        [item] = await engine.items()
    assert (item.state, cause in item.error) == ("failed", True), item.error
    assert name in files_in(inbox / "failed")


@pytest.mark.parametrize("missed_looks", [0, 1])
async def test_a_retry_accepts_a_marker_that_came_late(inbox, clock, engine_for, missed_looks):
    misses = []

    class Blinking(LocalFileSystem):
        def stat(self, path):
            return misses.pop() if misses and path.endswith("a.csv.done") else super().stat(path)

    drop(inbox, "a.csv", "whole")
    async with engine_for(ready=Marker(), filesystem=Blinking()) as engine:
        await clock.advance("2h")
        drop(inbox, "a.csv.done", "")
        misses += [None] * missed_looks
        await engine.retry(*await engine.items(state="failed"))
        await clock.advance("5s")
        assert (await data(engine), misses) == (["whole"], [])


async def test_an_outage_that_ends_just_after_a_retrys_check_fails_no_item(inbox, clock, engine_for):
    verdicts, errors = [False], []

    def rule(file):
        if errors:
            raise errors.pop()
        return verdicts[-1]

    drop(inbox, "a.csv", "whole")
    async with engine_for(ready=rule, give_up_after="1s") as engine:
        await clock.advance("1m")
        verdicts.append(True), errors.append(FileNotFoundError())
        await engine.retry(*await engine.items(state="failed"))
        await clock.advance("5s")
        assert (await data(engine), errors) == (["whole"], [])


async def test_names_that_differ_only_in_unicode_form_are_one_name(inbox, engine_for):
    stem, other = (normalize(form, "März") for form in ("NFC", "NFD"))
    for name in (f"{other}.csv", f"{stem}.txt", f"{stem}.csv.done", f"{other}.txt.done", f"done/{stem}.csv"):
        drop(inbox, name)
    async with engine_for(batch=Companions(".csv", ".txt"), ready=Marker()) as engine:
        await engine.drain()
        [item] = await engine.items()
        assert (len(item.files), (await engine.explain(f"{stem}.csv")).item_id) == (2, item.id)
    assert f"{other}.{item.id}.csv" in files_in(inbox / "done")


async def test_a_file_that_is_left_in_place_is_not_new_in_another_unicode_form(inbox, engine_for):
    first, second = (normalize(form, "März.csv") for form in ("NFD", "NFC"))
    drop(inbox, first)
    assert (await engine_for(done=None).drain()).done == 1
    os.rename(inbox / first, inbox / second)
    assert (await engine_for(done=None).drain()).done == 0


async def test_a_users_rule_decides_and_its_error_stops_no_other_file(inbox, clock):
    def has_trailer(file):
        return file.read_bytes().decode("ascii").endswith("END")

    for name, content in {"whole": b"1 END", "part": b"1", "binary": b"\xff"}.items():
        drop(inbox, name, content)
    job = Job("read", nothing, poller=Folder(inbox, ready=has_trailer))
    summary = await Engine([job], store=":memory:", clock=clock).drain()
    assert list(files_in(inbox / "done")) == ["whole"]
    reasons = {reason.subject: reason.sentence for reason in summary.reasons}
    assert "has_trailer says no" in reasons["part"]
    assert "UnicodeDecodeError" in reasons["binary"]


@pytest.mark.parametrize(("rule", "seconds"), [(Immediately(), 0), (Quiet(), 5), (Quiet("5m"), 300)])
async def test_a_drain_waits_one_quiet_time(inbox, clock, rule, seconds):
    drop(inbox, "a.txt")
    summary = await Engine(
        [Job("read", nothing, poller=Folder(inbox, ready=rule))], store=":memory:", clock=clock
    ).drain()
    assert (summary.done, clock.monotonic()) == (1, seconds)
