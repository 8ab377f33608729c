"""The files that a step makes."""

import anyio
import fsspec
import pytest
from support import heavy
from support.flows import drop, eventually, filed_in, files_in, states

from jobflow import ConfigError, Engine, Fail, Job, RetryPolicy
from jobflow.pollers import Folder, Immediately

NOW = {"ready": Immediately()}


def outputs(item):
    return {name: file.read_bytes().decode() for name, file in item.outputs.items()}


@pytest.mark.parametrize("run_in", ["thread", "process"])
@pytest.mark.parametrize("source", ["local", "remote", "in place", "submitted"])
async def test_outputs_reach_a_later_step_on_another_station(tmp_path, inbox, source, run_in):
    memory, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    pollers = {
        "local": Folder(inbox, **NOW),
        "remote": Folder(root, filesystem=memory, **NOW),
        "in place": Folder(inbox, "a", done=None, **NOW),
    }
    drop(inbox, "a", "scan")
    memory.pipe_file(f"{root}/a", b"scan")
    jobs = [
        Job("convert", heavy.convert, poller=pollers.get(source), then="read", run_in=run_in),
        Job("read", heavy.read_outputs, run_in=run_in),
    ]
    async with Engine(jobs, store=tmp_path / "db", run=["convert"]) as engine:
        if source == "submitted":
            await engine.submit("convert", files={"a": b"scan"})
        await engine.drain()
    async with Engine(jobs, store=tmp_path / "db", run=["read"]) as engine:
        await engine.drain()
        [item] = await engine.items()
        assert item.data == {"inputs": ["a"], "a.txt": "SCAN", "pages/1": "page"}
        assert (outputs(item), (await engine.audit()).faults) == ({"a.txt": "SCAN"}, [])


async def test_a_later_output_replaces_an_earlier_one_and_none_replaces_an_input(inbox):
    def write(item):
        item.output("a.pdf").write_text(item.job)
        item.file.local_path().with_name("beside").write_text(item.job)

    drop(inbox, "a.pdf", "scan")
    jobs = [Job("first", write, poller=Folder(inbox, **NOW), then="second"), Job("second", write)]
    async with Engine(jobs, store=":memory:") as engine:
        await engine.drain()
        [item] = await engine.items()
        assert outputs(item) == {"a.pdf": "second", "beside": "second"}
    assert files_in(inbox / "done") == {"a.pdf": b"scan", "a.output.pdf": b"second", "beside": b"second"}


async def test_an_item_without_inputs_can_have_outputs(store, tmp_path):
    job = Job("report", lambda item: item.output("report").write_text("all well"))
    async with Engine([job], store=store, files=tmp_path / "files") as engine:
        await engine.submit(job)
        await engine.drain()
    assert filed_in(tmp_path / "files") == {"done/report": b"all well"}


async def test_a_failed_attempt_leaves_none_and_a_failed_item_keeps_the_earlier_ones(inbox, clock):
    seen = []

    def first(item):
        item.output("draft", keep=False).write_text("first")

    def second(item):
        seen.append(
            (outputs(item), sorted(path.name for path in item.file.local_path().parent.glob("[!.]*")))
        )
        item.output("draft").write_text("spoilt")
        item.file.local_path().with_name("beside").write_text("spoilt")
        raise OSError("no")

    drop(inbox, "a")
    jobs = [
        Job("first", first, poller=Folder(inbox, **NOW), then="second"),
        Job("second", second, retry=RetryPolicy(retries=1)),
    ]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        await engine.drain(retries=True)
        await engine.retry(*await engine.items())
        await engine.drain(retries=True)
    assert seen == [({"draft": "first"}, ["a"])] * 4
    failed = files_in(inbox / "failed")
    assert (set(failed), failed["draft"]) == ({"a", "a.reason.txt", "draft"}, b"first")


async def test_later_steps_find_what_was_committed_beside_the_input_and_may_delete_it(inbox, clock):
    def first(item):
        item.file.local_path().with_name("plain").write_text("good")

    def second(item):
        path = item.file.local_path().with_name("plain")
        if item.attempt == 1:
            path.write_text("half")
            raise OSError("no")
        text = path.read_text()
        path.unlink()
        return text

    drop(inbox, "a")
    jobs = [Job("first", first, poller=Folder(inbox, **NOW), then="second"), Job("second", second)]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        await engine.drain(retries=True)
        assert [item.data for item in await engine.items()] == ["good"]
    assert list(filed_in(inbox)) == ["done/a"]


async def test_a_cancelled_attempt_leaves_none(inbox):
    async def work(item):
        paths.append(item.output("draft"))
        paths[0].write_text("half")
        item.file.local_path().with_name("beside").write_text("half")
        await anyio.sleep_forever()

    async def has_begun():
        return paths

    paths = []
    drop(inbox, "a")
    async with Engine([Job("work", work, poller=Folder(inbox, **NOW))], store=":memory:") as engine:
        await eventually(has_begun)
        await engine.cancel(*await engine.items())
        await engine.drain()
    assert (set(filed_in(inbox)), paths[0].exists()) == ({"failed/a", "failed/a.reason.txt"}, False)


async def test_an_output_cannot_lead_elsewhere():
    job = Job("work", lambda item: item.output("../x").write_text(""), retry=RetryPolicy(retries=0))
    async with Engine([job], store=":memory:") as engine:
        item = await engine.submit(job)
        await engine.drain()
        assert "'../x' cannot name a file" in (await engine.item(item)).error


async def test_archives_take_date_fields(inbox, clock):
    def judge(item):
        if item.file.name == "bad" and not item.history:
            raise Fail("no")

    folder = Folder(inbox, recursive=True, done="done/{created:%Y/%m}", failed="failed/{created:%Y}", **NOW)
    for name in ("good", "bad"):
        drop(inbox, name)
    async with Engine([Job("judge", judge, poller=folder)], store=":memory:", clock=clock) as engine:
        await engine.drain()
        assert set(filed_in(inbox)) == {"done/2030/01/good", "failed/2030/bad", "failed/2030/bad.reason.txt"}
        await clock.advance("40d")
        await engine.retry(*await engine.items(state="failed"))
        await engine.drain()
        assert (await states(engine), (await engine.audit()).faults) == (["done"], [])
    assert set(filed_in(inbox)) == {"done/2030/01/good", "done/2030/01/bad"}


def test_an_archive_takes_no_other_fields(inbox):
    with pytest.raises(ConfigError, match="created"):
        Folder(inbox, done="done/{data[supplier]}")
