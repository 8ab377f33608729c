"""The reason file, which is filed in `failed` beside each input."""

from jobflow.files.names import fitted
from jobflow.model.history import read_history
from jobflow.protocols.store import Record
from jobflow.values.data import storable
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
        record.error if record.state == "failed" and record.error else "The item was cancelled.",
        "",
        f"File: {name!r}",
        f"Item: {record.id}",
        f"Job:  {record.job}",
    ]
    for entry in read_history(record.history):
        attempt = f", attempt {entry.attempt}" if entry.attempt else ""
        who = entry.by or entry.station
        lines += ["", f"{format_instant(entry.at)}  {entry.job}{attempt}: {entry.what}"]
        lines[-1] += f" ({who})" if who else ""
        lines += filter(None, [(entry.traceback or entry.error or "").rstrip()])
    return storable("\n".join(lines) + "\n")
