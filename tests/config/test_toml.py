import shutil
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import attrs
import pytest
from support.kinds import KINDS, Declined, connect, errors_of, is_busy, read, rows

from jobflow import ConfigError, Exponential, Kind, Registry, RetryPolicy, load_jobs
from jobflow import schedules as s
from jobflow.conditions import During, FileAvailable, ItemAvailable, When
from jobflow.pollers import Companions, Immediately, Marker, Quiet, Subfolders

SAMPLE = Path(__file__).with_name("every_kind.toml")
JOB = '[jobs.a]\nkind = "read"\n'


@pytest.fixture
def load(tmp_path):
    def load(text, kinds=KINDS):
        (tmp_path / "jobs.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_jobs(tmp_path / "jobs.toml", kinds=kinds)

    return load


@pytest.mark.parametrize(("mark", "line_end"), [("", "\n"), ("\ufeff", "\r\n")], ids=["unix", "windows"])
def test_every_built_in_kind_reads_as_its_python_value(load, tmp_path, mark, line_end):
    invoices, approve, _, query, tidy, lane = load(mark + SAMPLE.read_text("utf-8").replace("\n", line_end))

    assert (invoices.handler, invoices.turn, invoices.concurrency) == (read, connect, None)
    assert (invoices.then, invoices.on_error, invoices.timeout) == ("approve", "report", timedelta(minutes=5))
    assert invoices.config == {"company": "Müller & Söhne", "since": "2027-01-01"}
    assert invoices.start == FileAvailable(tmp_path / "inbox", "*.xml")
    assert invoices.stop == ~During("8:00", "18:00", days="mon-fri", tz="Europe/Berlin") | (
        ItemAvailable("approve") & (When(is_busy) | ~When(is_busy))
    )
    folder = invoices.poller
    assert (folder.pattern, folder.ready) == (("*.xml", "*.pdf"), Quiet("5s"))
    assert (folder.batch, folder.keep) == (Companions(".xml", ".pdf"), timedelta(days=30))
    assert folder.tags == {"env": "test"}
    assert invoices.retry == RetryPolicy(
        retries=3,
        delay=Exponential("10s", cap="10m"),
        delays={429: 60, "busy": 30, OSError: 5},
        on=(OSError, Declined),
    )
    assert (approve.is_manual, approve.then) == (True, "report")
    assert (query.poller.function, query.poller.key, query.schedule) == (rows, "id", s.Always())
    assert tidy.config.max_age == timedelta(days=7)
    assert tidy.schedule.entries == (
        s.Every("5m").between(datetime(2027, 1, 1, tzinfo=UTC)),
        s.Hourly(2, 15),
        s.Once(datetime(2027, 3, 1, 8, tzinfo=UTC)),
        s.Daily("02:00", tz="UTC").between(last=date(2027, 12, 31)).skipping([date(2027, 12, 24)]),
        s.Weekdays("07:00", tz="UTC"),
        s.Weekly("mon,thu", tz="UTC"),
        s.Monthly("last", tz="UTC"),
        s.Yearly(2, 29, tz="UTC"),
        s.OnEvent("month-closed"),
        s.Cron("30 2 * * *", tz="UTC"),
        s.RRule("DTSTART:20270101T090000Z\nRRULE:FREQ=WEEKLY;BYDAY=FR"),
    )
    assert (lane.jobs, lane.slots, lane.share) == ((invoices, query, "from-code"), 2, {"rows": 0.2})


def test_paths_are_relative_to_the_file_and_done_to_its_inbox(tmp_path, monkeypatch):
    (tmp_path / "etc").mkdir()
    shutil.copy(SAMPLE, tmp_path / "etc/jobs.toml")
    monkeypatch.chdir(tmp_path)

    invoices, *_, tidy, _ = load_jobs("etc/jobs.toml", kinds=KINDS)

    view = invoices.poller.view
    found = [Path(place.path) for place in (view.root, *view.outputs, tidy.config.root)]
    assert found == [
        tmp_path / "etc" / name for name in ("inbox", "inbox/archive", "rejects", "inbox/archive")
    ]


def test_urls_and_the_home_folder_are_not_relative_but_a_key_file_is(load, tmp_path):
    job, other = load(
        JOB + 'poller.folder = { location = "sftp://u@localhost/in", storage_options.key_filename = "id" }\n'
        '[jobs.b]\nkind = "read"\npoller.folder = "~/in"'
    )
    assert job.poller.view.root.address == "sftp://u@localhost/in"
    assert job.poller.storage_options == {"key_filename": str(tmp_path / "id")}
    assert Path(other.poller.view.root.path) == Path.home() / "in"


@pytest.mark.parametrize(
    ("line", "setting", "value"),
    [
        ('ready = "immediately"', "ready", Immediately()),
        ("ready.marker = true", "ready", Marker()),
        ('ready.marker = ".ok"', "ready", Marker(".ok")),
        ("ready.quiet = { time = 1, check_content = false }", "ready", Quiet(1, check_content=False)),
        ('batch = "subfolders"', "batch", Subfolders()),
        ("batch = 10", "batch", 10),
        ("batch = false", "batch", None),
        ("done = false", "done", None),
    ],
)
def test_a_folder_setting_has_short_forms(load, line, setting, value):
    (job,) = load(f'{JOB}[jobs.a.poller.folder]\nlocation = "in"\n{line}')
    assert getattr(job.poller, setting) == value


def test_functions_and_other_objects_are_registered_names(load):
    from fsspec.implementations.memory import MemoryFileSystem

    def signed(file):
        return True

    objects = {"signed": signed, "rows": rows, "memory": MemoryFileSystem(), "closed": {date(2027, 1, 2)}}
    folder, query = load(
        JOB + 'poller.folder = { location = "in", ready = "signed", filesystem.object = "memory" }\n'
        'schedule = { daily.tz = "UTC", skipping.object = "closed" }\n'
        '[jobs.b]\nkind = "read"\npoller.query = { function = "rows", key.object = "signed" }',
        Registry(handlers={"read": read}, objects=objects),
    )
    assert folder.poller.ready.function is query.poller.key is signed
    assert (folder.poller.location, folder.poller.filesystem) == ("in", objects["memory"])
    assert folder.schedule.next_after(datetime(2027, 1, 1, tzinfo=UTC)).day == 3


def test_all_errors_come_at_once_each_with_its_place_and_the_nearest_name(load):
    errors = errors_of(
        load,
        """
        [job.x]
        [jobs."scan in"]
        kind = "raed"
        concurency = 2
        catch_up = -1
        max_per_turn = 0
        on_crash = "hodl"
        poller.folder = { locaton = "in", order = "oldset", keep = "soon", ready = "quite" }
        schedule = [{ every = "5m" }, { dayly = "2:00" }, { daily = "2:00" },
                    { every = 0, between.frist = 1 }]
        retry.on = ["OSErorr"]
        [jobs.b]
        turn = "conect"
        [[lanes]]
        jobs = ["b"]
        slot = 2
        """,
    )
    wanted = {
        "job": "Did you mean 'jobs'?",
        'jobs."scan in".kind': "Did you mean 'read'?",
        'jobs."scan in".concurency': "Did you mean 'concurrency'?",
        'jobs."scan in".catch_up': "0 or more",
        'jobs."scan in".max_per_turn': "1 or more",
        'jobs."scan in".on_crash': "Did you mean 'hold'?",
        'jobs."scan in".poller.folder.locaton': "Did you mean 'location'?",
        'jobs."scan in".poller.folder.order': "Did you mean 'oldest'?",
        'jobs."scan in".poller.folder.keep': "not a duration",
        'jobs."scan in".poller.folder.ready.quite': "Did you mean 'quiet'?",
        'jobs."scan in".schedule[1]': "Did you mean 'daily'?",
        'jobs."scan in".schedule[2].daily': "tz is missing",
        'jobs."scan in".schedule[3].every': "no time at all",
        'jobs."scan in".schedule[3].between.frist': "Did you mean 'first'?",
        'jobs."scan in".retry.on[0]': "Did you mean 'OSError'?",
        "jobs.b.kind": "missing",
        "jobs.b.turn": "Did you mean 'connect'?",
        "lanes[0].slot": "Did you mean 'slots'?",
    }
    assert errors.keys() == wanted.keys()
    assert {place: errors[place] for place, words in wanted.items() if words not in errors[place]} == {}


@pytest.mark.parametrize(
    ("line", "place", "words"),
    [
        ('concurrency = "2"', "concurrency", "The text '2' is not allowed. Use a whole number"),
        ("concurrency = 2.0", "concurrency", "2.0 is not allowed"),
        ("concurrency = true", "concurrency", "true is not allowed"),
        ("catch_up = false", "catch_up", "false is not allowed"),
        ("then = 5", "then", "Use text"),
        ("timeout = inf", "timeout", "finite"),
        ("retry = 3", "retry", "Use a table"),
        ('retry.delays.busy = "1s"', "retry.delays.busy", '"code:busy"'),
        ('retry.on = "rows"', "retry.on", "not as an exception class"),
        (
            'poller.folder = { location = "in", recursive = "false" }',
            "poller.folder.recursive",
            "true or false",
        ),
        ('poller.folder = { location = "in", pattern = [1] }', "poller.folder.pattern[0]", "Use text"),
        ('poller.folder = ""', "poller.folder", "empty"),
        (r'poller.folder = "scans\new"', "poller.folder", "single quotes"),
        ("poller.folder = {}", "poller.folder.location", "missing"),
        ('poller.query = { function = "os:getcwd", key = "id" }', "poller.query.function", "no object named"),
        ('poller = { kind = "folder", location = "in" }', "poller", "Use one key, which names the kind"),
        ('schedule = { daily = "2:00", tz = "UTC" }', "schedule", "daily = { tz = ... }"),
        ('schedule = { every = "5m", on_event = "x" }', "schedule", "in a list"),
        ('schedule = "5m"', "schedule", "every"),
        (f'schedule = "{",".join(map(str, range(40)))} * * * *"', "schedule", "schedule.cron = {"),
        ('schedule = "always"', "schedule", "needs a poller"),
        ("schedule = {}", "schedule", "names no kind"),
        ("schedule.once = 2027-01-01T09:00:00", "schedule.once", "no time zone"),
        ("stop.any = []", "stop.any", "empty"),
    ],
)
def test_a_wrong_value_is_refused_and_never_coerced(load, line, place, words):
    errors = errors_of(load, JOB + line)
    assert list(errors) == [f"jobs.a.{place}"]
    assert words in errors[f"jobs.a.{place}"]


def test_a_setting_that_is_wrong_does_not_make_its_neighbours_look_wrong(load):
    errors = errors_of(
        load, JOB + 'schedule = "always"\npoller.folder = 5\nretry.delay = { first = "2h", cap = [] }'
    )
    assert list(errors) == ["jobs.a.poller.folder", "jobs.a.retry.delay.cap"]


def test_the_place_of_an_error_does_not_depend_on_its_wording(load):
    def even(_, __, value):
        if value % 2:
            raise ValueError("pages come in pairs")

    @attrs.frozen
    class Booklet:
        sides: int = attrs.field(validator=even)
        pages: int = 2
        stapled: bool = False

        def __attrs_post_init__(self):
            if self.stapled:
                raise ConfigError("pages cannot be stapled here")

    kinds = {"read": Kind(read, config=Booklet)}
    for table, place in [("sides = 1", "sides"), ("sides = 2, stapled = true", "stapled")]:
        assert list(errors_of(load, f"{JOB}config = {{ pages = 4, {table} }}", kinds)) == [
            f"jobs.a.config.{place}"
        ]


def test_a_manual_step_takes_only_then(load):
    assert list(errors_of(load, '[jobs.a]\nkind = "manual"\ntimeout = 5')) == ["jobs.a.timeout"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "defines no job"),
        ('[[jobs]]\nname = "a"', r"\[jobs.NAME\]"),
        ('[jobs]\nkind = "read"', r"\[jobs.NAME\]"),
        (JOB + r'poller.folder = "C:\inbox"', "line 3.*single quotes"),
        (JOB + "timeout = 5m\n", "line 3.*Put text in quotes"),
        (JOB + "# None = True\ntimeout = 5m\nthen = “b”\n", "line 4.*Put text in quotes"),
        (JOB + "then = “b”", "straight quotes"),
        (JOB + "concurrency = None", "For none, write false"),
        (JOB + "retry = {\nretries = 1 }", "must end on the line"),
        ((JOB + "# Müller").encode("cp1252"), r"not UTF-8 \(at line 3\)"),
        (JOB.encode("utf-16"), "not UTF-8"),
        (JOB + "#" * 2**20, "1 MiB"),
        (JOB + "config = " + "[" * 5000 + "]" * 5000, "nested"),
        (JOB + "config = " + "[" * 60 + "]" * 60, "nested"),
        (JOB + "config = { a" + ".a" * 400_000 + " = 1 }", "nested"),
        (JOB + "config" + ".a" * 100_000 + " = 1", "nested"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_a_file_that_cannot_be_read_says_why(load, content, words):
    with pytest.raises(ConfigError, match=f"(?s)jobs.toml.*{words}"):
        load(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.toml cannot be read: No such file"):
        load_jobs(tmp_path / "absent.toml")


def test_values_come_from_the_environment_in_the_type_that_is_wanted(load, monkeypatch, tmp_path):
    for name, value in {"INBOX": "in", "WORKERS": "4", "DEEP": "True", "TOKEN": "007"}.items():
        monkeypatch.setenv(name, value)
    (job,) = load(
        JOB + 'concurrency.env = "WORKERS"\nconfig = { env = "live", token.env = "TOKEN" }\n'
        'poller.folder = { location.env = "INBOX", recursive.env = "DEEP" }'
    )
    assert (job.concurrency, job.poller.recursive, job.poller.location) == (4, True, str(tmp_path / "in"))
    assert job.config == {"env": "live", "token": "007"}


def test_false_in_the_environment_is_none_as_in_the_file(load, monkeypatch):
    monkeypatch.setenv("WORKERS", "false")
    (job,) = load(JOB + 'concurrency.env = "WORKERS"')
    assert job.concurrency is None


def test_an_unset_variable_is_named_and_a_set_one_is_never_shown(load, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    monkeypatch.delenv("ABSENT", raising=False)
    errors = errors_of(load, JOB + 'role.env = "ABSENT"\ntimeout.env = "SECRET"\nconcurrency.env = "SECRET"')
    assert errors.keys() == {"jobs.a.role", "jobs.a.timeout", "jobs.a.concurrency"}
    assert "ABSENT is not set" in errors["jobs.a.role"]
    assert "hunter2" not in str(errors)


def test_a_password_in_the_file_is_refused_and_not_shown(load):
    errors = errors_of(load, JOB + 'poller.folder = "ftp://me:hunter2@localhost/in"')
    assert '{ env = "NAME" }' in errors["jobs.a.poller.folder"]
    assert "hunter2" not in str(errors)


@pytest.mark.parametrize("setting", ["poller", "schedule"])
@pytest.mark.parametrize("password", ["hunter2" * 20, 'hunter2"'])
def test_nor_is_one_that_a_hint_would_cut_or_escape(load, setting, password):
    with pytest.raises(ConfigError, match=f"jobs.a.{setting}") as refusal:
        load(JOB + f"{setting} = 'ftp://me:{password}@localhost/in'")
    assert "hunter2" not in str(refusal.value)


def test_a_mailbox_loads_with_its_password_from_the_environment(load, monkeypatch, tmp_path):
    monkeypatch.setenv("MAIL_PASSWORD", "hunter2")
    (job,) = load(
        f"""{JOB}[jobs.a.poller.mailbox]
        host = "localhost"
        username = "me"
        password.env = "MAIL_PASSWORD"
        folder = "mail"
        move_to = "Archive"
        since = 2027-01-01
        """
    )
    assert (job.poller.password, job.poller.since) == ("hunter2", date(2027, 1, 1))
    assert (job.poller.folder, job.poller.move_to) == (str(tmp_path / "mail"), "Archive")
