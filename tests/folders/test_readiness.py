import io
import json
import zipfile

import pytest
from support.flows import drop, files_in, nothing, queued, states

from jobflow import Engine, Job, RetryPolicy
from jobflow.pollers import Folder, Immediately, Marker, Quiet


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


XML = '<?xml version="1.0" encoding="{}"?><R nr="ä"><![CDATA[x]]><!-- c --><Größe>1</Größe></R>'
PDF = b"%PDF-1.7\n1 0 obj\n<<>>\nendobj\ntrailer\n<<>>\n%%EOF"
WHOLE = {
    "pdf": PDF,
    "zip": zipped(inner=zipped(a="a"), b="b"),
    "xml": XML.format("UTF-8").encode(),
    "xml with a mark": XML.format("UTF-8").encode("utf-8-sig"),
    "xml in latin-1": XML.format("ISO-8859-1").encode("latin-1"),
    "xml in utf-16": XML.format("UTF-16").encode("utf-16"),
    "bare xml": b"\r\n<a><b/></a>",
    "json": json.dumps({"a": ['}]"\\', 1.5e-3, None, True], "\u00e4": {}}, ensure_ascii=False).encode(),
}


def read(item):
    return item.file.read_bytes().decode()


@pytest.mark.parametrize("kind", WHOLE)
async def test_only_the_whole_of_a_file_that_shows_its_cuts_is_taken(inbox, clock, kind):
    content = WHOLE[kind]
    for length in [0, *range(4, len(content) + 1)]:
        drop(inbox, f"{length}.dat", content[:length])
    summary = await Engine(
        [Job("read", nothing, poller=Folder(inbox))], store=":memory:", clock=clock
    ).drain()
    assert list(files_in(inbox / "done").values()) == [content]
    assert {reason.reason for reason in summary.reasons} == {"not_ready"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mismatched.xml", "<a></b>"),
        ("page.dat", "<!DOCTYPE html><p>hello"),
        ("chat.txt", "<ops> it works"),
        ("app.log", '[INFO] said "hi'),
        ("letter.rtf", r"{\rtf1 hello"),
        ("lines.jsonl", '{"a": 1}\n{"a": 2}\n'),
        ("spaced.pdf", PDF + b"\r\n\0\0"),
    ],
)
async def test_what_only_resembles_a_cut_file_is_the_handlers_business(inbox, clock, name, content):
    drop(inbox, name, content)
    await Engine([Job("read", nothing, poller=Folder(inbox))], store=":memory:", clock=clock).drain()
    assert list(files_in(inbox / "done")) == [name]


async def test_a_pdf_with_bytes_after_its_end_is_taken_after_a_longer_quiet_time(inbox, clock):
    drop(inbox, "a.pdf", PDF + b"\nproducer's note")
    async with Engine([Job("read", nothing, poller=Folder(inbox))], store=":memory:", clock=clock) as engine:
        await clock.advance("29s")
        assert await states(engine) == []
        await clock.advance("2s")
        assert await states(engine) == ["done"]


async def test_a_writer_that_stalls_mid_file_is_waited_for_at_no_cost(inbox, clock):
    async with Engine([Job("read", read, poller=Folder(inbox))], store=":memory:", clock=clock) as engine:
        with open(inbox / "a.xml", "wb", buffering=0) as writer:
            writer.write(b"<a>first")
            await clock.advance("10m")
            assert "cut short" in str(await engine.explain("a.xml"))
            writer.write(b" second</a>")
        await clock.advance("3s")
        assert [(item.data, item.attempt) for item in await engine.items()] == [("<a>first second</a>", 1)]


async def test_a_file_that_grows_after_it_was_taken_starts_over(store, inbox, clock):
    seen = []
    with open(inbox / "a.txt", "wb", buffering=0) as writer:
        writer.write(b"first")

        def second_step(item):
            seen.append((item.data, read(item)))
            if len(seen) == 1:
                writer.write(b" second")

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
    with open(inbox / "a.jsonl", "wb", buffering=0) as writer:
        writer.write(b"{}")
        await Engine([job], store=store, clock=clock, run=[]).drain()
        writer.write(b'{"a":')
        async with Engine([job], store=store, clock=clock) as engine:
            await engine.drain()
            assert (await engine.explain("a.jsonl")).reason == "not_ready"
            writer.write(b"1}")
            await clock.advance("5s")
            assert [(item.data, len(item.attempts)) for item in await engine.items()] == [('{}{"a":1}', 1)]


async def test_a_handler_that_always_writes_to_its_input_fails_rather_than_loops(inbox, clock):
    def stamp(item):
        with item.file.local_path().open("ab") as stream:
            stream.write(b"!")

    drop(inbox, "a.txt")
    async with Engine([Job("stamp", stamp, poller=Folder(inbox))], store=":memory:", clock=clock) as engine:
        await clock.advance("1m")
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


@pytest.mark.parametrize(("rule", "seconds"), [(Immediately(), 0), (Quiet(), 2), (Quiet("5m"), 300)])
async def test_a_drain_waits_one_quiet_time(inbox, clock, rule, seconds):
    drop(inbox, "a.txt")
    summary = await Engine(
        [Job("read", nothing, poller=Folder(inbox, ready=rule))], store=":memory:", clock=clock
    ).drain()
    assert (summary.done, clock.monotonic()) == (1, seconds)
