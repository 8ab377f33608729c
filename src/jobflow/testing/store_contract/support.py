"""What the parts of the contract share."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

from jobflow.protocols.store import Claim, Record, Store

NOW = 1_700_000_000.25
STATION = "station-1"
#: Text that breaks careless quoting, matching or encoding.
AWKWARD = 'it\'s "%s" _?$1 \\n\n{ünï,} 請求書 🧾 '
#: The most entries that a list of ids, keys or names may hold.
LONGEST_LIST = 100_000

_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = _short.maxdict = _short.maxset = 30
_short.maxother = _short.maxstring = 1000


def expect(actual: object, expected: object) -> None:
    """pytest explains a failed `assert` only in the modules that it collects, and this is not one."""
    __tracebackhide__ = True
    if actual != expected:
        raise AssertionError(f"expected {_short.repr(expected)}\n but got {_short.repr(actual)}")


def record(name: str, **fields: Any) -> Record:
    """A record of the job "a" that is due now, but for the given fields."""
    job = fields.get("job", "a")
    ended = NOW if fields.get("state") in ("done", "failed", "cancelled") else None
    plain = Record(name, job, NOW, 0, None, None, None, job, "waiting", NOW, ended=ended)
    return plain._replace(**fields)


def ids(records: Iterable[Record]) -> list[str]:
    return [each.id for each in records]


async def add(store: Store, *records: Record) -> Sequence[Record]:
    return await store.add(records, NOW)


async def fetch(store: Store, name: str) -> Record:
    return (await store.get([name]))[name]


async def claim(store: Store, *claims: Claim, station: str = STATION) -> Sequence[Record]:
    await store.renew_lease(station, 600, NOW)
    return (await store.exchange([], claims, station, NOW)).claimed
