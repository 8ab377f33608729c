"""An operator, who searches for items and does to them whatever their habits allow."""

import asyncio
from contextlib import suppress

from jobflow import Client, FolderUnavailableError, NotFoundError, StateError, StoreUnavailableError

_CLAIM = 3


async def operate(world, process):
    client = Client(
        world.store_for(process),
        jobs=world.jobs_for(process, 0),
        clock=process.clock,
        patience=3,
        **world.settings_for(process, 0),
    )
    operator = Operator(world, client)
    while world.is_stormy:
        await asyncio.sleep(world.random.choice([0, 0.5, 2, 4]))
        with suppress(StateError, NotFoundError, StoreUnavailableError, FolderUnavailableError, TimeoutError):
            await operator.act()


async def retry(world, client, item, **changes):
    await _renewing(world, item, client.retry(item, **changes))


async def _renewing(world, item, call):
    asked = world.scheduler.now
    await call
    # With another filing of the same content, there is no telling whose file is being deleted.
    for content in () if world.scenario.deduplicate else world.contents_of(item.id):
        world.ledger.renewed[content] = max(asked, world.ledger.renewed[content])


class Operator:
    def __init__(self, world, client):
        self._world, self._client = world, client
        self._random, self._habits = world.random, world.scenario.habits

    def _tends_to(self, habit, chance):
        return habit in self._habits and self._random.random() < chance

    async def act(self):
        world, client = self._world, self._client
        items = await self._search()
        if not items or not world.is_stormy:
            return
        item = self._random.choice(items)
        if self._tends_to("erase", 0.15) and item.parent is None and world.seen_by(item.id):
            await self._erase(item)
        elif self._tends_to("correct", 0.25):
            await _renewing(world, item, client.move(item, "first", data="moved"))
        elif self._tends_to("work in bulk", 0.3):
            await self._in_bulk(item)
        elif unfinished := [item for item in items if item.state != "done"]:
            await self._attend_to(self._random.choice(unfinished))

    async def _search(self):
        found = list(page := await self._client.items(limit=4))
        while len(page) == 4:
            found += (page := await self._client.items(limit=4, after=page[-1]))
        if len({item.id for item in found}) < len(found):
            self._world.scheduler.fail("unstable pages", [item.id for item in found])
        return found

    async def _attend_to(self, item):
        client = self._client
        if item.state == "held" and self._random.random() < 0.6:
            await (self._claim(item.job) if self._tends_to("claim", 0.8) else client.release(item))
        elif item.state in ("failed", "cancelled", "held") and self._tends_to("retry", 0.9):
            await retry(self._world, client, item, data="corrected" if "correct" in self._habits else None)
        elif item.state != "cancelled" and self._tends_to("cancel", 0.5):
            await client.cancel(item, reason="not ours")
        elif self._random.random() < 0.2:
            item = await client.wait(item, 2)
            if item.ended_at is None and item.state != "held":
                self._world.scheduler.fail("waited too little", item.id)

    async def _in_bulk(self, item):
        client = self._client
        if self._tends_to("correct", 0.4):
            await client.move_all(item.job, item.state, to="first")
        elif self._tends_to("cancel", 0.3):
            await client.cancel_all(item.job, item.state)
        elif "retry" in self._habits and item.parent is None:
            await client.retry_all(item.job, "failed")

    async def _claim(self, job):
        """Two clerks ask at once."""
        client = self._client
        asking = (client.claim(job, by=clerk, lease=_CLAIM) for clerk in ("clerk 1", "clerk 2"))
        answers = await asyncio.gather(*asking, return_exceptions=True)
        for error in (answer for answer in answers if isinstance(answer, BaseException)):
            raise error
        a, b = answers
        if a and b and a.id == b.id and abs(a.claimed_until - b.claimed_until).total_seconds() < _CLAIM:
            self._world.scheduler.fail("claimed twice", a.id)
        for item in filter(None, answers):
            call = self._random.choice([client.release, client.release, client.unclaim, client.extend_claim])
            await call(item, by=item.claimed_by, **({"lease": _CLAIM} if call == client.extend_claim else {}))

    async def _erase(self, item):
        ledger, seen = self._world.ledger, self._world.seen_by(item.id)
        self._world.say("operator", "erases", item.record)
        ledger.erasable[item.id] = seen
        await self._client.erase(item)
        ledger.erased.add(item.id)
