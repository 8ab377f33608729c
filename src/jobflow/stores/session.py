"""The store's operations on one connection, as far as their SQL is the same in both databases."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from operator import attrgetter
from typing import Any

from jobflow.protocols.store import (
    Claim,
    Exchange,
    Lease,
    Note,
    Record,
    Revision,
    Transition,
)
from jobflow.stores.phases import (
    BEHIND,
    DELAYED,
    RUNNING,
)
from jobflow.stores.reading import INDEXES, SqlReader, as_list

FIRST_MUTABLE = Record._fields.index("job")
SEQ = Record._fields.index("seq")

#: Finds a scope's note that is later than a revision.
LATER_NOTE = """
    SELECT 1 FROM jobflow_notes WHERE scope = ? AND revision > ? AND revision > 0 ORDER BY revision LIMIT 1
"""


def in_order(claimed: Sequence[Record]) -> list[Record]:
    """Sort each job's records by priority and arrival, since RETURNING promises no order."""
    if len(claimed) < 2:
        return list(claimed)
    return [
        record
        for _, of_one_job in groupby(claimed, attrgetter("job"))
        for record in sorted(of_one_job, key=lambda record: (-record.priority, record.seq))
    ]


def parents_to_wake(records: Iterable[Record]) -> list[str]:
    """The ids of the records that these updates may have left waiting for no part."""
    ids = set()
    for record in records:
        if record.parent is not None and record.ended is not None:
            ids.add(record.parent)
        if record.waits_for == "parts":
            ids.add(record.id)
    return sorted(ids)


def refused_ids(updates: Sequence[Record | Transition], results: Sequence[object]) -> list[str]:
    """The ids of the records in the updates whose result is None."""
    refused = (update for update, result in zip(updates, results, strict=True) if result is None)
    records = (update.record if isinstance(update, Transition) else update for update in refused)
    return [record.id for record in records if record]


_OWN_LINE = "line = (SELECT line FROM jobflow_lines WHERE jobflow_lines.seq = jobflow_records.seq)"
#: Setting the phase has the triggers index a record's tags, and decide again whether it is behind another.
_LOOKED_AT_ANEW = f"phase = CASE WHEN phase = {BEHIND} THEN {DELAYED} ELSE phase END"


class SqlSession(SqlReader):
    """One connection. Each database supplies the writes, and the pieces of SQL in which it differs."""

    #: Whether the current transaction has written records or notes.
    changed = False

    @abstractmethod
    def execute(self, sql: str, *parameters: object) -> int:
        """Run a statement, and return how many rows it changed."""

    @abstractmethod
    def run_script(self, script: str) -> None: ...

    @abstractmethod
    def tables(self) -> Collection[str]: ...

    @abstractmethod
    def exclusively(self) -> AbstractContextManager[object]:
        """A context for one transaction of many statements, during which nobody else writes."""

    @abstractmethod
    def load(self, table: str, columns: str, rows: Sequence[Any]) -> None:
        """Insert rows as they are."""

    @abstractmethod
    def finish_loading(self) -> None:
        """Make new seqs follow the loaded ones."""

    @abstractmethod
    def add(
        self,
        records: Sequence[Record],
        now: float,
        reuse_keys_before: float | None = None,
        as_of: Revision | None = None,
    ) -> list[Record]: ...

    @abstractmethod
    def update(self, records: Sequence[Record], now: float) -> Collection[str]: ...

    @abstractmethod
    def commit(self, transitions: Sequence[Transition], now: float) -> list[list[Note] | None]: ...

    @abstractmethod
    def exchange(
        self, updates: Sequence[Record | Transition], claims: Sequence[Claim], station: str, now: float
    ) -> Exchange: ...

    @abstractmethod
    def delete(self, versions: Sequence[tuple[int, int]]) -> int:
        """Delete records by seq and version, and return how many."""

    @abstractmethod
    def promote(self, now: float, limit: int) -> int:
        """Give lines their turns, and make up to `limit` due records ready. Return how many of those."""

    @abstractmethod
    def delete_notes(self, notes: Sequence[Note]) -> None: ...

    @abstractmethod
    def renew_lease(self, station: str, seconds: float, now: float) -> list[Lease]: ...

    @abstractmethod
    def leases(self, now: float) -> list[Lease]: ...

    def end_lease(self, station: str) -> None:
        self.execute("DELETE FROM jobflow_leases WHERE station = ?", station)

    def store_id(self) -> str:
        return str(self.rows("SELECT id FROM jobflow_meta")[0][0])

    def orders(self) -> dict[str, str]:
        return dict(self.rows("SELECT job, tag FROM jobflow_orders"))

    def order(self, tags: Mapping[str, str], as_of: Revision | None = None) -> bool:
        with self.scanning(), self.exclusively():
            if as_of is not None and self.rows(LATER_NOTE, *as_of):
                return False
            before = self.orders()
            jobs = as_list(job for job in {*before, *tags} if before.get(job) != tags.get(job))
            self.execute("DELETE FROM jobflow_orders")
            for job, tag in tags.items():
                self.execute("INSERT INTO jobflow_orders VALUES (?, ?)", job, tag)
            # What has begun keeps its turn.
            sql = f"""
                UPDATE jobflow_records SET {_OWN_LINE}, {_LOOKED_AT_ANEW},
                    place = CASE WHEN phase = {RUNNING} OR waits_for = 'parts' THEN 0 ELSE seq END
                WHERE {INDEXES["open"]} AND tags <> '{{}}' AND {self._one_of("coalesce(failed_in, job)")}
            """
            self.execute(sql, jobs)
        self.changed = True
        return True

    def rename(self, old: str, new: str) -> None:
        renamed = [
            f"{name} = CASE {name} WHEN ? THEN ? ELSE {name} END" for name in ("origin", "job", "failed_in")
        ]
        taken = "SELECT 1 FROM jobflow_records AS o WHERE o.key = jobflow_records.key AND o.origin = ?"
        with self.scanning(), self.exclusively():
            self.execute(
                f"UPDATE jobflow_records SET key = NULL WHERE origin = ? AND EXISTS ({taken})", old, new
            )
            sql = f"UPDATE jobflow_records SET {', '.join(renamed)}, version = version + 1"
            self.changed |= (
                self.execute(f"{sql} WHERE ? IN (origin, job, failed_in)", *[old, new] * 3, old) > 0
            )
            # Each keeps its place in its line, which has a new name too.
            if new not in self.orders():
                self.execute("UPDATE jobflow_orders SET job = ? WHERE job = ?", new, old)
            unended = f"{INDEXES['open']} AND ? IN (job, failed_in)"
            self.execute(f"UPDATE jobflow_records SET {_OWN_LINE} WHERE line IS NOT NULL AND {unended}", new)
            self.execute(f"UPDATE jobflow_records SET {_LOOKED_AT_ANEW} WHERE {unended}", new)
