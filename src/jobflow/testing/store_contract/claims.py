"""Readiness, claims and leases."""

import anyio

from jobflow.protocols.store import SUSPECT_CRASHES, Claim, Store, Where
from jobflow.testing.store_contract.support import NOW, STATION, add, claim, expect, fetch, ids, record


class ClaimContract:
    """What `exchange`, `survey` and the leases must do."""

    async def test_a_claim_starts_an_attempt(self, store: Store) -> None:
        first, _ = await add(store, record("1", attempt=2, data="7"), record("2", job="b", deadline=NOW))

        timed, untimed = await claim(store, Claim("a", 1, timeout=30), Claim("b", 1))

        started = first._replace(state="running", attempt=3, station=STATION, started=NOW)
        expect(timed, started._replace(deadline=NOW + 30, version=first.version + 1))
        expect(await fetch(store, "1"), timed)
        expect(untimed.deadline, None)

    async def test_claims_go_by_priority_and_then_arrival(self, store: Store) -> None:
        priorities = [0, 2**31 - 1, -(2**31) + 1, 0, 5, 5]
        await add(store, *(record(str(n), priority=p, due=NOW - n) for n, p in enumerate(priorities)))

        expect(ids(await claim(store, Claim("a", 4))), ["1", "4", "5", "0"])
        expect(ids(await claim(store, Claim("a", 0))), [])
        expect(ids(await claim(store, Claim("a", 4))), ["3", "2"])

    async def test_only_ready_records_of_the_job_are_claimed(self, store: Store) -> None:
        states = ("running", "held", "done", "failed", "cancelled", "waiting")
        await add(store, *(record(state, state=state) for state in states))
        await add(store, record("later", due=NOW + 1), record("moved on", origin="a", job="b"))

        expect(ids(await claim(store, Claim("a", 99))), ["waiting"])

    async def test_a_delayed_record_becomes_ready_at_a_survey(self, store: Store) -> None:
        await add(store, record("1", due=NOW + 10, priority=3), record("2", due=NOW + 20))
        await store.renew_lease(STATION, 600, NOW)

        early = await store.survey(NOW + 9)
        expect((dict(early.ready), early.next_due), ({}, NOW + 10))
        expect(ids((await store.exchange([], [Claim("a", 9)], STATION, NOW + 10)).claimed), [])

        on_time = await store.survey(NOW + 10)
        expect((dict(on_time.ready), on_time.next_due), ({"a": 3}, NOW + 20))
        expect(ids((await store.exchange([], [Claim("a", 9)], STATION, NOW + 10)).claimed), ["1"])

    async def test_becoming_ready_does_not_make_an_update_stale(self, store: Store) -> None:
        [delayed] = await add(store, record("1", due=NOW + 10))
        await store.survey(NOW + 10)

        expect(list(await store.update([delayed._replace(state="held")], NOW + 10)), [])

    async def test_a_survey_gives_each_job_with_work_and_its_top_priority(self, store: Store) -> None:
        await add(
            store,
            record("1", priority=-2),
            record("2", priority=-1),
            record("3", priority=9, crashes=SUSPECT_CRASHES),
            record("4", job="b", priority=4),
            record("5", job="c", crashes=SUSPECT_CRASHES, due=NOW + 1),
            record("6", job="d", state="held", due=NOW + 5),
        )

        survey = await store.survey(NOW + 1)

        expect(dict(survey.ready), {"a": -1, "b": 4})
        expect((sorted(survey.suspects), survey.next_due), (["a", "c"], None))

    async def test_suspects_are_claimed_only_when_asked_for(self, store: Store) -> None:
        suspect = record("suspect", crashes=SUSPECT_CRASHES)
        await add(store, suspect, *(record(name, crashes=SUSPECT_CRASHES - 1) for name in "12"))

        expect(ids(await claim(store, Claim("a", 1))), ["1"])
        expect(ids(await claim(store, Claim("a", 9, suspects=True))), ["suspect"])

    async def test_an_exchange_updates_before_it_claims(self, store: Store) -> None:
        await add(store, record("1"), record("2"), record("3"))
        [running] = await claim(store, Claim("a", 9, concurrency=1))
        next_step = running._replace(job="b", state="waiting")

        result = await store.exchange([next_step], [Claim("a", 9, 1), Claim("b", 9, 1)], STATION, NOW)

        expect((list(result.stale), ids(result.claimed)), ([], ["2", "1"]))

    async def test_an_attempt_that_was_taken_over_cannot_record_a_result(self, store: Store) -> None:
        await add(store, record("1"))
        [lost] = await claim(store, Claim("a", 1))
        await store.update([lost._replace(state="waiting")], NOW)
        [valid] = await claim(store, Claim("a", 1), station="station-2")

        result = await store.exchange([lost._replace(state="done", ended=NOW)], [], STATION, NOW)

        expect(list(result.stale), ["1"])
        expect(await fetch(store, "1"), valid)

    async def test_concurrency_counts_every_station_and_earlier_claims(self, store: Store) -> None:
        await add(store, *(record(name) for name in "1234"), record("s", crashes=SUSPECT_CRASHES))
        await claim(store, Claim("a", 2), station="station-2")

        expect(ids(await claim(store, Claim("a", 9, concurrency=1))), [])
        expect(ids(await claim(store, Claim("a", 9, 3), Claim("a", 9, 3, suspects=True))), ["3"])

    async def test_racing_stations_share_no_record_and_keep_to_the_concurrency(self, store: Store) -> None:
        await add(store, *(record(f"{job}{n}", job=job) for job in "abc" for n in range(30)))
        claimed = []

        async def race(n: int) -> None:
            claims = [Claim("a", 2, concurrency=5), Claim("b", 2, concurrency=7), Claim("c", 2)]
            claimed.extend(ids(await claim(store, *claims[:: 1 if n % 2 else -1], station=str(n))))

        async with anyio.create_task_group() as tasks:
            for n in range(10):
                tasks.start_soon(race, n)

        expect(sorted(claimed), sorted(ids(await store.find(Where(states=["running"])))))
        expect([sum(name[0] == job for name in claimed) for job in "abc"], [5, 7, 20])

    async def test_a_station_without_a_live_lease_updates_but_claims_nothing(self, store: Store) -> None:
        first, _ = await add(store, record("1"), record("2"))
        await store.renew_lease("lapsed", 0, NOW)
        await store.renew_lease("ended", 600, NOW)
        await store.end_lease("ended")

        for station in ("unknown", "lapsed", "ended"):
            expect(ids((await store.exchange([], [Claim("a", 9)], station, NOW)).claimed), [])
        expect(list((await store.exchange([first], [], "lapsed", NOW)).stale), [])

    async def test_renewing_gives_the_leases_as_they_were_before(self, store: Store) -> None:
        expect(list(await store.renew_lease("1", 0, NOW)), [])

        [lapsed] = await store.renew_lease("1", 600, NOW)
        [live] = await store.leases(NOW)

        expect((lapsed.station, lapsed.remaining <= 0), ("1", True))
        expect((live.station, 540 < live.remaining <= 600), ("1", True))
        expect(round(live.remaining + live.silent_for, 3), 600)

    async def test_a_lapsed_lease_stays_until_it_is_ended(self, store: Store) -> None:
        await store.renew_lease("1", 0, NOW)
        await store.renew_lease("2", 600, NOW)
        expect(sorted(lease.station for lease in await store.leases(NOW)), ["1", "2"])

        await store.end_lease("1")
        await store.end_lease("unknown")

        expect([lease.station for lease in await store.leases(NOW)], ["2"])
