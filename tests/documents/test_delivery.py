"""`Deliver`. The fault simulator and the kill tests have its crashes."""

import io
import os
import shutil
import threading
from datetime import timedelta

import pytest
from support.flows import drop, files_in, states

from jobflow import ConfigError, Deliver, Engine, Job, RetryPolicy, load_jobs
from jobflow.files.systems import LocalFileSystem
from jobflow.stores import SQLiteStore


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def deliver(clock):
    """Sends one item through a job, and gives it as it ended."""

    async def run(handler, data=None, files=None, **options):
        job = handler if isinstance(handler, Job) else Job("deliver", handler, retry=RetryPolicy(retries=0))
        async with Engine([job], store=":memory:", clock=clock) as engine:
            item = await engine.submit(job, data, files=files or {"a.pdf": b"scan"}, **options)
            await engine.drain()
            return await engine.item(item)

    return run


async def test_inputs_and_outputs_that_match_are_delivered_with_their_markers(out):
    jobs = [
        Job("read", lambda item: item.output("a.TXT").write_text("text"), then="deliver"),
        Job("deliver", Deliver(out, "*.pdf, *.txt", marker=".ok")),
    ]
    async with Engine(jobs, store=":memory:") as engine:
        await engine.submit("read", files={"a.pdf": b"scan", "a.xml": b"<a/>"})
        await engine.drain()
    assert files_in(out) == {"a.pdf": b"scan", "a.TXT": b"text", "a.pdf.ok": b"", "a.TXT.ok": b""}
    assert len(list(out.iterdir())) == 4


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("{created:%Y/%m}/{data[number]}{suffix}", {"number": "4/2030"}, "2030/01/4_2030.pdf"),
        ("{tags[supplier]}/{stem}-{data[n]:04d}{suffix}", {"n": 7}, "Müller/a-0007.pdf"),
        ("{data[folder]}/{name}", {"folder": ".."}, "_/a.pdf"),
        ("{data[number]}", {"number": ".hidden"}, "_.hidden"),
        ("{data[lines][0]}", {"lines": ["{id}"]}, "{id}"),
        (lambda item, file: f"../{item.data}/{file.name}", "x", "_/x/a.pdf"),
    ],
)
async def test_a_field_is_one_harmless_part_of_a_name(deliver, out, name, data, expected):
    await deliver(Deliver(out, name=name), data, tags={"supplier": "Müller"})
    assert files_in(out) == {expected: b"scan"}


@pytest.mark.parametrize("data", [None, {}, {"number": None}, {"number": ""}])
async def test_a_missing_field_fails_the_item_at_once_with_its_name(deliver, out, data):
    item = await deliver(Job("deliver", Deliver(out, name="{data[number]}")), data)
    assert (item.state, "data[number]" in item.error, files_in(out)) == ("failed", True, {})


@pytest.mark.parametrize("name", ["{nmae}", "{data.__class__}", "{name!r}", "{", "../{name}", "/{name}", ""])
def test_a_bad_template_is_refused_at_once(out, name):
    with pytest.raises(ConfigError, match="The fields are"):
        Deliver(out, name=name)


async def test_nothing_is_replaced_and_an_items_files_keep_one_stem(deliver, out):
    drop(out, "a.pdf", "theirs")
    item = await deliver(Deliver(out), files={"a.pdf": b"scan", "a.txt": b"text"})
    delivered = files_in(out)
    assert delivered.pop("a.pdf") == b"theirs"
    [stem] = {name[:-4] for name in delivered}
    assert (item.id in stem, sorted(delivered.values())) == (True, [b"scan", b"text"])


@pytest.mark.parametrize("taken", ["a.pdf", "a.txt"])
async def test_nor_do_they_part_if_a_name_is_taken_after_it_was_chosen(out, clock, taken):
    class Slow(SQLiteStore):
        async def update(self, records, now):
            drop(out, taken, "theirs")
            return await super().update(records, now)

    async with Engine([Job("deliver", Deliver(out))], store=Slow(":memory:"), clock=clock) as engine:
        item = await engine.submit("deliver", files={"a.pdf": b"scan", "a.txt": b"text"})
        await engine.drain()
    assert files_in(out) == {taken: b"theirs", f"a.{item.id}.pdf": b"scan", f"a.{item.id}.txt": b"text"}


async def test_two_jobs_that_deliver_to_one_folder_at_once_do_not_collide(out):
    both = threading.Barrier(2)

    class Replacing(LocalFileSystem):
        def publish(self, source, target):
            raise io.UnsupportedOperation

        def move(self, source, target, expected=None):
            both.wait(30)
            super().move(source, target)

    jobs = [Job(name, Deliver(str(out), sole_writer=True, filesystem=Replacing())) for name in "xy"]
    async with Engine(jobs, store=":memory:") as engine:
        for name in "xy":
            await engine.submit(name, files={"a.pdf": name.encode()})
        await engine.drain()
    assert sorted(files_in(out).values()) == [b"x", b"y"]


