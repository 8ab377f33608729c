from __future__ import annotations

import dataclasses
import enum
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Generic, Literal, NotRequired, TypedDict, TypeVar
from uuid import UUID

import attrs
import pytest
from support.invoices import Invoice, double

from jobflow import (
    Client,
    ConfigError,
    Deliver,
    Engine,
    Found,
    Job,
    Kind,
    Part,
    Poller,
    Registry,
    Split,
    load_jobs,
)
from jobflow.pollers import Query

pydantic = pytest.importorskip("pydantic")


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 2


@attrs.frozen
class Line:
    count: int = attrs.field(validator=attrs.validators.gt(0))
    price: Decimal


@dataclass
class Everything:
    lines: list[Line] = field(default_factory=list)
    paid: bool = False
    note: str = ""
    day: date | None = None
    at: datetime | None = None
    span: timedelta = timedelta(0)
    id: UUID | None = None
    path: Path | None = None
    colour: Colour = Colour.RED
    level: Level = Level.HIGH
    rates: dict[int, Decimal] = field(default_factory=dict)
    marks: frozenset[str] = frozenset()
    pair: tuple[str, int] = ("", 0)
    kind: Literal[1, "credit"] = 1
    either: Line | int | None = None
    child: Everything | None = None


class Typed(TypedDict):
    total: Decimal
    day: NotRequired[date]


class Rate(enum.Enum):
    FULL = Decimal("0.2")


T = TypeVar("T")


@dataclass
class Box(Generic[T]):
    content: T


Node = dataclasses.make_dataclass("Node", [("kids", list["Node"]), ("when", datetime | date), ("rate", Rate)])


class Model(pydantic.BaseModel):
    written: int = pydantic.Field(0, serialization_alias="W")
    read: int = pydantic.Field(0, validation_alias="R")
    total: Decimal = pydantic.Field(alias="Total", gt=0)
    day: date | None = None


FULL = Everything(
    *([Line(2, Decimal("0.10"))], True, "é", date(2030, 1, 2), datetime(2030, 1, 2, 3, tzinfo=UTC)),
    *(timedelta(seconds=-1.5), UUID(int=7), Path("a/b"), Colour.RED, Level.HIGH, {19: Decimal("0.19")}),
    *(frozenset("ab"), ("a", 1), "credit", Line(1, Decimal(1)), Everything()),
)


@pytest.mark.parametrize(
    ("model", "value"),
    [
        (Everything, FULL),
        (Line, Line(1, Decimal("12345678901234567890.10"))),
        (Typed, {"total": Decimal("1.10"), "day": date(2030, 1, 2)}),
        (Typed, {"total": Decimal(1)}),
        (Box[Decimal], Box(Decimal(1))),
        (Node, Node([Node([], date(2030, 1, 2), Rate.FULL)], date(2030, 1, 2), Rate.FULL)),
        (Model, Model(Total=Decimal("1.10"), day=date(2030, 1, 2), written=1, R=2)),
    ],
)
async def test_a_value_comes_back_the_same_in_each_step(model, value):
    seen = []
    step = lambda item: seen.append(item.data) or item.data  # noqa: E731
    engine = Engine([Job("a", step, data=model, then="b"), Job("b", step, data=model)], store=":memory:")
    await engine.submit("a", value)
    await engine.drain(raise_errors=True)
    assert seen == [value, value]
    assert repr(seen[1]).replace("'b', 'a'", "'a', 'b'") == repr(value).replace("'b', 'a'", "'a', 'b'")


