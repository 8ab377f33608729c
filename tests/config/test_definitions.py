import enum
import json
import tomllib
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Literal, TypedDict
from zoneinfo import ZoneInfo

import attrs
import holidays
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.kinds import KINDS, OBJECTS, Declined, connect, errors_of, is_busy, read, rows

from jobflow import Client, ConfigError, Engine, Exponential, Job, Kind, Registry, RetryPolicy, Schedule
from jobflow import schedules as s
from jobflow.conditions import During, FileAvailable, ItemAvailable, When
from jobflow.config import build_job, make_definition
from jobflow.pollers import Companions, Destination, Folder, Mailbox, Marker, Query, Quiet, Subfolders

NEW_YEAR = datetime(2027, 1, 1, tzinfo=UTC)


def stored(kind="read", kinds=KINDS, **settings):
    """The job that an engine builds after these settings have been through a store."""
    text = json.dumps(make_definition(kind, settings, kinds), allow_nan=False)
    return build_job("job", json.loads(text), kinds)


def limited(schedules):
    return st.one_of(
        schedules.map(lambda entry: entry.between(date(2027, 1, 1), date(2028, 1, 1), tz="Asia/Tokyo")),
        schedules.map(lambda entry: entry.between(last=datetime(2030, 1, 1, tzinfo=UTC))),
        schedules.map(lambda entry: entry.skipping([date(2027, 1, 2)], tz="UTC")),
        st.tuples(schedules, schedules).map(lambda pair: pair[0] | pair[1]),
    )


SCHEDULES = [
    s.Every(timedelta(days=400, microseconds=1), start=NEW_YEAR),
    s.Every(0.25),
    s.Hourly(5, 30, tz="+05:30"),
    s.Once(NEW_YEAR),
    s.OnEvent(7),
    s.Daily("2:30:15pm", tz=ZoneInfo("Europe/Berlin")),
    s.Weekdays(tz=UTC),
    s.Weekly("fri-mon", tz="UTC"),
    s.Monthly("last", tz="UTC"),
    s.Yearly(2, 29, tz="UTC"),
    s.Cron("@daily", tz="UTC"),
    s.RRule("FREQ=DAILY;BYHOUR=2", tz="UTC"),
]
CONDITIONS = [
    During("22:00", "24:00", days="sat,sun", tz="UTC", skipping=[date(2027, 1, 2)]),
    FileAvailable("/srv/in", "*.xml", recursive=True),
    ItemAvailable("scan", tags={"site": ["a", "b"], "env": "live", "rush": True}, at_least=2),
    When(is_busy, every="1m", name="busy"),
]


@given(st.recursive(st.sampled_from(SCHEDULES), limited, max_leaves=4))
def test_any_schedule_comes_back_equal(schedule):
    assert stored(schedule=schedule).schedule == schedule


@given(
    st.recursive(
        st.sampled_from(CONDITIONS),
        lambda parts: st.one_of(
            parts.map(lambda part: ~part),
            st.tuples(parts, parts).map(lambda pair: pair[0] & pair[1]),
            st.tuples(parts, parts).map(lambda pair: pair[0] | pair[1]),
        ),
        max_leaves=4,
    )
)
def test_any_condition_comes_back_equal(condition):
    assert stored(stop=condition).stop == condition


