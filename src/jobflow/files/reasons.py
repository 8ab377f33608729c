"""The reason file, which is filed in `failed` beside each input."""

from jobflow.display.characters import indented, visible
from jobflow.files.names import fitted
from jobflow.model.history import read_history
from jobflow.protocols.store import Record
from jobflow.values.passwords import without_passwords
from jobflow.values.times import format_instant

SUFFIX = ".reason.txt"


def reason_names(beside: str, tag: str) -> list[str]:
    """The name for a file's reason, and the one for when that is taken."""
    return [fitted(beside, append=SUFFIX), fitted(beside, append=f".{tag}{SUFFIX}")]


def is_reason(name: str) -> bool:
    """Format 1 put an item's id before `.txt` if the name was taken."""
    return ".reason." in name and name.endswith(".txt")


def reason_text(record: Record, name: str) -> str:
    lines = [
        visible(record.error) if record.state == "failed" and record.error else "The item was cancelled.",
        "",
        f"File: {name!r}",
        f"Item: {record.id}",
        f"Job:  {visible(record.job)}",
    ]
    for entry in read_history(record.history):
        attempt = f", attempt {entry.attempt}" if entry.attempt else ""
        who = entry.by or entry.station
        lines += ["", f"{format_instant(entry.at)}  {visible(entry.job)}{attempt}: {entry.what}"]
        lines[-1] += f" ({visible(who)})" if who else ""
        lines += [indented(text)] if (text := entry.traceback or entry.error) else []
    return without_passwords("\n".join(lines) + "\n")
