import io
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pypdf
import pypdfium2
import pytest
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject
from support.documents import zipped
from support.flows import drop, eventually, files_in
from support.servers import require

from jobflow import Client

EXAMPLES = Path(__file__).parents[2] / "examples"


def command(example, *arguments):
    return [sys.executable, EXAMPLES / f"{example}.py", *arguments]


def run(example, *arguments, typed=""):
    return subprocess.check_output(command(example, *arguments), input=typed, text=True)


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


def test_the_erp_gets_every_invoice_in_order():
    # Whether a call is refused for the rate depends on how promptly a busy machine delivers it.
    assert "Booked: 60. Failed: 0.\nSuppliers out of order: 0." in run("erp_booking")


def stack(*texts):
    writer = pypdf.PdfWriter()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})
    for text in texts:
        page, content = writer.add_blank_page(300, 100), DecodedStreamObject()
        content.set_data(f"BT /F 12 Tf 10 50 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
        page[NameObject("/Resources")] = DictionaryObject(
            {NameObject("/Font"): DictionaryObject({NameObject("/F"): font})}
        )
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


def scanned(pdf):
    """As a picture, with no text."""
    pypdfium2.PdfDocument(pdf)[0].render(4).to_pil().save(buffer := io.BytesIO(), "PDF", resolution=288)
    return buffer.getvalue()


def pages_delivered(folder):
    return {
        p.relative_to(folder / "erp").as_posix(): len(pypdf.PdfReader(p).pages)
        for p in folder.glob("erp/*/*.pdf")
    }


def test_the_capture_line_splits_reads_delivers_and_reports(inbox, tmp_path):
    require(shutil.which("tesseract"), "Debian's tesseract-ocr")
    first = stack(
        "Invoice no. 1 of 2030-01-05", "Invoice no. 1, page 2 of 2", "Rechnung Nr. 2 vom 06.01.2030"
    )
    members = {"a.pdf": first, "b.pdf": scanned(stack("Invoice no. 345 of 2030-01-07")), "notes.txt": "Hello"}
    drop(inbox, "batch.zip", zipped(**members))
    run("capture_line", "all", tmp_path)
    assert pages_delivered(tmp_path) == {
        "2030-01-05/1.pdf": 2,
        "2030-01-06/2.pdf": 1,
        "2030-01-07/345.pdf": 1,
    }
    assert "Invoice no. 345" in (tmp_path / "erp/2030-01-07/345.txt").read_text()
    [report] = files_in(tmp_path / "reports").values()
    assert (report.count(b"was delivered"), b"notes.txt: It is not a readable PDF" in report) == (3, True)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_capture_line_runs_as_two_stations_on_postgresql(
    inbox, tmp_path, postgres_url, anyio_backend
):
    drop(inbox, "scan.pdf", stack("Invoice no. 1 of 2030-01-05"))
    upload, shared = drop(tmp_path, "upload.pdf", stack("Invoice no. 2")), [tmp_path, "--store", postgres_url]
    steps = [["ocr", "deliver"], ["unpack", "split", "read", "report", "send"]]
    processes = [
        subprocess.Popen(command("capture_line", "station", *shared, "--only", *only)) for only in steps
    ]
    try:
        async with Client(postgres_url) as client:

            async def has(count, job, state):
                return len(await client.items(job, state)) == count

            await eventually(lambda: has(1, "check", "held"), seconds=60)
            run("capture_line", "upload", *shared, "--file", upload)
            await eventually(lambda: has(2, "check", "held"))
            run("capture_line", "check", *shared, typed="\n\n\n2030-01-06\n")
            await eventually(lambda: has(2, "send", "done"))
    finally:
        for process in processes:
            process.terminate()
    assert [process.wait(30) for process in processes] == [0, 0]
    assert pages_delivered(tmp_path) == {"2030-01-05/1.pdf": 1, "2030-01-06/2.pdf": 1}
    assert len(files_in(tmp_path / "reports")) == 2
