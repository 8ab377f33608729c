"""Rewriting the files of records, and the notes, from format 1 to format 2.

Both formats are spelled out here, so that later changes to the code that reads them cannot alter this step.
"""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import chain
from typing import Any

from jobflow.model.fileset import search_names
from jobflow.stores.session import SqlSession
from jobflow.values.data import to_json

_PAGE = 500
_RENAMED = {
    "shelf": "archive",
    "unsettled_since": "unsettled_since",
    "restarts": "restarts",
    "recall_from": "previous",
}
_SUPERSEDED = """
    SELECT seq, piece FROM jobflow_filings AS ours WHERE seq BETWEEN ? AND ? AND (
        SELECT seq FROM jobflow_filings WHERE filing = ours.filing ORDER BY ended DESC, seq DESC LIMIT 1
    ) <> seq
"""


def convert(
    files: str, ended: float | None, chore_at: float | None, superseded: Collection[int] = ()
) -> tuple[str, str, float | None]:
    """A record's `files`, `file_state` and `finalize_at`.

    `superseded` are the positions of the files that a later record has filed again under the same name.
    """
    old = json.loads(files)
    refs = [
        [
            name,
            size,
            fingerprint,
            "output" if role == "extra" else role,
            None if n in superseded else filed_as,
        ]
        for n, (name, size, fingerprint, _, role, filed_as) in enumerate(old["pieces"])
    ]
    kept = {new: old[name] for name, new in _RENAMED.items() if name in old}
    files = to_json({"unique": old["unique"], "refs": refs, **kept})

    if not old["unique"]:
        return files, "in_place", None
    is_filed = "shelf" in old
    needs_a_look = (old["shelf"] == "failed" or chore_at is not None) if is_filed else ended is not None
    # Format 1 may have left these half moved, and only the folders can tell. Their names need claims too.
    if needs_a_look or "recall_from" in old:
        return files, "upgrading", 0.0
    state = "filed" if is_filed else "settling" if "unsettled_since" in old else "queued"
    return files, state, chore_at


def _keyed(*keys: str) -> Callable[[Any], dict[str, Any]]:
    return lambda values: dict(zip(keys, values, strict=True))


_version = _keyed("files", "markers", "missing_since")
#: For each scope whose JSON has changed, the new value. A report is emptied, since its engine has stopped.
_NOTES: dict[str, Callable[[Any], object]] = {
    "position": _keyed("through", "heard", "last_item", "next_slot", "drained"),
    "event": _keyed("at", "event", "data", "job", "adopt", "drain"),
    "profile": _keyed("host", "pid", "slots", "run", "poll", "kinds"),
    "report": lambda _: {},
    "folder": _keyed("id", "addresses"),
    "seats": lambda hosts: {"hosts": hosts},
    "sightings": lambda files: {"files": files},
    "seen": lambda old: (
        _version(old) if isinstance(old, list) else {"versions": {k: _version(v) for k, v in old.items()}}
    ),
    "mail_bookmark": lambda old: {"source": old[0], "through": old[1], "left": dict(old[2])},
}
#: For each scope whose notes were plain text, the key that now holds that.
_TEXT_NOTES = {"lock": "station", "content": "item", "mail_receipt": "item"}


def convert_note(scope: str, value: str) -> str:
    """A note's new value. One that makes no sense stays as it is, and is reported when it is read."""
    kind = scope.partition(":")[0]
    if kind in _TEXT_NOTES:
        return to_json({_TEXT_NOTES[kind]: value})
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        return to_json(_NOTES[kind](json.loads(value)))
    return value


def _rewrite_notes(session: SqlSession) -> None:
    sql = (
        "SELECT scope, name, body FROM jobflow_notes WHERE (scope, name) > (?, ?) "
        "ORDER BY scope, name LIMIT ?"
    )
    after = ("", "")
    while page := session.rows(sql, *after, _PAGE):
        session.execute(
            f"UPDATE jobflow_notes SET body = column3 FROM (VALUES {', '.join(['(?, ?, ?)'] * len(page))}) "
            "AS converted WHERE scope = column1 AND name = column2",
            *chain.from_iterable((scope, name, convert_note(scope, value)) for scope, name, value in page),
        )
        after = page[-1][:2]


def rewrite(session: SqlSession) -> None:
    """Convert every record that has files and every note, in the caller's transaction."""
    _rewrite_notes(session)
    _list_filings(session)
    for page in _pages(session, "files, ended, finalize_at"):
        superseded: dict[int, set[int]] = {}
        for seq, piece in session.rows(_SUPERSEDED, page[0][0], page[-1][0]):
            superseded.setdefault(seq, set()).add(piece)
        rows = [
            (
                seq,
                *convert(files, ended, chore_at, superseded.get(seq, ())),
                search_names(piece[0] for piece in json.loads(files)["pieces"] if piece[4] == "input"),
            )
            for seq, files, ended, chore_at in page
        ]
        values = ", ".join(["(CAST(? AS BIGINT), ?, ?, CAST(? AS DOUBLE PRECISION), ?)"] * len(rows))
        session.execute(
            "UPDATE jobflow_records SET files = column2, file_state = column3, finalize_at = column4, "
            "names = column5 "
            f"FROM (VALUES {values}) AS converted WHERE seq = column1",
            *chain.from_iterable(rows),
        )
    session.execute("DROP TABLE jobflow_filings")


def _list_filings(session: SqlSession) -> None:
    """Note where each file was filed, in a table, since there may be too many for memory."""
    session.execute(
        "CREATE TABLE jobflow_filings (seq BIGINT, piece INTEGER, filing TEXT, ended DOUBLE PRECISION)"
    )
    # A record that is being retried has no end any more. Its arrival still follows any earlier filing.
    for page in _pages(session, "origin, files, coalesce(ended, created)"):
        filings = []
        for seq, origin, files, ended in page:
            old = json.loads(files)
            for n, (_, _, fingerprint, _, _, filed_as) in enumerate(old["pieces"]):
                if filed_as is not None:
                    # Hashed, since a long path would not fit in an index entry.
                    filing = sha256(to_json([origin, old.get("shelf"), filed_as, fingerprint]).encode())
                    filings.append((seq, n, filing.hexdigest()[:32], ended))
        if filings:
            session.load("jobflow_filings", "seq, piece, filing, ended", filings)
    session.run_script(
        "CREATE INDEX jobflow_filings_by_seq ON jobflow_filings (seq);\n"
        "CREATE INDEX jobflow_filings_by_end ON jobflow_filings (filing, ended, seq);"
    )


def _pages(session: SqlSession, columns: str) -> Iterator[list[Any]]:
    sql = (
        f"SELECT seq, {columns} FROM jobflow_records WHERE seq > ? AND files IS NOT NULL ORDER BY seq LIMIT ?"
    )
    after = 0
    while True:
        with session.scanning():
            page = session.rows(sql, after, _PAGE)
        if not page:
            return
        yield page
        after = page[-1][0]
