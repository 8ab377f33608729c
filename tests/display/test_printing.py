import os
import pickle
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser
from xml.etree import ElementTree

import pandas
import pytest
from IPython.lib.pretty import pretty
from support.flows import drop, forever, nothing
from wcwidth import wcswidth

from jobflow import Client, ConfigError, Engine, Fail, Hold, Job, Lane, Retry, RetryPolicy, check
from jobflow.client.check import Faults
from jobflow.pollers import Folder, Immediately
from jobflow.schedules import Daily, Every, Once

SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = '<img src=x onerror="a()">&amp;$1$ \x1b[2J\x07\x9b\r\n\u202e\uffff'
SPELT_OUT = '<img src=x onerror="a()">&amp;$1$ \\x1b[2J\\x07\\x9b\\r\\n\\u202e\\uffff'


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def rows(value):
    return [line.split() for line in str(value).split("\n")]


def working_for(clock):
    async def work(item):
        await clock.sleep(item.data)

    return work


async def test_a_status_tells_an_operator_everything_with_problems_first(clock, inbox, tmp_path):
    drop(inbox, "empty.pdf", b"")
    drop(inbox, "LOUD.PDF")
    os.mkfifo(inbox / "pipe.pdf")
    jobs = [
        Job("scan", nothing, poller=Folder(inbox, "*.pdf")),
        Job("lost", nothing, poller=Folder(tmp_path / "missing")),
        Job("stuck", forever),
        Job("nightly", nothing, schedule=Daily("02:00", tz="UTC")),
    ]
    async with Engine(jobs, store=":memory:", clock=clock, host="desk", grace=0) as engine:
        running, *_ = await engine.submit_many("stuck", range(3))
        await clock.advance("90s")
        status = await engine.status()

    text, station = str(status), status.stations[0].name
    titles = ["Problems", "Jobs", "Items", "Files left in folders", "Locks", "Stations"]
    assert [line for line in text.split("\n") if line in titles] == titles
    assert status.problems[0].message in text
    assert all(job.doing in text for job in status.jobs.values() if job.source != "system")
    assert ["stuck", "2", "1m30s", "0.0", "2", "1", "0", "0", "0", "0"] in rows(status)
    assert ["job", "unready", "other", "letter", "case", "blocked"] in rows(status)
    starts = [row[:4] for row in rows(status)]
    assert ["nightly", "active", "2030-01-07", "02:00:00"] in starts
    assert ["stuck", "item", running.id, station] in starts
    assert [station, "alive"] in [row[:2] for row in starts]
    assert all(name in text for name in ("empty.pdf", "LOUD.PDF", "pipe.pdf"))
    assert Page(status._repr_html_()).text.count(station) == text.count(station)
    assert pandas.DataFrame(status.to_records()).set_index("job").backlog["stuck"] == 2


async def test_a_long_list_of_jobs_is_cut_after_those_that_need_attention(clock):
    jobs = [*(Job(f"idle{n}", nothing) for n in range(40)), Job.manual("review")]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        await engine.submit("review")
        status = await engine.status()

    assert "has 1 item(s) held" in str(status)
    assert "... and 11 more" in str(status)
    assert "idle39" in status.to_text(rows=None)


@pytest.mark.skipif(os.name == "nt", reason="no file there can have such a name")
async def test_names_and_errors_stay_text_everywhere(clock, inbox):
    def fail():
        raise Fail(HOSTILE)

    drop(inbox, HOSTILE + "\udcff")
    drop(inbox, "empty " + HOSTILE, b"")
    job = Job('<i>"&', fail, poller=Folder(inbox))
    async with Engine([job], store=":memory:", clock=clock, host="<u>") as engine:
        summary = await engine.drain()
        items = await engine.items()
        [item] = items
        values = [summary, items, item, item.history, await engine.status(), await engine.explain(item)]

    for value in [*values, items.timeline()]:
        text, html = str(value), value._repr_html_()
        assert all(line.isprintable() for line in (text + html).split("\n"))
        assert not Page(html).tags & {"img", "i", "u"}
        assert "&amp;$1$ \\x1b[2J" in Page(html).text
        assert html.startswith('<div class="jobflow tex2jax_ignore mathjax_ignore"')
    assert SPELT_OUT + "\\udcff" in str(item)
    assert SPELT_OUT in "".join(ElementTree.fromstring(items.timeline().to_svg().encode()).itertext())
    assert items.to_records()[0]["file"] == HOSTILE + "\\udcff"


async def test_columns_line_up_whatever_the_script(clock, inbox):
    for name in (
        "plain.txt",
        "請求書.txt",
        "re\u0301sume\u0301.txt",
        "📄.txt",
        "\u1112\u1161\u11ab.txt",
        "長" * 70,
    ):
        drop(inbox, name)
    engine = Engine(
        [Job("a", nothing, poller=Folder(inbox, ready=Immediately()))], store=":memory:", clock=clock
    )
    await engine.drain()

    lines = [line for line in str(await engine.items()).split("\n") if line.endswith("UTC")]
    assert len(lines) == 6
    assert len(set(map(wcswidth, lines))) == 1


async def test_many_items_are_cut_with_a_count_of_the_rest():
    async with Client(":memory:") as client:
        items = await client.submit_many("a", ["x" * 500] * 2000)

    assert str(items).startswith("2,000 items: 2,000 waiting\n")
    assert str(items).endswith("... and 1,970 more")
    assert "... and 1,995 more" in items.to_html(rows=5)
    assert max(map(len, str(items).split("\n"))) < 120
    assert str(items[:0]) == "No items."


