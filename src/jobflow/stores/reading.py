"""The store's queries, which are the same in both databases but for a few pieces.

A query that relies on a partial index repeats the index's condition word for word, as SQLite requires.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

from jobflow.protocols.store import Note, Record, Survey, Tally, Where
from jobflow.stores.phases import (
    BEHIND,
    CANCELLED,
    DELAYED,
    DONE,
    FAILED,
    HELD,
    READY,
    STATES,
    SUSPECT,
    phases_of,
)
from jobflow.values.data import Tag

COLUMNS = ", ".join(Record._fields)
NO_LIMIT = 2**62
INDEXES = {
    "ready": f"phase <= {SUSPECT}",
    "delayed": f"phase = {DELAYED}",
    "open": f"phase < {DONE}",
    "ended": f"phase >= {FAILED}",
}

_HOLDING_UP = f"""
    place = ? AND phase + 0 < {CANCELLED} AND (
        SELECT 1 FROM jobflow_records AS later
        WHERE later.line = jobflow_records.line AND later.phase < {CANCELLED} AND later.place > 0 LIMIT 1
    ) = 1
"""

compact_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode


def as_list(values: Iterable[object]) -> str:
    """Any number of values as one parameter, for `SqlReader.LIST`."""
    return compact_json(list(values))


class _Query(NamedTuple):
    """SQL that selects seqs."""

    sql: str
    parameters: Sequence[object]
    prefix: str = ""  # a WITH clause that it needs


class SqlReader(ABC):
    """The reading half of a `SqlSession`."""

    #: A number as text, with all its digits.
    AS_TEXT: ClassVar[str]
    #: A table whose column `value` holds the members of a JSON array, which is its one parameter.
    LIST: ClassVar[str]

    @abstractmethod
    def rows(self, sql: str, *parameters: object) -> list[Any]: ...

    @abstractmethod
    def records_by(self, index: str) -> str:
        """The records table, with a hint to read it through an index."""

    @abstractmethod
    def first_of_each_group(self, index: str, conditions: str, order: str) -> str:
        """SQL for the seqs of the first `?` records that meet the conditions, for each row of `heads`."""

    @abstractmethod
    def among(self, column: str, query: str) -> str:
        """A condition that looks up each of a query's results in a column's index."""

    @abstractmethod
    def scanning(self) -> AbstractContextManager[object]:
        """A context for queries that may rightly take long."""

    @abstractmethod
    def tag_term(self, text: str) -> str:
        """What `jobflow_ready_tags` holds for the text of a term."""

    def records(self, sql: str, *parameters: object) -> list[Record]:
        return list(map(Record._make, self.rows(sql, *parameters)))

    def get(self, ids: Collection[str]) -> dict[str, Record]:
        sql = f"SELECT {COLUMNS} FROM jobflow_records WHERE {self._one_of('id')}"
        return {record.id: record for record in self.records(sql, as_list(ids))}

    def find(self, where: Where, limit: int | None) -> list[Record]:
        found = []
        with self.scanning():
            for sql, parameters, prefix in self._queries(where, NO_LIMIT if limit is None else limit):
                sql = f"{prefix} SELECT {COLUMNS} FROM jobflow_records WHERE {self.among('seq', sql)}"
                found += self.records(sql, *parameters)
        if where.best_first:
            found.sort(key=lambda r: (-r.priority, r.seq))
        elif _index_for(where) == "created":
            found.sort(key=lambda r: (r.created, r.seq))
        else:
            found.sort(key=lambda r: r.seq)
        return (found[::-1] if where.newest_first else found)[:limit]

    def count(self, where: Where) -> int:
        with self.scanning():
            return sum(
                self.rows(f"{prefix} SELECT count(*) FROM ({sql}) AS found", *parameters)[0][0]
                for sql, parameters, prefix in self._queries(where, NO_LIMIT)
            )

    def _queries(self, where: Where, limit: int) -> Iterator[_Query]:
        """No record is in two of them, and together they have the first `limit`."""
        phases = phases_of(STATES.values() if where.states is None else where.states)
        phases = [phase for phase in phases if phase in (READY, SUSPECT) or not where.ready]
        if not (phases := [phase for phase in phases if phase != BEHIND or where.behind]):
            return
        index, groups = _index_for(where), self._term_groups(where)
        leader = groups.pop(0) if index == "search" else []
        filters = self._filters(where, groups)
        order, beyond = (" DESC", "<") if where.newest_first else ("", ">")
        after: list[object] = [where.after_seq or (NO_LIMIT if where.newest_first else 0)]
        if index is None and DONE not in phases:
            heads, jobs = self._heads("open", phases, None if where.job is None else [where.job])
            conditions = " AND ".join([f"seq {beyond} ?", *filters])
            sql = f"{self.first_of_each_group('open', conditions, f'seq{order}')} ORDER BY 1{order} LIMIT ?"
            yield _Query(sql, [*jobs, *after, *filters.values(), limit, limit], heads)
            return

        filters |= {} if where.job is None else {"job = ?": where.job}
        # Adding 0 hides a column from the planner, which would otherwise pick the wrong index.
        conditions = " AND ".join([f"phase + 0 IN ({_numbers(phases)})", *filters])
        if index == "search":
            sql = f"""
                SELECT record FROM jobflow_search AS led WHERE term = ? AND record {beyond} ?
                AND (SELECT 1 FROM jobflow_records WHERE seq = led.record AND {conditions}) = 1
                ORDER BY record{order} LIMIT ?
            """
            yield from (_Query(sql, [term, *after, *filters.values(), limit]) for term in leader)
            return
        seq = "seq" if index in (None, "parts") else "seq + 0"
        start, by = f"{seq} {beyond} ?", f"{seq}{order}"
        if index == "held":
            start, by = f"phase = {HELD} AND {start}", "priority DESC, seq"
        elif index == "created":
            ends = (
                -NO_LIMIT if where.since is None else where.since,
                NO_LIMIT if where.until is None else where.until,
            )
            bounds = [float(end) for end in ends]
            if where.after_created is not None:  # or each page would walk past all the earlier ones
                bounds[where.newest_first] = where.after_created
            start = f"created >= ? AND created <= ? AND ({start} OR created + 0 <> ?)"
            after, by = [*bounds, *after, bounds[where.newest_first]], f"created{order}, seq{order}"
        table = self.records_by(index) if index else "jobflow_records"
        sql = f"SELECT seq FROM {table} WHERE {start} AND {conditions} ORDER BY {by} LIMIT ?"
        yield _Query(sql, [*after, *filters.values(), limit])

    def _filters(self, where: Where, term_groups: Sequence[Sequence[str]]) -> dict[str, object]:
        """Conditions on a record, each with its one parameter."""
        filters: dict[str, object] = {
            "origin = ?": where.origin,
            "station = ?": where.station,
            "parent = ?": where.parent,
            self._one_of("key"): None if where.keys is None else as_list(where.keys),
            "finalize_at <= ?": where.finalize_by,
            "(replace(files, ?, '') <> files)": where.files_contain,
            "(replace(error, ?, '') <> error)": where.error_contains,
            "length(error) > ?": 0 if where.has_error else None,
            self._one_of("file_state"): None if where.file_states is None else as_list(where.file_states),
            "waits_for = ?": where.waits_for,
            "coalesce(entered, created) < ?": where.entered_before,
            "coalesce(entered, created) > ?": where.entered_after,
            "created + 0 >= ?": where.since,
            "created + 0 < ?": where.until,
            _HOLDING_UP: 0 if where.holding_up else None,
        }
        for number, terms in enumerate(term_groups, 1):
            has_term = f"SELECT {number} FROM jobflow_search WHERE {self._one_of('term')} AND record = seq"
            filters[f"({has_term} LIMIT 1) > 0"] = as_list(terms)
        return {condition: value for condition, value in filters.items() if value is not None}

    def _term_groups(self, where: Where) -> list[list[str]]:
        """A record must have a term of each. The rarest comes first, as far as a glance tells."""
        groups = [
            list({self.tag_term(_term("", name, value)) for value in values})
            for name, values in where.tags.items()
        ]
        groups += [] if where.name is None else [[where.name]]
        if len(groups) > 1:
            groups.sort(
                key=lambda terms: -min((self._reach(term, where) for term in terms), default=NO_LIMIT)
            )
        return groups

    def _reach(self, term: str, where: Where) -> int:
        """How far a search gets with a thousand of the records that have a term."""
        order, beyond, sign = (" DESC", "<", -1) if where.newest_first else ("", ">", 1)
        sql = f"SELECT record FROM jobflow_search WHERE term = ? AND record {beyond} ? ORDER BY record{order}"
        start = where.after_seq or (NO_LIMIT if where.newest_first else 0)
        return next((sign * seq for (seq,) in self.rows(f"{sql} LIMIT 1 OFFSET 1000", term, start)), NO_LIMIT)

    def ahead_of(self, item_id: str) -> Record | None:
        line = f"SELECT line FROM jobflow_records WHERE id = ? AND phase + 0 = {BEHIND}"
        others = f"line = ({line}) AND phase < {CANCELLED}"
        sql = f"SELECT {COLUMNS} FROM jobflow_records WHERE {others} ORDER BY place, seq LIMIT 1"
        return next((first for first in self.records(sql, item_id) if first.id != item_id), None)

    def expired(
        self, jobs: Collection[str], states: Collection[str], before: float, limit: int
    ) -> list[tuple[int, int]]:
        """The seq and version of records to prune."""
        phases = phases_of(states)
        if not phases:
            return []
        heads, names = self._heads("ended", phases, jobs)
        conditions = """
            ended < ? AND finalize_at IS NULL AND (parent IS NULL OR (
                SELECT 1 FROM jobflow_records AS whole WHERE whole.id = jobflow_records.parent
            ) IS NULL)
        """
        seqs = self.first_of_each_group("ended", conditions, "ended")
        sql = f"{heads} SELECT seq, version FROM jobflow_records WHERE {self.among('seq', f'{seqs} LIMIT ?')}"
        with self.scanning():
            return self.rows(sql, *names, before, limit, limit)

    def count_ready(self, job: str, tags: Mapping[str, Collection[Tag]], limit: int) -> int:
        if not tags:
            sql = (
                f"SELECT count(*) FROM (SELECT 1 FROM {self.records_by('ready')} WHERE {INDEXES['ready']} "
                f"AND phase IN ({READY}, {SUSPECT}) AND job = ? LIMIT ?) AS found"
            )
            return int(self.rows(sql, job, limit)[0][0])

        terms = [
            as_list(self.tag_term(_term(job, name, value)) for value in values)
            for name, values in tags.items()
        ]
        has_term = f"EXISTS (SELECT 1 FROM jobflow_ready_tags WHERE {self._one_of('term')} AND seq = led.seq)"
        has_others = " AND ".join([has_term] * (len(terms) - 1)) or "TRUE"
        sql = (
            f"SELECT count(*), count(*) FILTER (WHERE {has_others}) "
            f"FROM (SELECT seq FROM jobflow_ready_tags WHERE {self._one_of('term')} LIMIT ?) AS led"
        )
        # Try each tag's index in turn with a growing row limit, so the cost is that of the rarest tag.
        budget = min(max(limit, 1), 1000)
        while True:
            for position, leader in enumerate(terms):
                others = terms[:position] + terms[position + 1 :]
                [(seen, matches)] = self.rows(sql, *others, leader, budget)
                if matches >= limit or seen < budget:
                    return int(min(matches, limit))
            budget *= 8

    def survey(self, scopes: Collection[str]) -> Survey:
        heads, _ = self._heads("ready", [READY, SUSPECT], None)
        sql = f"""
            {heads}
            SELECT head_phase, head_job, (
                SELECT priority FROM {self.records_by("ready")}
                WHERE {INDEXES["ready"]} AND phase = head_phase AND job = head_job
                ORDER BY priority DESC LIMIT 1
            ), CAST(NULL AS DOUBLE PRECISION) FROM heads WHERE head_job IS NOT NULL
            UNION ALL SELECT {DELAYED}, NULL, NULL, coalesce(
                (SELECT 0 FROM jobflow_stirred_lines LIMIT 1),
                (SELECT due FROM {self.records_by("delayed")} WHERE {INDEXES["delayed"]} ORDER BY due LIMIT 1)
            )
            UNION ALL SELECT NULL, list.value, (
                SELECT revision FROM jobflow_notes WHERE scope = list.value AND revision > 0
                ORDER BY revision DESC LIMIT 1
            ), NULL FROM {self.LIST} AS list
        """
        rows = self.rows(sql, as_list(scopes))
        return Survey(
            ready={job: priority for phase, job, priority, _ in rows if phase == READY},
            suspects={job for phase, job, _, _ in rows if phase == SUSPECT},
            next_due=next(due for phase, _, _, due in rows if phase == DELAYED),
            revisions={scope: revision or 0 for phase, scope, revision, _ in rows if phase is None},
        )

    def tally(self, now: float) -> list[Tally]:
        # Each group by itself, with only the sums that it needs, since GROUP BY takes twice as long.
        # A subquery has one column, so several sums come as one text.
        def sums(index: str, *columns: str) -> str:
            return f"""(
                SELECT {" || ' ' || ".join(map(self.AS_TEXT.format, columns))}
                FROM {self.records_by(index)} WHERE {INDEXES[index]} AND phase = head_phase AND job = head_job
            )"""

        open_heads, _ = self._heads("open", range(BEHIND, DONE), None)
        done_heads, _ = self._heads("ended", [DONE], None)
        sql = f"""
            SELECT * FROM ({open_heads} SELECT head_phase, head_job, CASE
                WHEN head_phase IN ({READY}, {SUSPECT}) THEN {sums("open", "count(*)", "min(due)")}
                WHEN head_phase = {DELAYED}
                THEN {sums("open", "count(*)", "min(due)", "count(*) FILTER (WHERE due <= ?)")}
                ELSE {sums("open", "count(*)")}
            END FROM heads WHERE head_job IS NOT NULL) AS unfinished
            UNION ALL SELECT * FROM (
                {done_heads} SELECT head_phase, head_job, {sums("ended", "count(*)")}
                FROM heads WHERE head_job IS NOT NULL
            ) AS done
        """
        with self.scanning():
            rows = self.rows(sql, now)
        tallies: dict[tuple[str, str], Tally] = {}
        for phase, job, text in rows:
            count, *more = text.split()
            total = int(count)
            tally = tallies.get((job, STATES[phase])) or Tally(job, STATES[phase], 0, 0, None)
            if phase == BEHIND:
                tally = tally._replace(behind=total)
            elif phase <= DELAYED:
                oldest, due = float(more[0]), int(more[1]) if phase == DELAYED else total
                oldest = oldest if tally.oldest_due is None else min(oldest, tally.oldest_due)
                tally = tally._replace(due=tally.due + due, oldest_due=oldest)
            tallies[job, tally.state] = tally._replace(total=tally.total + total)
        return list(tallies.values())

    def notes(self, scope: str, names: Collection[str] | None, after: int) -> list[Note]:
        sql = "SELECT scope, name, body, revision FROM jobflow_notes WHERE scope = ? AND "
        if names is None:
            rows = self.rows(sql + "revision > ? AND revision > 0 ORDER BY revision", scope, after)
        else:
            sql += f"revision + 0 > ? AND {self._one_of('name')} ORDER BY revision + 0"
            rows = self.rows(sql, scope, after, as_list(names))
        return list(map(Note._make, rows))

    def _one_of(self, column: str) -> str:
        return self.among(column, f"SELECT value FROM {self.LIST}")

    def _heads(
        self, index: str, phases: Sequence[int], names: Collection[str] | None
    ) -> tuple[str, list[str]]:
        """SQL and parameters for the table `heads`: each phase with each named job, or with each of its own.

        It jumps through the index from one job to the next, so it costs the same for any number of records.
        """
        table = "WITH RECURSIVE heads (head_phase, head_job) AS"
        wanted = f"(VALUES {', '.join(f'({phase})' for phase in phases)}) AS wanted"
        if names is not None:
            pairs = f"SELECT column1, list.value FROM {self.LIST} AS list CROSS JOIN {wanted}"
            return f"{table} ({pairs})", [as_list(dict.fromkeys(names))]
        jobs = f"SELECT job FROM {self.records_by(index)} WHERE {INDEXES[index]}"
        return (
            f"""{table} (
                SELECT column1, ({jobs} AND phase = column1 ORDER BY job LIMIT 1) FROM {wanted}
                UNION ALL
                SELECT head_phase, ({jobs} AND phase = head_phase AND job > head_job ORDER BY job LIMIT 1)
                FROM heads WHERE head_job IS NOT NULL
            )""",
            [],
        )


def _numbers(values: Iterable[int]) -> str:
    return ", ".join(map(str, values))


def _term(job: str, name: str, value: Tag) -> str:
    """A job's tag as the migrations' triggers spell it. The quote keeps "1" apart from 1."""
    text = '"' + value if isinstance(value, str) else json.dumps(value)
    return f"{len(job)}:{job}{len(name)}:{name}{text}"


def _index_for(where: Where) -> str | None:
    usable = {
        "held": where.best_first,
        "keys": where.keys is not None,
        "parts": where.parent is not None,
        "finalizing": where.finalize_by is not None,
        "search": where.tags or where.name is not None,
        "created": where.since is not None or where.until is not None,
    }
    return next((index for index, is_usable in usable.items() if is_usable), None)