MISFITS = [
    (Everything, {"paid": "false"}, "data.paid: 'false' is not a valid bool"),
    (Everything, {"note": None}, "data.note: None is not a valid str"),
    (Everything, {"lines": [{"count": 2.9, "price": 1}]}, "data.lines[0].count: 2.9 is not a valid int"),
    (Everything, {"lines": [{"count": 0, "price": 1}]}, "data.lines[0]: 'count' must be > 0"),
    (Everything, {"lines": [{"count": 1, "price": "1,50"}]}, "price: '1,50' is not a valid Decimal"),
    (Everything, {"lines": [{"count": 1}]}, "data.lines[0].price is missing"),
    (Everything, {"marks": "abc"}, "data.marks: 'abc' is not a valid"),
    (Everything, {"pair": "ab"}, "data.pair: 'ab' is not a valid"),
    (Everything, {"kind": True}, "data.kind: True is not a valid"),
    (Everything, {"colour": "blue"}, "data.colour: 'blue' is not a valid Colour"),
    (Everything, {"day": "2030-02-30"}, "data.day: '2030-02-30' is not a valid date"),
    (Everything, {"child": {"payd": True}}, "data.child.payd is not one of its fields"),
    (Everything, None, "data: None is not a valid Everything"),
    (Typed, {"total": "NaN"}, "data.total: 'NaN' is not a valid Decimal"),
    (Typed, {}, "data.total is missing"),
    (Model, {"Total": -1}, "data.Total: Input should be greater than 0"),
]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("model", "data", "message"), MISFITS)
async def test_a_misfit_is_refused_where_the_job_is_known_and_else_fails_at_once(
    model, data, message, tmp_path
):
    job = Job("book", lambda: pytest.fail("It ran"), data=model)
    async with Client(tmp_path / "db") as client:
        engine = Engine([job], store=tmp_path / "db")
        for call in (
            engine.submit("book", data),
            client.submit(job, data),
            engine.submit_many("book", [data]),
        ):
            with pytest.raises(ConfigError) as refusal:
                await call
            assert message in str(refusal.value)
        await client.submit("book", data)
        await engine.drain()
        [item] = await client.items()
    assert (item.state, item.attempt) == ("failed", 1)
    assert message in item.error


async def test_a_query_and_a_delivery_read_the_fields_of_instances(tmp_path):
    jobs = [
        Job(
            "find",
            lambda item: item.output("a").touch(),
            poller=Query(lambda: [Cat("tom")], key="name"),
            then="send",
        ),
        Job("send", Deliver(tmp_path, name="{data[name]}.txt"), data=Cat),
    ]
    await Engine(jobs, store=":memory:").drain(raise_errors=True)
    assert (tmp_path / "tom.txt").exists()


async def test_such_values_are_json_wherever_data_goes():
    class Rows(Poller):
        def poll(self, context):
            return [Found({"day": date(2030, 1, 2)}, key=1, files={"a": b"a"})]

    jobs = [
        Job("find", lambda: Split([Part(Invoice(Decimal("1.10")))], to="double"), poller=Rows()),
        Job("double", double, data=Invoice, run_in="process"),
    ]
    engine = Engine(jobs, store=":memory:")
    await engine.drain(raise_errors=True)
    assert [item.data for item in await engine.items()] == [{"day": "2030-01-02"}, {"total": "2.20"}]


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


@dataclass
class Pets:
    pet: Cat | Dog


async def test_what_would_not_come_back_is_refused():
    class Login(pydantic.BaseModel):
        password: pydantic.SecretStr

    loop = Everything()
    loop.child = loop
    async with Client(":memory:") as client:
        for data, why in [
            (Login(password="x"), r"Login\.password would be read back"),
            (Pets(Dog("a")), r"Pets\.pet would be read back as Cat"),
            (loop, "contains itself"),
            ({1}, "is a set"),
        ]:
            with pytest.raises(ConfigError, match=why):
                await client.submit("book", data)
    with pytest.raises(ConfigError, match="The class int cannot be data="):
        Job("book", print, data=int)


@dataclass
class PlainConfig:
    folder: Path
    copies: int


class DictConfig(TypedDict):
    folder: Path
    copies: int


class ModelConfig(pydantic.BaseModel):
    folder: Path
    copies: pydantic.PositiveInt


@pytest.mark.parametrize("config", [PlainConfig, DictConfig, ModelConfig])
async def test_files_and_stored_jobs_take_the_same_classes(config, tmp_path):
    seen = []
    kinds = Registry(
        handlers={"print": Kind(lambda item: seen.append((item.data, item.config)), config=config)},
        objects={"Invoice": Invoice},
    )
    text = '[jobs.a]\nkind = "print"\ndata = "Invoice"\nconfig = { folder = "out", copies = 2 }\n'
    (file := tmp_path / "jobs.toml").write_text(text)
    expected = config(folder=tmp_path / "out", copies=2)
    async with Engine(load_jobs(file, kinds=kinds), store=":memory:", kinds=kinds) as engine:
        await engine.define("b", "print", state="active", data=Invoice, config=expected)
        for name in "ab":
            await engine.submit(name, {"total": "1"})
        await engine.drain(raise_errors=True)
    assert seen == [(Invoice(Decimal(1)), expected)] * 2

    file.write_text(text.replace("2", '"two"'))
    with pytest.raises(ConfigError, match=r"jobs\.a\.config\.copies"):
        load_jobs(file, kinds=kinds)


def test_pydantic_is_not_needed():
    code = "import sys, jobflow.testing as t, support.invoices as i; t.make_item(i.Invoice(1)).data"
    code += "; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, check=True
    )
    assert b"pydantic" not in done.stdout
