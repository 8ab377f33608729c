"""A capture line: import, text extraction, a manual check and export. It needs pypdf.

On one machine, with SQLite:

    python examples/capture_line.py all FOLDER

As a server and stations on PostgreSQL, each in a process of its own, on any host that mounts the folder:

    python examples/capture_line.py server FOLDER --store postgresql:///capture
    python examples/capture_line.py station FOLDER --store postgresql:///capture
    python examples/capture_line.py station FOLDER --store postgresql:///capture --only extract
    python examples/capture_line.py check FOLDER --store postgresql:///capture
"""

import argparse
import getpass
import hashlib
import json
import signal
from pathlib import Path
from typing import Any

import anyio
import pypdf

from jobflow import Client, Engine, Fail, Item, Job, Lane
from jobflow.pollers import Folder

MAX_TEXT = 100_000  # an item's data is limited to 1 MiB


def import_scan(item: Item) -> dict[str, Any]:
    with item.file.open() as stream:
        return {"name": item.file.name, "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}


def extract_text(item: Item) -> dict[str, Any]:
    try:
        with item.file.open() as stream:
            pages = [page.extract_text() for page in pypdf.PdfReader(stream).pages]
    except pypdf.errors.PyPdfError as error:
        raise Fail(f"It is not a readable PDF: {error}") from None
    text = "\n".join(pages)
    return item.data | {"pages": len(pages), "text": text[:MAX_TEXT], "text_is_whole": len(text) <= MAX_TEXT}


def capture_line(folder: Path) -> list[Job | Lane]:
    def export(item: Item) -> None:
        # Named by the item's id, so that a repeated attempt replaces its own output.
        (folder / "export").mkdir(exist_ok=True)
        (folder / "export" / f"{item.id}.json").write_text(json.dumps(item.data))

    poller = Folder(folder, "*.pdf", ignore_case=True)
    steps = [
        Job("export", export, concurrency=None),
        Job("extract", extract_text, then="check", concurrency=None, run_in="process", timeout="5m"),
        Job("import", import_scan, poller=poller, then="extract", concurrency=None),
    ]
    # Work that has begun comes first, but import keeps a part of each station.
    return [Lane(steps, slots=2, share={"import": 0.2, "extract": 0.2}), Job.manual("check", then="export")]


async def check(client: Client) -> None:
    """Stands for a person at a screen, who here accepts everything."""
    for item in await client.items("check", "held"):
        print(f"{item.data['name']!r}: {item.data['pages']} page(s), {len(item.data['text'])} characters")
        await client.release(item, tags={"status": "approved"}, by=getpass.getuser())


async def serve(engine: Engine) -> None:
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with engine:
            await anext(signals)


async def main() -> None:
    parser = argparse.ArgumentParser(description="Take the PDFs in a folder through a capture line.")
    parser.add_argument("part", choices=["all", "server", "station", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--store", help="a PostgreSQL URL; by default, a SQLite file in the folder")
    parser.add_argument("--only", nargs="+", help="the steps that a station works on")
    options = parser.parse_args()
    jobs, store = capture_line(options.folder), options.store or options.folder / ".jobflow.db"

    match options.part:
        case "all":
            async with Engine(jobs, store=store) as engine:
                await engine.drain()
                await check(engine)
                await engine.drain()
                print(await engine.status())
        case "server":
            await serve(Engine(jobs, store=store, run=[]))
        case "station":
            await serve(Engine(jobs, store=store, poll=[], run=options.only))
        case "check":
            async with Client(store) as client:
                await check(client)


if __name__ == "__main__":
    anyio.run(main)