@pytest.mark.parametrize("refusal", [FileExistsError, io.UnsupportedOperation])
async def test_a_name_that_is_refused_only_for_a_moment_is_tried_again(out, clock, refusal):
    errors = [refusal()]

    class Crowded(LocalFileSystem):
        def publish(self, source, target):
            if target.endswith("a.txt") and errors:
                raise errors.pop()
            super().publish(source, target)

    job = Job("deliver", Deliver(str(out), filesystem=Crowded()))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.submit(job, files={"a.pdf": b"scan", "a.txt": b"text"})
        await engine.drain(retries=True)
    assert files_in(out) == {"a.pdf": b"scan", "a.txt": b"text"}


async def test_a_name_that_is_taken_halfway_is_an_error_until_an_operator_retries(out, clock):
    class Crowded(LocalFileSystem):
        def publish(self, source, target):
            super().publish(source, target)
            if target.endswith("a.pdf"):
                drop(out, "a.txt", "theirs")

    job = Job("deliver", Deliver(str(out), marker=".ok", filesystem=Crowded()))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        item = await engine.submit(job, files={"a.pdf": b"scan", "a.txt": b"text"})
        await engine.drain(retries=True)
        assert "A file is in the way" in (await engine.item(item)).error
        assert await states(engine) == ["failed"]
        assert sorted(os.listdir(out)) == [".jobflow-delivery", "a.pdf", "a.txt"]
        await engine.retry(item)
        await engine.drain()
    ours = {"a.pdf": b"scan", f"a.{item.id}.txt": b"text"}
    assert files_in(out) == {"a.txt": b"theirs", **ours, **{f"{name}.ok": b"" for name in ours}}


@pytest.mark.parametrize("is_cut_off", [False, True])
async def test_where_a_rename_may_replace_a_file_the_names_hold_the_items_id(out, clock, is_cut_off):
    errors, endings = [ConnectionError("cut off")] * is_cut_off, ["pdf", "txt", "pdf.xml", "ocr.txt"]

    class Replacing(LocalFileSystem):
        def publish(self, source, target):
            raise errors.pop() if errors else io.UnsupportedOperation

        def move(self, source, target, expected=None):
            drop(out, "a.txt", "theirs")
            super().move(source, target)

    job = Job("deliver", Deliver(str(out), filesystem=Replacing()))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        item = await engine.submit(job, files={f"a.{ending}": b"ours" for ending in endings})
        await engine.drain(retries=True)
    assert files_in(out) == {"a.txt": b"theirs", **{f"a.{item.id}.{ending}": b"ours" for ending in endings}}


@pytest.mark.parametrize("marker", [None, ".ok"])
@pytest.mark.parametrize("move", [os.rename, os.link])
async def test_a_file_that_an_earlier_attempt_delivered_keeps_its_name(out, clock, move, marker):
    class Torn(LocalFileSystem):
        """As after a power cut that kept the second rename and not the first."""

        def publish(self, source, target):
            if (out / "a.txt").exists():
                return super().publish(source, target)
            move(source[:-1] + "1", target.replace("a.pdf", "a.txt"))
            raise ConnectionError("cut off")

    job = Job("deliver", Deliver(str(out), marker=marker, filesystem=Torn()))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.submit(job, files={"a.pdf": b"scan", "a.txt": b"text"})
        await engine.drain(retries=True)
    markers = {"a.pdf.ok": b"", "a.txt.ok": b""} if marker else {}
    assert files_in(out) == {"a.pdf": b"scan", "a.txt": b"text", **markers}


@pytest.mark.parametrize("is_copy", [False, True])
async def test_drafts_go_after_their_record_but_another_stores_stay(out, tmp_path, clock, is_copy):
    errors = [ConnectionError("cut off")] * 2

    class Faltering(LocalFileSystem):
        def publish(self, source, target):
            if errors:
                raise errors.pop()
            super().publish(source, target)

    job = Job("deliver", Deliver(str(out), filesystem=Faltering()))
    if is_copy:
        async with Engine([job], store=tmp_path / "theirs", clock=clock):
            pass
        shutil.copy(tmp_path / "theirs", tmp_path / "ours")
    theirs, ours = (Engine([job], store=tmp_path / name, clock=clock) for name in ("theirs", "ours"))
    for engine, content in ((theirs, b"waiting"), (ours, b"cancelled")):
        item = await engine.submit(job, files={"a": content})
        await engine.drain()
    await ours.cancel(item)
    await ours.drain()
    assert sorted(files_in(out).values()) == [b"cancelled", b"waiting"]

    await clock.jump(clock.now() + timedelta(days=31))
    await ours.drain()
    await ours.submit(job, files={"b": b"later"})
    await ours.drain()
    await theirs.drain()
    assert files_in(out) == {"a": b"waiting", "b": b"later"}


