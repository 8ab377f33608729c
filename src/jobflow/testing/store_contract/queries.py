"""Finding and counting records."""

from collections.abc import Collection

from jobflow.protocols.store import SUSPECT_CRASHES, Claim, Store, Tally, Where
from jobflow.testing.store_contract.support import AWKWARD, NOW, add, claim, expect, ids, record
from jobflow.values.data import MAX_TAG_LENGTH, Tag, encode_tags


class QueryContract:
    """What `find`, `count_ready` and `tally` must do."""

    async def test_every_field_of_a_search_must_hold(self, store: Store) -> None:
        await add(
            store,
            record("1", key="k", files='["a_b.pdf"]', file_state="queued"),
            record("2", job="b", origin="a", state="running", station="x", key=AWKWARD),
            record(
                "3", job="b", state="running", station="y", key="k", files='["A%B.pdf"]', file_state="odd"
            ),
            record("4", state="done", station="x", finalize_at=NOW, files="[]", file_state=AWKWARD),
            record("5", due=NOW + 1, priority=9),
            record("6", crashes=SUSPECT_CRASHES, priority=9),
            record("7", job="b", state="failed", finalize_at=NOW + 1),
        )
        answers = [
            (Where(), "1234567"),
            (Where(job="b"), "237"),
            (Where(job="B"), ""),
            (Where(origin="a"), "12456"),
            (Where(states=["waiting", "failed"]), "1567"),
            (Where(states=["done", "running"]), "234"),
            (Where(states=[]), ""),
            (Where(ready=True), "16"),
            (Where(ready=True, job="b"), ""),
            (Where(ready=True, states=["running"]), ""),
            (Where(station="x"), "24"),
            (Where(station="x", states=["running"]), "2"),
            (Where(origin="a", keys=["k", AWKWARD, "unknown"]), "12"),
            (Where(origin="a", keys=["k", AWKWARD], job="b"), "2"),
            (Where(origin="a", keys=[]), ""),
            (Where(finalize_by=NOW), "4"),
            (Where(finalize_by=NOW + 1, origin="b"), "7"),
            (Where(files_contain="a_b"), "1"),
            (Where(files_contain="%", states=["running"]), "3"),
            (Where(file_states=["queued", AWKWARD]), "14"),
            (Where(file_states=["queued", "odd"], states=["running"]), "3"),
            (Where(file_states=[AWKWARD], finalize_by=NOW + 1), "4"),
            (Where(file_states=[]), ""),
        ]
        for where, names in answers:
            expect((where, ids(await store.find(where))), (where, list(names)))

    async def test_pages_follow_each_other_in_order_of_arrival(self, store: Store) -> None:
        states = ("waiting", "done", "held", "running", "failed")
        stored = await add(
            store,
            *(
                record(str(n), job="abc"[n % 3], state=states[n % 5], priority=n % 4, finalize_at=NOW - n)
                for n in range(60)
            ),
        )
        searches = [
            (Where(), list(stored)),
            (Where(finalize_by=NOW), list(stored)),
            (Where(states=["waiting", "held"]), [r for r in stored if r.state in ("waiting", "held")]),
            (Where(job="b", ready=True), [r for r in stored if (r.job, r.state) == ("b", "waiting")]),
        ]
        for where, matches in searches:
            for start in range(0, len(matches) + 1, 3):
                after_seq = matches[start - 1].seq if start else 0
                page = await store.find(where._replace(after_seq=after_seq), 3)
                expect(ids(page), ids(matches[start : start + 3]))

    async def test_ready_records_are_counted_up_to_a_limit(self, store: Store) -> None:
        await add(store, record("1"), record("2"), record("suspect", crashes=SUSPECT_CRASHES))
        await add(store, record("later", due=NOW + 1), record("held", state="held"), record("b", job="b"))

        expect([await store.count_ready("a", {}, limit) for limit in (1, 3, 9)], [1, 3, 3])

    async def test_a_tag_matches_by_type_and_exact_value(self, store: Store) -> None:
        longest = "".join(chr(0x1F300 + n * 37 % 700) for n in range(MAX_TAG_LENGTH))
        values: list[Tag] = [1, True, "1", "true", 0, False, "", 2**63 - 1, 2**63 - 2, AWKWARD, longest]
        for name in (AWKWARD, longest):
            tagged = [record(f"{name[0]}{n}", tags=encode_tags({name: v})) for n, v in enumerate(values)]
            await add(store, *tagged)

            counts = [await store.count_ready("a", {name: [value]}, 9) for value in values]

            expect(counts, [1] * len(values))

    async def test_a_record_needs_one_of_the_values_for_every_tag(self, store: Store) -> None:
        pairs = [("x", 1), ("x", 2), ("y", 1), ("z", 1)]
        await add(store, *(record(f"{k}{n}", tags=encode_tags({"kind": k, "n": n})) for k, n in pairs))
        await add(store, record("untagged"), record("b", job="b", tags=encode_tags({"kind": "x"})))
        answers: list[tuple[dict[str, Collection[Tag]], int]] = [
            ({"kind": ["x"]}, 2),
            ({"kind": ["x", "x"]}, 2),
            ({"kind": ["x", "y"], "n": [1]}, 2),
            ({"kind": ["y"], "n": [2]}, 0),
            ({"kind": []}, 0),
            ({"kind": ["x"], "unknown": [1]}, 0),
        ]
        for tags, count in answers:
            expect((tags, await store.count_ready("a", tags, 9)), (tags, count))

    async def test_the_one_match_behind_a_backlog_of_near_misses_is_counted(self, store: Store) -> None:
        near_misses = [record(str(n), tags=encode_tags({"x": n % 2, "y": 1 - n % 2})) for n in range(2400)]
        await add(store, *near_misses, record("both", tags=encode_tags({"x": 1, "y": 1})))

        expect(await store.count_ready("a", {"x": [1], "y": [1]}, 2), 1)
        expect(await store.count_ready("a", {"x": [1]}, 1100), 1100)

    async def test_tag_counts_follow_a_record_through_its_life(self, store: Store) -> None:
        async def counts() -> list[int]:
            asked = (("a", "old"), ("b", "old"), ("b", "new"))
            return [await store.count_ready(job, {"t": [value]}, 9) for job, value in asked]

        await add(store, record("1", tags=encode_tags({"t": "old"}), due=NOW + 1))
        expect(await counts(), [0, 0, 0])
        await store.survey(NOW + 1)
        expect(await counts(), [1, 0, 0])
        [running] = await claim(store, Claim("a", 1))
        expect(await counts(), [0, 0, 0])
        await store.update([running._replace(job="b", state="waiting")], NOW + 1)
        expect(await counts(), [0, 1, 0])
        [moved] = await store.find(Where())
        await store.update([moved._replace(tags=encode_tags({"t": "new"}))], NOW + 1)
        expect(await counts(), [0, 0, 1])
        await store.delete(await store.find(Where()))
        expect(await counts(), [0, 0, 0])

    async def test_the_tally_counts_each_job_and_state(self, store: Store) -> None:
        await add(
            store,
            record("ready", due=NOW - 1),
            record("suspect", due=NOW - 2, crashes=SUSPECT_CRASHES),
            record("due but not surveyed", due=NOW + 5),
            record("later", due=NOW + 6),
            record("b later", job="b", due=NOW + 7),
            *(record(state, state=state) for state in ("running", "held", "failed", "cancelled", "done")),
            record("done too", state="done"),
        )

        expect(
            set(await store.tally(NOW + 5)),
            {
                Tally("a", "waiting", 4, 3, NOW - 2),
                Tally("b", "waiting", 1, 0, NOW + 7),
                *(Tally("a", state, 1, 0, None) for state in ("running", "held", "failed", "cancelled")),
                Tally("a", "done", 2, 0, None),
            },
        )
