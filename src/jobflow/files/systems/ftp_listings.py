"""Reading FTP's listings: the facts of MLSD and MLST, and the columns of LIST."""

import re
from collections.abc import Callable
from datetime import UTC, datetime

from jobflow.protocols.filesystem import Entry, Kind

_FACTS = re.compile(r"((?:[^ ;=]+=[^;]*;)+) (.*)", re.S)
_UNIX = re.compile(
    r"(?P<kind>[-dlpsbc])[-rwxsStTlL]{9}\S* +\S+ +\S.*? (?P<size>\d+) +"
    r"(?P<time>[^\s\d]+ +\d{1,2} +(?:\d{1,2}:\d\d|\d{4})|\d{4}-\d\d-\d\d \d\d:\d\d) (?P<name>.*)",
    re.S,
)
_DOS = re.compile(
    r"(?P<time>[\d-]{8,10} +\d\d:\d\d(?:[AP]M)?) +(?:<(?P<kind>\w+)>|(?P<size>\d+)) +(?P<name>.*)", re.S
)
_COLUMN_KINDS: dict[str | None, Kind] = {
    "-": "file",
    None: "file",
    "d": "folder",
    "DIR": "folder",
    "l": "link",
}


def parse(text: str, parse_line: Callable[[str], Entry | None]) -> list[Entry]:
    """The entries of a listing. Raises `ValueError` if it is in no form that we know."""
    line_end = "\r\n" if "\r\n" in text else "\n"
    entries: list[Entry] = []
    for line in text.removesuffix(line_end).split(line_end) if text else ():
        if entry := parse_line(line):
            entries.append(entry)
        elif entries:  # the rest of a name that holds a line end
            entries[-1] = Entry(entries[-1].name + line_end + line, "unsafe")
        elif line and not line.startswith("total "):
            raise ValueError(f"The server's listing is in an unknown form: {line[:100]!r}")
    return [
        Entry(entry.name, "unsafe") if re.search(r"[\r\n\0/]|^$", entry.name) else entry
        for entry in entries
        if entry.name not in (".", "..")
    ]


def from_facts(line: str) -> Entry | None:
    if not (match := _FACTS.fullmatch(line)):
        return None
    facts = {name.lower(): value for name, _, value in (fact.partition("=") for fact in match[1].split(";"))}
    kind, name, identity = facts.get("type", "file").lower(), match[2], facts.get("unique", "")
    if kind == "file":
        return file_entry(name, int(facts.get("size", 0)), facts.get("modify", ""), identity)
    if kind in ("dir", "cdir", "pdir"):
        return Entry(name if kind == "dir" else ".", "folder")
    return Entry(name, "link" if "link" in kind else "other")


def from_columns(line: str) -> Entry | None:
    """An entry without a time: the one in the columns is to the minute at best, in an unknown zone."""
    if not (match := _UNIX.fullmatch(line) or _DOS.fullmatch(line)):
        return None
    kind, name = _COLUMN_KINDS.get(match["kind"], "other"), match["name"]
    if kind == "file":
        return file_entry(name, int(match["size"]), "")
    return Entry(name.partition(" -> ")[0] if kind == "link" else name, kind)


def file_entry(name: str, size: int, time: str, identity: str = "") -> Entry:
    """`time` is `YYYYMMDDHHMMSS` in UTC, perhaps with a fraction."""
    try:
        modified = datetime.fromisoformat(f"{time[:8]}T{time[8:]}").replace(tzinfo=UTC).timestamp()
    except ValueError:
        modified = 0.0
    return Entry(name, "file", size, modified, f"{size}-{time}", identity)
