"""A capture line. Scans, ZIPs and uploads are split into invoices, which are read, checked and delivered.

It needs pypdfium2 and pillow, and the program tesseract for pages that have no text. Scans and ZIPs arrive in
FOLDER/inbox, invoices are delivered to FOLDER/erp, and a report on each batch to FOLDER/reports.

On one machine, with SQLite, and with nobody to check:

    python examples/capture_line.py all FOLDER

As stations on PostgreSQL, each in a process of its own, on any host that mounts the folder:

    python examples/capture_line.py station FOLDER --store postgresql:///capture
    python examples/capture_line.py station FOLDER --store postgresql:///capture --only ocr
    python examples/capture_line.py upload FOLDER --store postgresql:///capture --file stack.pdf
    python examples/capture_line.py check FOLDER --store postgresql:///capture
"""

import argparse
import getpass
import io
import re
import signal
import subprocess
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from itertools import pairwise
from pathlib import Path

import anyio
import pypdfium2 as pdfium

from jobflow import Client, Deliver, Engine, Fail, File, Item, Job, Part, Split
from jobflow.pollers import Folder


def capture_line(folder: Path) -> list[Job]:
    inbox = Folder(folder / "inbox", "*.pdf, *.zip", ignore_case=True, done="done/{created:%Y/%m}")
    erp = Deliver(folder / "erp", name="{data[date]}/{data[number]}{suffix}")
    # PDFium must not be shared by threads.
    heavy = {"run_in": "process", "concurrency": None, "timeout": "30m"}
    return [
        Job("unpack", unpack, poller=inbox, then="report"),  # a batch, whose parts are stacks
        Job("ocr", make_searchable, then="split", **heavy),  # a stack
        Job("split", split, **heavy),
        Job("read", read, then="check", **heavy),  # an invoice
        Job.manual("check", then="deliver"),
        Job("deliver", erp),
        Job("report", report, then="send"),  # the batch again, once all of that has ended
        Job("send", Deliver(folder / "reports", "report.txt", name="{id}.txt")),
    ]


# The handlers.

MAX_UNPACKED = 4 << 30
DPI = 300
HEADING = re.compile(
    r"(?:invoice|credit note|rechnung|gutschrift)\b.{0,60}?"
    r"\b(?:no|nr|number|nummer)\b[.:# ]*([\w/-]*\d[\w/-]*)",
    re.IGNORECASE,
)
LATER_PAGE = re.compile(r"\b(?:page|seite) +(?!1 )\d+ +(?:of|von)\b", re.IGNORECASE)
DATE = re.compile(r"\b(?:(\d{4}-\d\d-\d\d)|(\d\d)\.(\d\d)\.(\d{4}))\b")


def unpack(item: Item) -> Split:
    return Split(stacks_in(item.file), to="ocr")


def stacks_in(file: File) -> Iterator[Part]:
    if not file.name.lower().endswith(".zip"):
        yield Part(file.name, files={"stack.pdf": file})
        return
    try:
        with zipfile.ZipFile(file.local_path()) as archive:
            members = [
                m for m in archive.infolist() if not (m.is_dir() or m.filename.startswith("__MACOSX/"))
            ]
            if sum(member.file_size for member in members) > MAX_UNPACKED:
                raise Fail("The ZIP unpacks to over 4 GiB.")
            for member in members:  # one that is no PDF fails in the next step, and so is in the report
                with archive.open(member) as content:
                    yield Part(member.filename, files={"stack.pdf": content})
    except (zipfile.BadZipFile, RuntimeError) as error:
        raise Fail(f"It is not a readable ZIP: {error}") from None


def open_pdf(source: Path | bytes) -> pdfium.PdfDocument:
    try:
        return pdfium.PdfDocument(source)
    except pdfium.PdfiumError as error:
        raise Fail(f"It is not a readable PDF: {error}") from None


def text_of(page: pdfium.PdfPage) -> str:
    return page.get_textpage().get_text_bounded().replace("\r\n", "\n")


