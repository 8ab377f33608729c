import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from support.kinds import errors_of, read

import jobflow.conditions
import jobflow.pollers
import jobflow.schedules
from jobflow import Condition, ConfigError, Kind, Poller, Registry, Schedule
from jobflow.config import as_registry, build_job, make_definition, resolve_store
from jobflow.schedules import Every
from jobflow.stores import SQLiteStore


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a one-module distribution on the path."""
    names = []

    def install(name, entry_points, source=""):
        info = tmp_path / name / f"{name}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(entry_points)
        (info.parent / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)
        names.append(name)

    yield install
    for name in names:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("module", "base"),
    [(jobflow.pollers, Poller), (jobflow.conditions, Condition), (jobflow.schedules, Schedule)],
)
def test_every_built_in_kind_is_an_entry_point(module, base):
    group, registry = module.__name__.removeprefix("jobflow."), Registry()
    public = [getattr(module, name) for name in module.__all__]
    kinds = {
        c for c in public if isinstance(c, type) and issubclass(c, base) and ".model." not in c.__module__
    }
    assert kinds == {registry.find(group, name) for name in registry.names(group)}


def test_a_plugin_is_imported_only_when_its_name_is_used(install):
    install("lazy", "[jobflow.handlers]\nlazy = lazy:run", "def run(): pass")
    registry = Registry(handlers={"read": read})

    build_job("a", make_definition("read", {"schedule": Every(5)}, registry), registry)
    assert registry.has_handler("lazy")
    assert "lazy" not in sys.modules

    assert build_job("a", {"kind": "lazy"}, registry).handler is sys.modules["lazy"].run


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import a_library_that_is_missing", "ModuleNotFoundError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("", "AttributeError"),
        ("Moon = 5", "it is a int"),
        ("def Moon(): return 5", "not a Schedule"),
        ("def Moon(): return 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_is_named_and_fails_only_what_uses_it(install, source, words):
    install("broken", "[jobflow.schedules]\nmoon = broken:Moon", source)
    registry = Registry(handlers={"read": read})

    (error,) = errors_of(build_job, "a", {"kind": "read", "schedule": "moon"}, registry).values()

    assert "The plugin broken (jobflow.schedules: moon = broken:Moon)" in error
    assert words in error
    assert build_job("a", {"kind": "read", "schedule": {"every": 5}}, registry).schedule == Every(5)


def test_a_package_with_malformed_entry_points_stops_no_other(install):
    install("malformed", "[jobflow.handlers]\nno equals sign")
    assert Registry().has_handler("cleanup")


def test_the_host_comes_first_and_no_plugin_replaces_another_kind(install):
    for name in ("first", "second"):
        install(name, f"[jobflow.handlers]\nread = {name}:run\ncleanup = {name}:run", "def run(): pass")

    assert Registry(handlers={"read": read}).find("handlers", "read").handler is read
    assert Registry().find("handlers", "cleanup").handler.__name__ == "cleanup"
    with pytest.raises(ConfigError, match="offered by first and second"):
        Registry().find("handlers", "read")


@pytest.mark.parametrize("kind", ["os:getcwd", "os.getcwd"])
def test_a_kind_is_never_an_import_path(kind):
    assert "no handler kind named" in errors_of(build_job, "a", {"kind": kind}, Registry())["kind"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: as_registry([read]), "not a Mapping"),
        (lambda: as_registry({"a": "module:function"}), r"handlers\['a'\].*a function or a Kind"),
        (lambda: as_registry({"a": lambda one, two: None}), "must take the item"),
        (lambda: Kind(read, config=dict), "attrs class"),
        (lambda: Registry(schedules={"soon": Every(5)}), "Give the class"),
        (lambda: Registry(conditions={"not": Condition}), "meaning of its own"),
    ],
)
def test_a_wrong_registration_is_refused_at_once(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


def test_a_path_or_a_sqlite_url_gives_sqlite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "a b.db"
    for store in ("a b.db", file, "sqlite:///a b.db", "SQLite:///a%20b.db\n", f"sqlite:///{file}"):
        assert repr(resolve_store(store, Registry())) == repr(SQLiteStore(file))
    for store in (":memory:", "sqlite:///:memory:"):
        assert repr(resolve_store(store, Registry())) == "SQLiteStore(':memory:')"


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg"])
def test_a_postgres_url_gives_postgres(scheme):
    store = resolve_store(f"{scheme}://me:hunter2@localhost/jobs", Registry())
    assert repr(store) == "PostgresStore('postgresql://localhost/jobs?schema=jobflow')"


def test_a_store_is_taken_as_it_is_and_a_scheme_may_be_registered():
    store = SQLiteStore(":memory:")
    assert resolve_store(store, Registry()) is store
    assert resolve_store("mine://x", Registry(stores={"mine": {"mine://x": store}.get})) is store


@pytest.mark.parametrize(
    ("store", "words"),
    [
        ("postgre://me:hunter2@localhost/jobs", "Did you mean 'postgres'"),
        ("postgresql://me:hunter2@x@localhost/jobs", "cannot be read"),
        (Path("postgresql://me:hunter2@localhost/jobs"), "Give a URL as a str"),
        ("host=localhost password=hunter2", "neither a file name"),
        ("jdbc:postgresql://localhost/jobs?password=hunter2", "neither a file name"),
        ("sqlite://me:hunter2@localhost/jobs.db", "no host"),
        ("sqlite://", "sqlite:///relative.db"),
        ("mine://me:hunter2@localhost", r"stores\['mine'\] failed: ValueError"),
        ("", "not allowed"),
        (None, "NoneType"),
        (SQLiteStore, "is a"),
    ],
)
def test_a_wrong_store_is_refused_without_its_password(store, words):
    with pytest.raises(ConfigError, match=words) as caught:
        resolve_store(store, Registry(stores={"mine": int}))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_opening_a_file_store_imports_no_parser_and_scans_no_entry_points():
    script = (
        "import sys; from jobflow.config import Registry, resolve_store\n"
        "resolve_store(':memory:', Registry())\n"
        "print([name for name in ('cattrs', 'importlib.metadata', 'tomllib') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
