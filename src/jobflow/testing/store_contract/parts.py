"""Parents that wait for their parts."""

import anyio

from jobflow.protocols.store import Claim, Record, Store, Transition, Where
from jobflow.testing.store_contract.support import NOW, STATION, add, expect, fetch, ids, record


async def _split(store: Store, name: str, count: int) -> list[Record]:
    [parent] = await add(store, record(name, state="running"))
    waiting = parent._replace(state="waiting", due=NOW + 10**9, waits_for="parts")
    parts = [record(f"{name}{n}", job="b", parent=name) for n in range(count)]
    await store.exchange([Transition(waiting, parts)], [], STATION, NOW)
    return list(await store.find(Where(parent=name)))


def _ended(part: Record, state: str = "done") -> Record:
    return part._replace(state=state, ended=NOW)


async def _ready(store: Store) -> list[str]:
    return ids(await store.find(Where(job="a", ready=True)))


class PartsContract:
    """What a store must do with `parent` and `waits_for`."""

    async def test_parts_are_found_by_their_parent_in_order(self, store: Store) -> None:
        await _split(store, "other", 1)
        parts = await _split(store, "p", 3)

        expect(ids(parts), ["p0", "p1", "p2"])
        expect(ids(await store.find(Where(parent="p", after_seq=parts[0].seq), 1)), ["p1"])

    async def test_a_parent_is_ready_once_its_last_part_is_closed(self, store: Store) -> None:
        first, second = await _split(store, "p", 2)
        waiting = await fetch(store, "p")
        filing = _ended(second)._replace(files="{}", file_state="filing")

        await store.update([_ended(first, "failed"), filing], NOW)
        expect(await _ready(store), [])

        await store.commit([Transition(filing.as_updated()._replace(file_state="filed"))], NOW + 5)
        expect((await _ready(store), await fetch(store, "p")), (["p"], waiting._replace(due=NOW + 5)))

    async def test_a_parent_without_open_parts_is_ready_at_once(self, store: Store) -> None:
        await _split(store, "p", 0)

        expect(await _ready(store), ["p"])

    async def test_the_exchange_that_ends_the_last_part_can_claim_the_parent(self, store: Store) -> None:
        [part] = await _split(store, "p", 1)
        await store.renew_lease(STATION, 600, NOW)

        expect(ids((await store.exchange([_ended(part)], [Claim("a", 1)], STATION, NOW)).claimed), ["p"])

    async def test_last_parts_that_end_at_the_same_time_wake_their_parent(self, store: Store) -> None:
        names = [f"p{n}-" for n in range(15)]
        for name in names:
            async with anyio.create_task_group() as tasks:
                for part in await _split(store, name, 3):
                    tasks.start_soon(store.update, [_ended(part)], NOW)

        expect(await _ready(store), names)

    async def test_a_part_is_pruned_only_once_its_parent_has_gone(self, store: Store) -> None:
        await store.update([_ended(part) for part in await _split(store, "p", 1)], NOW)
        await add(store, record("part of a part", job="b", state="done", parent="p0"))

        for state in ("held", "failed", "done"):
            parent = (await fetch(store, "p"))._replace(state=state, ended=None if state == "held" else NOW)
            await store.update([parent._replace(waits_for=None)], NOW)
            expect(await store.prune(["b"], ["done"], NOW + 1, 10), 0)
        await store.delete([await fetch(store, "p")])
        expect([await store.prune(["b"], ["done"], NOW + 1, 10) for _ in range(2)], [1, 1])