async def test_an_item_shows_its_history_and_its_last_traceback(clock):
    async def review(item):
        await clock.sleep("3s")
        return Hold("too large") if item.attempt > 1 else 1 / 0

    async with Engine([Job("a", review)], store=":memory:", clock=clock) as engine:
        item = await engine.submit("a", {"amount": 9})
        assert str(item.history) == "Nothing has happened yet."
        assert str(await engine.drain(retries=True)).startswith("Drained: 0 done, 0 failed, 1 remaining")
        item = await engine.release(item.id, data={"amount": 8}, by="clerk")

    assert ["2030-01-07", "00:00:03", "UTC", "a", "error", "1", "3s"] in [row[:7] for row in rows(item)]
    assert ["clerk", "data.amount:", "9", "->", "8"] in [row[-5:] for row in rows(item)]
    assert "Last traceback\n  Traceback (most recent call last):\n" in str(item)
    assert pandas.DataFrame(item.history.to_records()).what.tolist() == ["error", "held", "released"]


async def test_ipython_prints_text_and_keeps_short_forms_inside_a_list(clock):
    async with Engine([Job("a", nothing)], store=":memory:", clock=clock) as engine:
        item = await engine.submit("a")
        values = [item, await engine.drain(), await engine.status(), await engine.explain("a")]
        items = await engine.items()

    for value in [*values, items, items[0].history, items.timeline(), Every(1).next_runs(clock.now(), 2)]:
        assert pretty(value) == str(value) != repr(value)
    assert pretty([item]) == f"[{item!r}]"


async def test_items_become_a_data_frame(clock):
    async with Engine([Job("a", working_for(clock))], store=":memory:", clock=clock) as engine:
        await engine.submit_many("a", [10, 20], tags={"queue": "eu"})
        await engine.drain()
        frame = pandas.json_normalize((await engine.items()).to_records())

    assert (frame.ended_at - frame.created_at).dt.total_seconds().tolist() == [10, 30]
    assert frame[["state", "data", "tags.queue"]].values.tolist() == [["done", 10, "eu"], ["done", 20, "eu"]]


def test_next_runs_are_a_list_that_prints_on_the_local_clock():
    runs = Daily("02:30", tz="Europe/Berlin").next_runs(datetime(2027, 3, 26, 12, tzinfo=UTC), 2)

    assert str(runs).split("\n") == [
        "every day at 02:30 (Europe/Berlin)",
        "run  at                            in UTC                    after",
        "---  ----------------------------  -----------------------  ------",
        "  1  Sat 2027-03-27 02:30:00 CET   2027-03-27 01:30:00 UTC",
        "  2  Sun 2027-03-28 03:00:00 CEST  2027-03-28 01:00:00 UTC  23h30m",
    ]
    assert pickle.loads(pickle.dumps(runs)) == list(runs)
    assert str(Once(runs[0]).next_runs(runs[1], 1)).startswith("No runs")


async def test_a_timeline_packs_overlapping_attempts_into_slots(clock):
    job = Job("a", working_for(clock), concurrency=2)
    async with Engine([job], store=":memory:", clock=clock, grace=0) as engine:
        start = clock.now()
        await engine.submit_many(job, [10, 30, 15, 100])
        await clock.advance(40)
        items = await engine.items()

    timeline = items.timeline(last=start + timedelta(seconds=50))
    attempts = [
        (row["slot"], (row["started_at"] - start).seconds, row["outcome"]) for row in timeline.to_records()
    ]
    assert attempts == [(1, 0, "done"), (1, 10, "done"), (1, 25, "running"), (2, 0, "done")]
    bars = [bar for bar in ElementTree.fromstring(timeline.to_svg()).iter(f"{SVG}rect") if len(bar)]
    widths = [float(bar.get("width")) + 1 for bar in bars]
    assert [10 * width / widths[0] for width in widths] == pytest.approx([10, 15, 25, 30], abs=0.01)
    assert len(items.timeline(first=start + timedelta(seconds=26)).to_records()) == 2
    with pytest.raises(ConfigError, match="not earlier"):
        items.timeline(start, start)


async def test_a_timeline_of_many_attempts_stays_small_and_keeps_its_one_failure(clock, tmp_path):
    async def work(item):
        if item.data == 700:
            raise Retry("no")

    engine = Engine(
        [Job("a", work, concurrency=4, retry=RetryPolicy(retries=0))], store=":memory:", clock=clock
    )
    await engine.submit_many("a", range(1500))
    assert "No attempts" in (await engine.items()).timeline().to_svg()
    await engine.drain()
    (await engine.items()).timeline().save(tmp_path / "timeline.svg")

    picture = ElementTree.parse(tmp_path / "timeline.svg").getroot()
    assert len(picture) < 40
    assert "failed attempt" in picture.itertext()


def test_faults_print_as_a_table_and_are_a_list():
    found = check([Job("a", nothing, then="missing"), Lane([Job("b", nothing), Job("c", nothing)])])

    assert [row[0] for row in rows(Faults(found))[2:]] == ["certain", "possible"]
    assert Faults(found) == found
    assert str(Faults()) == "No faults found."