@pytest.mark.parametrize(
    "poller",
    [
        Folder("/srv/in", ["a,b", "*.x"], ignore=[], ready=Marker(".ok"), batch=Subfolders(), keep="7d"),
        Folder("/srv/in", ready=Quiet(0, check_content=False), batch=Companions(".a", ".b"), priority=3),
        Folder("/srv/in", failed=Destination("/srv/bad"), tags={"object": "x"}, batch=5),
        Folder("sftp://me@localhost/in", storage_options={"port": 2222, "key_filename": "/keys/id"}),
        Folder("/srv/in", done=None, failed=None, deduplicate=True, watch=False),
        Mailbox("localhost", "*.pdf", username="me", token=rows, folder="/srv/mail", since=date(2027, 1, 1)),
        Query(rows, key="rows", tags={"env": "live"}),
        Query(rows, key=is_busy, tags=is_busy, max_per_poll=5),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_poller_comes_back_with_the_same_settings(poller):
    back = stored(poller=poller).poller
    names = [field.name for field in attrs.fields(type(poller)) if field.init]
    assert [getattr(back, name) for name in names] == [getattr(poller, name) for name in names]


def test_the_other_settings_come_back_equal():
    delays = {429: 60, "429": 1, "OSError": 2, OSError: Exponential(3, jitter=0), Declined: 4}
    retry = RetryPolicy(retries=0, delay=timedelta(seconds=1.5), delays=delays, on=Declined)
    job = stored(
        retry=retry, concurrency=None, timeout=timedelta(hours=1), turn=connect, then=Job("next", read)
    )
    assert (job.retry, job.concurrency, job.timeout) == (retry, None, timedelta(hours=1))
    assert (job.turn, job.then) == (connect, "next")


def test_a_definition_is_the_table_that_toml_has():
    table = tomllib.loads(
        'kind = "read"\nconcurrency = false\n'
        'schedule = [{ daily = { at = "02:00", tz = "UTC" } }, { every = 60 }]'
    )
    settings = {"concurrency": None, "schedule": [s.Daily("2am", tz="UTC"), {"every": 60}]}
    assert make_definition("read", settings, KINDS) == table


def test_a_plain_table_may_hold_values():
    job = stored(
        poller={"folder": {"location": Path("/srv/in"), "ready": Marker, "keep": timedelta(days=1)}},
        stop={"not": {"when": is_busy}},
        retry={"delays": {429: timedelta(seconds=5), OSError: Exponential(2)}, "on": [OSError]},
    )
    assert (job.poller.ready, job.poller.keep, job.stop) == (Marker(), timedelta(days=1), ~When(is_busy))
    assert job.retry == RetryPolicy(delays={429: 5, OSError: Exponential(2)}, on=OSError)


def test_a_relative_path_means_the_same_folder_to_every_engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"config": {"folder": "bin", "max_age": 60}, "poller": Folder("in", done="old")}
    definition = make_definition("cleanup", settings, KINDS)
    assert definition["config"]["folder"] == str(tmp_path / "bin")
    assert definition["poller"] == {"folder": {"location": str(tmp_path / "in"), "done": "old"}}
    assert settings["config"]["folder"] == "bin"


class Lunar(Schedule):
    def __init__(self, days: int = 29):
        self.days = days

    def next_after(self, instant):
        return instant + timedelta(days=self.days)


class Patient(RetryPolicy):
    pass


@pytest.mark.parametrize(
    ("settings", "place", "words"),
    [
        ({"stop": When(lambda: True)}, "stop.when.function", "Registry(objects="),
        ({"schedule": Lunar()}, "schedule", "Registry(schedules="),
        ({"schedule": s.Daily(tz="UTC").skipping(holidays.DE())}, "schedule.skipping.dates", "objects="),
        ({"retry": Patient()}, "retry", "cannot be stored"),
        ({"retry": RetryPolicy(on=json.JSONDecodeError)}, "retry.on[0]", "JSONDecodeError cannot be stored"),
        ({"config": {"callback": rows}}, "config.callback", "cannot be stored"),
        ({"config": {"blob": b"x"}}, "config.blob", "cannot be stored"),
        ({"config": {1: "a"}}, "config", "come back as text"),
        ({"config": [float("nan")]}, "config[0]", "finite"),
        ({"shedule": s.Every(5)}, "shedule", "Did you mean 'schedule'?"),
    ],
)
def test_what_cannot_be_stored_is_refused_with_the_fix(settings, place, words):
    errors = errors_of(make_definition, "read", settings, KINDS)
    assert list(errors) == [place]
    assert words in errors[place]


def test_a_registered_class_or_object_can_be_stored():
    closed, patient = holidays.DE(), Patient()
    kinds = Registry(
        handlers={"read": read}, schedules={"lunar": Lunar}, objects={"closed": closed, "patient": patient}
    )
    job = stored(kinds=kinds, schedule=Lunar(30).skipping(closed, tz="UTC"), retry=patient)
    assert (job.schedule.schedule.days, job.schedule.dates is closed, job.retry is patient) == (
        30,
        True,
        True,
    )


def test_settings_without_end_or_over_the_limit_are_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(ConfigError, match="contains itself"):
        stored(config=loop)
    with pytest.raises(ConfigError, match="1 MiB"):
        stored(config=["x" * 2**20])


@pytest.mark.parametrize(
    "settings",
    [
        {"poller": Folder("ftp://me:hunter2@localhost/in")},
        {"poller": Folder("ftp://localhost/in", storage_options={"username": "me", "password": "hunter2"})},
        {"poller": Folder("ftp://me:my hunter2@localhost/in")},
        {"poller": Folder("ftp://Jo Doe:hunter2@localhost/in")},
        {"config": {"database": "Server = localhost; Password = hunter2"}},
        {"config": {"database": "host= password=hunter2"}},
        {"poller": Folder("in", done="ftp://me:hunter2@localhost/out")},
        {"poller": {"folder": "ftp://me:hunter2/x@localhost/in"}},
        {"poller": Folder("s3://bucket/in", storage_options={"secret": "hunter2"})},
        {"poller": {"folder": {"location": "s3://b", "storage_options": {"key": "hunter2"}}}},
        {"poller": Mailbox("localhost", username="me", password="hunter2", folder="mail")},
        {"stop": ~FileAvailable("sftp://me:hunter2@localhost/in")},
        {"config": {"api": {"accessToken": "hunter2"}}},
        {"config": {"env": {"DB_PASSWORD": "hunter2"}}},
        {"config": {"headers": {"Authorization": "Bearer hunter2"}}},
        {"config": {"urls": ["https://localhost/hook?a=1&api_key=hunter2"]}},
        {"config": {"database": "host=localhost password=hunter2"}},
        {"config": {"cache": "redis://:hunter2@localhost"}},
        {"config": {"cache": "redis://me:1234/hunter2@localhost"}},
    ],
)
def test_a_credential_is_refused_with_the_fix_and_never_shown(settings):
    with pytest.raises(ConfigError, match="'env': 'NAME'") as caught:
        make_definition("read", settings, KINDS)
    assert "hunter2" not in str(caught.value)


def test_what_only_looks_like_a_credential_is_stored():
    config = {
        "max_tokens": 500,
        "token_url": "https://localhost:8443/users/a@b.example",
        "password_file": "/run/secrets/db",
        "key": "id",
        "process": {"env": {"LANG": "C"}},
        "note": "mail me: a@b.example",
    }
    assert stored(config=config).config == config


FTP = {"location": "ftp://me@localhost/in", "storage_options": {"password": {"env": "FTP_PASSWORD"}}}


def test_a_reference_stays_one_until_the_job_is_built(monkeypatch):
    monkeypatch.setenv("FTP_PASSWORD", "hunter2")
    definition = make_definition("read", {"poller": {"folder": FTP}}, KINDS)
    assert definition["poller"] == {"folder": FTP}
    assert build_job("job", definition, KINDS).poller.storage_options == {"password": "hunter2"}


def test_an_outline_needs_neither_the_kind_nor_the_variables(monkeypatch):
    monkeypatch.delenv("FTP_PASSWORD", raising=False)
    unset = {"env": "JOBFLOW_UNSET"}
    definition = {
        "kind": "elsewhere",
        "poller": {"folder": FTP | {"pattern": "*.xml"}},
        "schedule": {"daily": {"tz": unset}},
        "timeout": unset,
        "concurrency": unset,
        "then": "next",
    }
    job = build_job("job", definition, KINDS, stand_in=True)
    assert (job.poller.pattern, job.then, job.schedule is not None) == (("*.xml",), "next", True)
    assert len(errors_of(build_job, "job", definition, KINDS)) == 5


def test_an_outline_is_still_checked(monkeypatch):
    monkeypatch.delenv("FTP_PASSWORD", raising=False)
    options = FTP["storage_options"] | {"prot": 21}
    definition = {
        "kind": "elsewhere",
        "poller": {"folder": FTP | {"order": "any", "storage_options": options}},
        "timeout": {"env": "JOBFLOW_UNSET"},
        "catch_up": -1,
    }
    errors = errors_of(build_job, "job", definition, KINDS, stand_in=True)
    assert errors.keys() == {"poller.folder.storage_options", "poller.folder.order", "catch_up"}


class Colour(enum.Enum):
    GREY = "grey"
    FULL = "full"


class Extra(TypedDict):
    names: list[str]


@attrs.frozen
class Tray:
    number: int = attrs.field(validator=attrs.validators.ge(1))


@attrs.frozen(kw_only=True)
class Scan:
    document_type: "Literal['invoice', 'letter']"
    max_age: timedelta = timedelta(days=1)
    colour: Colour = Colour.GREY
    duplex: bool | None = True
    scale: float = 1.0
    price: Decimal = Decimal(0)
    since: date | None = None
    size: tuple[int, int] = (210, 297)
    languages: frozenset[str] = frozenset()
    trays: dict[int, Tray] = attrs.Factory(dict)
    extra: Extra | None = None
    out: Path | None = None
    _note: str = ""


SCANNING = Registry(handlers={"scan": Kind(read, config=Scan)}, objects=OBJECTS)


def test_a_configuration_comes_back_as_its_class(tmp_path):
    config = Scan(
        document_type="letter",
        max_age=timedelta(hours=12),
        colour=Colour.FULL,
        duplex=None,
        scale=0.5,
        price=Decimal("0.10"),
        since=date(2027, 1, 1),
        size=(1, 2),
        languages=frozenset({"de", "en"}),
        trays={1: Tray(2)},
        extra={"names": ["a"]},
        out=tmp_path,
        note="x",
    )
    assert stored("scan", SCANNING, config=config).config == config
    # A client that lacks the kind stores the same.
    assert build_job("job", make_definition("scan", {"config": config}, KINDS), SCANNING).config == config


def test_a_configuration_is_checked_against_its_class():
    config = {
        "max_age": "P1M",
        "colour": "gray",
        "duplex": "false",
        "scale": True,
        "since": "2027-01-01T09:00Z",
        "size": "12",
        "languages": "de",
        "trays": {"one": {"number": 1}, "2": {"number": 0}},
        "extra": {"names": "abc"},
        "notes": "",
    }
    errors = errors_of(make_definition, "scan", {"config": config}, SCANNING)
    places = {*config, "document_type", "trays.one", "trays.2.number", "extra.names"} - {"trays", "extra"}
    assert errors.keys() == {f"config.{place}" for place in places}
    assert "'grey' or 'full'" in errors["config.colour"]
    assert errors["config.trays.2.number"] == "'number' must be >= 1: 0"


async def test_an_engine_runs_what_a_client_defined_with_its_own_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("JOBFLOW_TOKEN", raising=False)
    seen, store = [], tmp_path / "jobs.db"
    kinds = {"call": lambda item: seen.append(item.config)}
    async with Client(store, kinds=kinds) as client:
        await client.define("call", "call", config={"token": {"env": "JOBFLOW_TOKEN"}}, state="active")
        await client.submit("call", None)

    monkeypatch.setenv("JOBFLOW_TOKEN", "hunter2")
    async with Engine([], store=store, kinds=kinds) as engine:
        await engine.drain()

    assert seen == [{"token": "hunter2"}]
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir())
