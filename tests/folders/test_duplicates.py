import pytest
from support.flows import drop, files_in, queued, states

from jobflow import ConfigError, Engine, Fail, Hold, Job
from jobflow.pollers import Companions, Folder


def job_for(inbox, calls, outcome=lambda: None, **options):
    def read(item):
        calls.append(item.files[0].name)
        return outcome()

    return Job("read", read, poller=Folder(inbox, order="name", deduplicate=True, **options))


async def test_a_file_that_is_sent_again_is_filed_and_recorded_but_not_handled(store, inbox, clock):
    calls = []
    for name, content in {"a": "same", "b": "same", "c": "other"}.items():
        drop(inbox, name, content)
    await Engine([job_for(inbox, calls)], store=store, clock=clock).drain()
    drop(inbox, "d", "same")
    async with Engine([job_for(inbox, calls)], store=store, clock=clock) as engine:
        await engine.drain()
        a, b, _, d = await engine.items()
        assert await states(engine) == ["done"] * 4
    assert [item.record.reason for item in (b, d)] == [f"it is a duplicate of item {a.id}"] * 2
    assert [entry.what for entry in d.history] == ["duplicate"]
    assert (calls, sorted(files_in(inbox / "done")), queued(inbox)) == (["a", "c"], list("abcd"), {})


@pytest.mark.parametrize("end", ["failed", "cancelled"])
async def test_a_resend_of_a_file_that_did_not_get_through_is_handled(inbox, clock, end):
    calls = []

    def outcome():
        if len(calls) == 1 and end == "failed":
            raise Fail("no")
        return Hold("look at it") if len(calls) == 1 else None

    async with Engine([job_for(inbox, calls, outcome)], store=":memory:", clock=clock) as engine:
        for name in "abc":
            drop(inbox, name, "same")
            await engine.drain()
            for item in await engine.items(state="held"):
                await engine.cancel(item.id)
        assert (await states(engine), calls) == ([end, "done", "done"], ["a", "b"])


async def test_content_is_remembered_for_as_long_as_its_record(inbox, clock):
    calls = []
    async with Engine([job_for(inbox, calls)], store=":memory:", clock=clock, keep_records="1d") as engine:
        drop(inbox, "a", "same")
        await engine.drain()
        await clock.advance("2d")
        drop(inbox, "b", "same")
        await engine.drain()
    assert calls == ["a", "b"]


async def test_a_file_that_went_on_to_change_does_not_stand_for_its_first_content(inbox, tmp_path, clock):
    calls, store = [], tmp_path / "jobflow.db"
    drop(inbox, "a", "first")
    await Engine([job_for(inbox, calls)], store=store, clock=clock, run=[]).drain()
    next((inbox / ".jobflow").rglob("a")).write_text("first, and more")
    await Engine([job_for(inbox, calls)], store=store, clock=clock).drain()
    drop(inbox, "b", "first")
    await Engine([job_for(inbox, calls)], store=store, clock=clock).drain()
    assert calls == ["a", "b"]


async def test_companions_are_a_duplicate_only_if_all_of_them_are(inbox, clock):
    calls = []
    for stem, text in {"a": "one", "b": "one", "c": "two"}.items():
        drop(inbox, f"{stem}.tif")
        drop(inbox, f"{stem}.txt", text)
    await Engine(
        [job_for(inbox, calls, batch=Companions(".tif", ".txt"))], store=":memory:", clock=clock
    ).drain()
    assert calls == ["a.tif", "c.tif"]


def test_it_is_refused_for_batches_that_form_by_chance():
    with pytest.raises(ConfigError, match="groups files by chance"):
        Folder("inbox", deduplicate=True, batch=5)


@pytest.mark.parametrize("done", ["done", None])
@pytest.mark.parametrize(("end", "expected"), [("release", ["a"]), ("cancel", ["a", "b"])])
async def test_duplicates_wait_for_their_original_and_one_takes_its_place(inbox, clock, done, end, expected):
    calls = []
    job = job_for(inbox, calls, lambda: Hold("look at it") if len(calls) == 1 else None, done=done)
    for name in "abc":
        drop(inbox, name, "same")
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.drain()
        a, b, _ = await engine.items()
        assert await states(engine) == ["held", "waiting", "waiting"]
        assert f"duplicate of item {a.id}, which has not ended" in str(await engine.explain(b))

        await getattr(engine, end)(a)
        await engine.drain()
        assert ((await states(engine))[1:], calls) == (["done", "done"], expected)
