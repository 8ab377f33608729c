import json
import runpy
import subprocess
import sys
from pathlib import Path

import pypdf
import pytest
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject
from support.flows import drop, eventually, files_in

from jobflow import Client

EXAMPLES = Path(__file__).parents[2] / "examples"


def command(example, *arguments):
    return [sys.executable, EXAMPLES / f"{example}.py", *arguments]


def run(example, *arguments):
    return subprocess.run(command(example, *arguments), check=True, stdout=subprocess.PIPE, text=True).stdout


def test_invoice_intake_reads_its_own_samples(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    printed = run("invoice_intake")
    [folder] = tmp_path.iterdir()
    assert set(files_in(folder / "done")) == {"cii-1.xml", "ubl-1.xml", "ubl-2.xml"}
    assert b"not well-formed" in files_in(folder / "failed")["malformed.xml.reason.txt"]
    assert "2030-01-03" in printed
    assert "Total: 2,559.00 EUR" in printed


def test_invoice_intake_reads_files_as_people_save_them_and_says_why_it_cannot(tmp_path):
    runpy.run_path(EXAMPLES / "invoice_intake.py")["make_samples"](tmp_path)
    text = (tmp_path / "ubl-1.xml").read_text()
    for path in tmp_path.iterdir():
        path.unlink()
    drop(tmp_path, "WINDOWS.XML", text.replace("\n", "\r\n").encode("utf-8-sig"))
    drop(tmp_path, "wide.xml", text.encode("utf-16"))
    drop(tmp_path, "cut.xml", text[:-20])
    drop(tmp_path, "comma.xml", text.replace("119.00", "119,00"))
    drop(tmp_path, "order.xml", "<Order/>")
    printed = run("invoice_intake", tmp_path)
    assert set(files_in(tmp_path / "done")) == {"WINDOWS.XML", "wide.xml"}
    assert all(part in printed for part in ("Total: 238.00 EUR", "cut short", "'119,00'", "<Order>"))


def test_the_recycle_bin_loses_only_old_documents_of_its_type():
    printed = run("recycle_bin")
    assert printed.count("deleted 1") == 3
    assert "Left: {'contract': 4, 'invoice': 1}" in printed


@pytest.mark.parametrize(("seed", "backlog"), [(1, 30), (2, 30), (3, 120)])
async def test_the_three_ways_of_writing_priorities_run_the_same_items_in_the_same_order(seed, backlog):
    example = runpy.run_path(EXAMPLES / "priorities.py")
    runs = [await example["run"](way, seed, backlog) for way in example["WAYS"]]
    orders = [started for started, _ in runs]
    assert len(set(orders[0])) == len(orders[0]) == backlog + 15
    assert orders[0] == orders[1] == orders[2]

    rank = "ADBC".index
    for _, items in runs:
        starts = [(item.attempts[0].started_at, item) for item in items]
        for started, higher in starts:
            passed_it = [
                item
                for at, item in starts
                if rank(item.job) > rank(higher.job) and higher.created_at <= at < started
            ]
            assert len(passed_it) <= 1


def scan(folder, name, text):
    writer = pypdf.PdfWriter()
    page, content = writer.add_blank_page(200, 200), DecodedStreamObject()
    content.set_data(f"BT /F 12 Tf 10 100 Td ({text}) Tj ET".encode())
    page.replace_contents(content)
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})
    page[NameObject("/Resources")] = DictionaryObject(
        {NameObject("/Font"): DictionaryObject({NameObject("/F"): font})}
    )
    writer.write(folder / name)


def exported(folder):
    return {data["name"]: data["text"] for data in map(json.loads, files_in(folder / "export").values())}


def test_the_capture_line_runs_on_sqlite(inbox):
    scan(inbox, "a.pdf", "Invoice 1")
    drop(inbox, "broken.pdf", "%PDF-1.7 and no more %%EOF")
    run("capture_line", "all", inbox)
    assert (exported(inbox), list(files_in(inbox / "done"))) == ({"a.pdf": "Invoice 1"}, ["a.pdf"])
    assert b"not a readable PDF" in files_in(inbox / "failed")["broken.pdf.reason.txt"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_capture_line_runs_as_a_server_and_stations_on_postgresql(
    inbox, postgres_url, anyio_backend
):
    for number in range(3):
        scan(inbox, f"{number}.pdf", f"Invoice {number}")
    parts = [["server"], ["station", "--only", "import", "export"], ["station", "--only", "extract"]]
    processes = [
        subprocess.Popen(command("capture_line", part, inbox, "--store", postgres_url, *rest))
        for part, *rest in parts
    ]
    try:
        async with Client(postgres_url) as client:

            async def all_are(state):
                return len(await client.items(state=state)) == 3

            await eventually(lambda: all_are("held"), seconds=60)
            run("capture_line", "check", inbox, "--store", postgres_url)
            await eventually(lambda: all_are("done"))
    finally:
        for process in processes:
            process.terminate()
    assert [process.wait(30) for process in processes] == [0, 0, 0]
    assert exported(inbox) == {f"{number}.pdf": f"Invoice {number}" for number in range(3)}
    assert len(files_in(inbox / "done")) == 3
