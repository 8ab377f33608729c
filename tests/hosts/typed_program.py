"""A user's program for type checkers. Each must find an error in the lines marked "wrong", and no other."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, assert_type

from jobflow import Condition, Context, Engine, Found, Item, Job, Lane, Poller, blocking


@dataclass
class Invoice:
    total: Decimal


@dataclass
class Order:
    name: str


def book(item: Item[Invoice]) -> Order:
    assert_type(item.data.total, Decimal)
    return Order(item.data.name)  # wrong


async def untyped(item: Item) -> None:
    assert_type(item.data, Any)


def of_two(item: Item, other: int) -> None: ...
def of_text(item: str) -> None: ...


class Rows(Poller):
    def poll(self, context: Context) -> Iterator[Found]:
        yield Found(1)


class Open(Condition):
    async def holds(self, context: Context) -> bool:
        return True


jobs = [
    Job("a", book, data=Invoice, poller=Rows(), start=Open()),
    Job("b", untyped, data=Order),
    Job("c", lambda item: item.data["n"]),
    Job("d", lambda: None),
    Job("e", lambda item: item.data.total, data=Invoice),
    Job.manual("f"),
]
Engine(jobs, store=":memory:")
blocking.Engine([Lane(jobs)], store=":memory:").submit(jobs[0], Invoice(Decimal(1)), delay="1m")

Job("g", book, data=Order)  # wrong
Job("h", of_two)  # wrong
Job("i", of_text)  # wrong