def make_searchable(item: Item) -> None:
    with open_pdf(item.file.local_path()) as stack:
        for number in range(len(stack)):
            if not text_of(stack[number]).strip():
                stack[number].render(DPI / 72).to_pil().save(image := io.BytesIO(), "JPEG", quality=85)
                command = ["tesseract", "-", "-", "--dpi", str(DPI), "pdf"]
                done = subprocess.run(command, input=image.getvalue(), capture_output=True, check=True)
                stack.del_page(number)
                stack.import_pages(open_pdf(done.stdout), index=number)
        stack.save(item.output("searchable.pdf", keep=False))


def split(item: Item) -> Split:
    return Split(invoices_in(item.outputs["searchable.pdf"]), to="read")


def invoices_in(file: File) -> Iterator[Part]:
    """An invoice begins on each page that has a heading with a number, and is not "page 2 of 3"."""
    with open_pdf(file.local_path()) as stack:
        texts = enumerate(map(text_of, stack))
        starts = [n for n, text in texts if n and HEADING.search(text) and not LATER_PAGE.search(text)]
        for first, end in pairwise([0, *starts, len(stack)]):
            with pdfium.PdfDocument.new() as invoice:
                invoice.import_pages(stack, list(range(first, end)))
                invoice.save(content := io.BytesIO())
            yield Part(files={"invoice.pdf": content.getvalue()})


def read(item: Item) -> dict[str, str | None]:
    with open_pdf(item.file.local_path()) as invoice:
        text = "\n".join(map(text_of, invoice))
    item.output("invoice.txt").write_text(text, encoding="utf-8")
    heading = HEADING.search(text)
    return {"number": heading and heading[1], "date": first_date(text[heading.start() if heading else 0 :])}


def first_date(text: str) -> str | None:
    for iso, day, month, year in DATE.findall(text):
        with suppress(ValueError):
            return date.fromisoformat(iso or f"{year}-{month}-{day}").isoformat()
    return None


def report(item: Item) -> None:
    lines = [f"{item.file.name}, from {item.tags.get('sender', 'the scanner')}"]
    for stack in item.parts:
        for each in stack.parts or [stack]:
            outcome = (
                "invoice {number} of {date} was delivered".format_map(each.data)
                if each.state == "done"
                else None
            )
            lines.append(f"{stack.data}: {outcome or each.error or each.state}")
    item.output("report.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


# The people, and the host.


async def check(client: Client, *, ask: bool) -> None:
    """Enter accepts what was read. An invoice that lacks its number or date stays held."""
    for item in await client.items("check", "held"):
        data = dict(item.data)
        if ask:
            print(f"\n{item.file.local_path()}")
            for field in data:
                data[field] = (
                    await anyio.to_thread.run_sync(input, f"{field} [{data[field]}]: ") or data[field]
                )
        if all(data.values()):
            await client.release(item, data=data, by=getpass.getuser())


async def serve(engine: Engine) -> None:
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with engine:
            await anext(signals)


async def main() -> None:
    parser = argparse.ArgumentParser(description="Take scans, ZIPs and uploads through a capture line.")
    parser.add_argument("part", choices=["all", "station", "upload", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--store", help="a PostgreSQL URL; by default, a SQLite file in the folder")
    parser.add_argument("--only", nargs="+", help="the steps that a station works on")
    parser.add_argument("--file", nargs="+", type=Path, default=[], help="what to upload")
    options = parser.parse_args()
    (options.folder / "inbox").mkdir(exist_ok=True)
    jobs = capture_line(options.folder)
    places = {"store": options.store or options.folder / "jobflow.db", "files": options.folder / "uploads"}

    match options.part:
        case "all":
            async with Engine(jobs, slots=2, **places) as engine:
                await engine.drain()
                await check(engine, ask=False)
                await engine.drain()
                print(await engine.status())
        case "station":
            await serve(Engine(jobs, run=options.only, slots=2, **places))
        case "upload":
            async with Client(**places) as client:
                for path in options.file:
                    await client.submit("unpack", files=[path], tags={"sender": getpass.getuser()})
        case "check":
            async with Client(jobs=jobs, **places) as client:
                await check(client, ask=True)


if __name__ == "__main__":
    anyio.run(main)
