"""A poller."""

import csv
from itertools import takewhile
from pathlib import Path

import attrs

from jobflow import Context, Found, Poller


@attrs.frozen
class CsvRows(Poller):
    """Finds each row of a CSV file that only grows. After a restart it finds them all again."""

    file: Path
    key: str = "id"

    async def poll(self, context: Context) -> list[Found]:
        rows = await context.run_sync(self._read)
        seen = context.memory.get("rows", 0)
        await context.record(Found(row, key=row[self.key]) for row in rows[seen:])
        context.memory["rows"] = len(rows)  # only once they are in the store
        return []

    def _read(self) -> list[dict[str, str]]:
        with open(self.file, encoding="utf-8-sig", newline="") as stream:
            # A line without its end may still be being written, and a row is read only once.
            lines = takewhile(lambda line: line.endswith(("\n", "\r")), stream)
            return list(csv.DictReader(lines, strict=True))

    def __str__(self) -> str:
        return f"rows of {self.file}"
