"""Jobs and lanes from a TOML file."""

import os
import re
from bisect import bisect_left
from typing import Any

import attrs

from jobflow.config.definitions import read_job, refuse_credentials
from jobflow.config.reading import Reader
from jobflow.config.registry import Kinds, as_registry
from jobflow.config.scalars import describe
from jobflow.config.writing import MAX_DEPTH
from jobflow.model.job import Job
from jobflow.model.lane import Lane
from jobflow.values.errors import ConfigError, did_you_mean

MAX_FILE_BYTES = 1024 * 1024

_SHAPE = "Start each job with [jobs.NAME], and each lane with [[lanes]]."
# Common mistakes in a line that TOML refuses, each with its fix.
_SLIPS = {
    r'"[^"]*\\': " Put a path with backslashes in single quotes.",
    "[\u2018\u2019\u201c\u201d\u201e]": " Use straight quotes.",
    "[\u00a0\u200b]": " It has a space that is not a plain one.",
    r"\{[^}]*$": " A table in braces must end on the line where it starts.",
    r"=\s*(True|False|None|null)\b": " Write true or false. For none, write false.",
    r"=\s*(\d+[a-z]|\d\d?:\d\d\s*($|[,}])|(?!true|false)[a-zA-Z*/~$])": " Put text in quotes.",
}


def load_jobs(path: str | os.PathLike[str], *, kinds: Kinds = None) -> list[Job | Lane]:
    """The jobs of a file, then its lanes. A `ConfigError` lists all that is wrong, each with its place."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"path={path!r:.80} is not a path. Use a file name such as 'jobs.toml'.")
    file = os.path.expanduser(os.fsdecode(path))
    document = _parse(file)
    reader = Reader(as_registry(kinds), base=os.path.dirname(os.path.abspath(file)))
    for key in document:
        if key not in ("jobs", "lanes"):
            reader.wrong((key,), f"There is no such section. {_SHAPE}{did_you_mean(key, ['jobs', 'lanes'])}")
    if not document:
        reader.wrong((), f"It defines no job. {_SHAPE}")
    jobs = _jobs(reader, document.get("jobs", {}))
    lanes = reader.read(document.get("lanes", []), list[Lane], ("lanes",))
    reader.problems.raise_any(file)
    # A name that the file lacks is left for the engine, which may have that job from code or from its store.
    lanes = [attrs.evolve(lane, jobs=[jobs.get(name, name) for name in lane.names]) for lane in lanes]
    return [*jobs.values(), *lanes]


def _jobs(reader: Reader, tables: object) -> dict[str, Any]:
    if not isinstance(tables, dict):
        reader.wrong(("jobs",), f"{describe(tables)} is not allowed. {_SHAPE}")
        return {}
    jobs = {}
    for name, table in tables.items():
        if isinstance(table, dict):
            refuse_credentials(reader, table, ("jobs", name))
            jobs[name] = read_job(reader, name, table, ("jobs", name))
        else:
            reader.wrong(("jobs", name), f"It is not a job's table. {_SHAPE}")
    return jobs


def _parse(file: str) -> dict[str, Any]:
    import tomllib

    try:
        with open(file, "rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{file} cannot be read: {getattr(error, 'strerror', error)}.") from error
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{file} is over the size limit of 1 MiB. Split it, and load each part.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file} is not UTF-8 (at line {line}). Save it with that encoding.") from None
    too_deep = ConfigError(f"{file} is nested over {MAX_DEPTH} deep.")
    # tomllib's time and memory grow with the square of the number of parts in a key.
    if re.search(rf"(?:^|[{{,\[])(?:[\w\"' \t-]++\.){{{MAX_DEPTH}}}", text, re.MULTILINE):
        raise too_deep
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ConfigError(f"{file} is not valid TOML: {error}.{_advice(text, error)}") from None
    if _is_too_deep(document):
        raise too_deep
    return document


def _advice(text: str, error: ValueError) -> str:
    """A likely fix for the line that TOML refused. The line is not quoted, since it may hold a password."""
    import tomllib

    lines = text.split("\n")

    def fails_alike(last: int) -> bool:
        try:
            tomllib.loads("\n".join(lines[: last + 1]) + "\n")
        except ValueError as other:
            return other.args == error.args
        return False

    # Before Python 3.14 the error has no `lineno`, so find the shortest start of the file that gives it.
    line = lines[bisect_left(range(len(lines) - 1), True, key=fails_alike)][:1000]
    return next((advice for slip, advice in _SLIPS.items() if re.search(slip, line)), "")


def _is_too_deep(value: object, depth: int = 0) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > MAX_DEPTH or any(_is_too_deep(member, depth + 1) for member in members)