async def test_if_the_receiver_removes_the_drafts_only_an_operators_retry_delivers_anew(out, clock):
    to_remove = [out / ".jobflow-delivery"]

    class Swept(LocalFileSystem):
        def publish(self, source, target):
            if to_remove:
                shutil.rmtree(to_remove.pop())
            super().publish(source, target)

    job = Job("deliver", Deliver(str(out), filesystem=Swept()), retry=RetryPolicy(retries=2))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        item = await engine.submit(job, files={"a.pdf": b"scan"})
        await engine.drain(retries=True)
        item = await engine.item(item)
        assert (item.state, files_in(out)) == ("failed", {})
        assert "may not have been delivered" in item.error
        await engine.retry(item)
        await engine.drain()
        assert (await states(engine), files_in(out)) == (["done"], {"a.pdf": b"scan"})


async def test_files_that_the_template_gives_one_name_are_numbered(deliver, out):
    await deliver(Deliver(out, name="scan{suffix}"), files={"a.pdf": b"1", "b.pdf": b"2"})
    assert files_in(out) == {"scan.pdf": b"1", "scan (2).pdf": b"2"}


async def test_an_outage_is_retried(out, clock):
    blocker = drop(out.parent, out.name)
    async with Engine([Job("deliver", Deliver(out))], store=":memory:", clock=clock) as engine:
        await engine.submit("deliver", files={"a": b"1"})
        await engine.drain()
        assert await states(engine) == ["waiting"]
        blocker.unlink()
        await engine.drain(retries=True)
    assert files_in(out) == {"a": b"1"}


async def test_nothing_is_delivered_into_a_bare_mount_point(out, other_device, clock):
    out.symlink_to(other_device)
    async with Engine([Job("deliver", Deliver(out))], store=":memory:", clock=clock) as engine:
        await engine.submit("deliver", files={"a": b"1"})
        await engine.drain()
        out.unlink()
        out.mkdir()
        item = await engine.submit("deliver", files={"b": b"2"})
        await engine.drain()
        assert ("is not mounted" in (await engine.item(item)).error, files_in(out)) == (True, {})
        (out / ".jobflow-delivery").mkdir()
        await engine.drain(retries=True)
    assert (files_in(other_device), files_in(out)) == ({"a": b"1"}, {"b": b"2"})


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("sole_writer", [False, True])
async def test_it_delivers_to_a_server(server, anyio_backend, sole_writer):
    server.put("in/a.pdf", b"theirs")
    options = {"marker": ".ok", "sole_writer": sole_writer, "storage_options": server.storage_options}
    handler = Deliver(f"{server.url}/in", name="{data}.pdf", **options)
    async with Engine([Job("deliver", handler, concurrency=2)], store=":memory:") as engine:
        taken = await engine.submit("deliver", "a", files={"scan": b"1"})
        free = await engine.submit("deliver", "b", files={"scan": b"2"})
        assert (await engine.drain()).done == 2
    may_replace = server.url.startswith("ftp") and not sole_writer
    delivered = {f"a.{taken.id}.pdf": b"1", f"b.{free.id}.pdf" if may_replace else "b.pdf": b"2"}
    expected = {"a.pdf": b"theirs", **delivered, **{f"{name}.ok": b"" for name in delivered}}
    assert server.files() == {f"in/{name}": content for name, content in expected.items()}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("sole_writer", [False, True])
async def test_items_that_deliver_to_one_name_at_once_all_arrive(ftp_server, anyio_backend, sole_writer):
    handler = Deliver(ftp_server.url, sole_writer=sole_writer, storage_options=ftp_server.storage_options)
    async with Engine([Job("deliver", handler, concurrency=4)], store=":memory:") as engine:
        await engine.set_state("deliver", "hold")
        for number in range(24):
            await engine.submit("deliver", files={str(number // 4): b"%d" % (number // 2)})
        await engine.set_state("deliver", "active")
        assert (await engine.drain()).done == 24
    assert sorted(map(int, ftp_server.files().values())) == [number // 2 for number in range(24)]
    assert ("0" in ftp_server.files()) == sole_writer


async def test_a_handler_may_deliver_to_several_places(deliver, out):
    async def both(item):
        for place in ("erp", "archive"):
            await Deliver(out / place)(item)

    await deliver(both)
    assert set(files_in(out)) == {"erp/a.pdf", "archive/a.pdf"}


async def test_it_is_a_kind_in_toml(deliver, tmp_path, out):
    text = '[jobs.deliver]\nkind = "deliver"\nconfig = { location = "out", name = "{created:%Y}/{name}" }'
    [job] = load_jobs(drop(tmp_path, "jobs.toml", text))
    await deliver(job)
    assert files_in(out) == {"2030/a.pdf": b"scan"}


def test_a_marker_that_is_no_ending_is_refused_by_its_own_name():
    with pytest.raises(ConfigError, match="marker='' is not allowed"):
        Deliver("erp", marker="")
