"""Sample jobs, so that the desk has something to show. Put your own in their place."""

import re
from pathlib import PurePath
from typing import Any

from jobflow import Fail, Goto, Item, Job, Part, Split
from jobflow.schedules import Daily


def read(item: Item) -> Split | Goto:
    if len(item.files) > 1:
        return Split([Part(files=[file]) for file in item.files], to="read")
    return Goto("check", {"number": PurePath(item.file.name).stem, "supplier": "", "total": ""})


def book(item: Item) -> None:
    if not re.fullmatch(r"-?\d+(\.\d\d)?", total := item.data["total"]):
        raise Fail(f"The total {total!r} is not an amount such as 119.00.")


def report(item: Item) -> dict[str, Any]:
    return {"day": item.now.date().isoformat()}


JOBS = [
    Job("read", read, concurrency=4),
    Job.manual("check", then="book"),
    Job("book", book),
    Job("report", report, schedule=Daily("18:00", tz="UTC")),
]
