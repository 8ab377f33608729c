"""Finding records as an operator does, and renaming a job."""

from typing import Any

from jobflow.protocols.store import Store, Where
from jobflow.testing.store_contract.support import AWKWARD, NOW, add, expect, fetch, ids, record
from jobflow.values.data import encode_tags


async def _found(store: Store, **filters: Any) -> str:
    """The ids, which must be the same when they are counted, and read a page at a time in either order."""
    where = Where(**filters)
    found = ids(await store.find(where))
    expect(await store.count(where), len(found))
    for newest_first in (False, True):
        paged, asked = [], where._replace(newest_first=newest_first)
        while page := await store.find(asked, 1):
            paged += ids(page)
            asked = asked._replace(after_seq=page[0].seq, after_created=page[0].created)
        expect(paged, found[::-1] if newest_first else found)
    return "".join(found)


class SearchContract:
    """What `find` and `count` must do with an operator's filters, and what `rename` must."""

    async def test_records_are_found_by_their_tags_and_names_in_any_state(self, store: Store) -> None:
        await add(
            store,
            record("1", tags=encode_tags({AWKWARD: 1, "b": "x"}), names='["n"]', state="done"),
            record("2", tags=encode_tags({AWKWARD: "1"}), names='["m","n"]', state="failed"),
            record("3", tags=encode_tags({AWKWARD: True, "b": "x"}), job="b"),
            record("4", tags=encode_tags({AWKWARD: 1})),
        )

        expect(await _found(store, tags={AWKWARD: [1]}), "14")
        expect(await _found(store, tags={AWKWARD: [True, "1", 1]}), "1234")
        expect(await _found(store, tags={AWKWARD: [True, 1], "b": ["x"]}), "13")
        expect(await _found(store, tags={"b": ["x"]}, job="b", states=["waiting"]), "3")
        expect(await _found(store, name="n"), "12")
        expect(await _found(store, name="n", tags={AWKWARD: ["1"]}), "2")

        await store.update([(await fetch(store, "4"))._replace(tags='{"b":"x"}', names='["n"]')], NOW)
        await store.delete([await fetch(store, "1")])
        expect((await _found(store, tags={AWKWARD: [1]}), await _found(store, name="n")), ("", "24"))

    async def test_records_are_found_by_time_key_and_error(self, store: Store) -> None:
        await add(
            store,
            record("1", created=NOW + 2, key="k", error=AWKWARD),
            record("2", created=NOW, key="k", job="b", state="done"),
            record("3", created=NOW + 1, error="other"),
            record("4", created=NOW + 1),
        )

        expect(await _found(store, since=NOW), "2341")
        expect(await _found(store, since=NOW + 1, until=NOW + 2), "34")
        expect(await _found(store, until=NOW + 2, states=["done"]), "2")
        expect(await _found(store, keys=["k"]), "12")
        expect(await _found(store, keys=["k"], since=NOW + 1), "1")
        expect(await _found(store, error_contains=AWKWARD[3:]), "1")
        expect(await _found(store, has_error=True, states=["waiting"]), "13")
        expect(await _found(store, states=["waiting"]), "134")

    async def test_the_best_held_records_come_first(self, store: Store) -> None:
        priorities = {"1": 0, "2": 5, "3": 0, "4": 5}
        await add(
            store,
            *(record(n, state="held", priority=p, tags=encode_tags({"n": n})) for n, p in priorities.items()),
        )
        best = Where("a", states=["held"], best_first=True)

        expect(ids(await store.find(best, 3)), ["2", "4", "1"])
        expect(ids(await store.find(best._replace(tags={"n": ["3", "4"]}))), ["4", "3"])

    async def test_a_renamed_job_keeps_its_records_and_keys(self, store: Store) -> None:
        before = await add(
            store,
            record("1", key="k", tags='{"t":1}'),
            record("2", key="taken"),
            record("3", job="b", failed_in="a"),
            record("4", job=AWKWARD, key="taken"),
        )

        await store.rename("a", AWKWARD)

        first, second, third = (each.as_updated() for each in before[:3])
        names: dict[str, Any] = {"job": AWKWARD, "origin": AWKWARD}
        after = [
            first._replace(**names),
            second._replace(key=None, **names),
            third._replace(failed_in=AWKWARD),
        ]
        expect(list(await store.find(Where())), [*after, before[3]])
        expect(await store.count_ready(AWKWARD, {"t": [1]}, 9), 1)
