"""All checks: `nox`. The sessions with `default=False` run only when named."""

import os
import shutil
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.download_python = "never"

# The tests start hundreds of processes, and each would compile every module again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
EXTRAS = list(PROJECT["project"]["optional-dependencies"])
PYTHONS = nox.project.python_versions(PROJECT)
OTHER_PYTHONS = [version for version in PYTHONS if version != "{}.{}".format(*sys.version_info)]
NEWEST_OTHER = [version for version in OTHER_PYTHONS if shutil.which(f"python{version}")][-1:]
# Many tests wait for a server or a lease, so there are more workers than cores.
PARALLEL = ("-q", "-n", str(min(8, (os.cpu_count() or 1) + 2)), "--dist", "worksteal")
NOT_ON_TRIO = "postgres folders documents operators mail examples firing retention notes operating audit"
ON_TRIO = f"stores or test_hot_folder or not ({' or '.join(NOT_ON_TRIO.split())})"


def install(session: nox.Session, group: str, extras: list[str] = EXTRAS, *more: str) -> None:
    session.install("-e", f".[{','.join(extras)}]", *nox.project.dependency_groups(PROJECT, group), *more)


@nox.session
def lint(session: nox.Session) -> None:
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    for platform in ("linux", "win32", "darwin"):
        session.run("mypy", "--platform", platform)
    session.run("lint-imports")


@nox.session
def package(session: nox.Session) -> None:
    """A wheel, and an install from a git URL, each run the main example outside the checkout."""
    outside = Path(session.create_tmp()).resolve()
    shutil.copy(ROOT / "examples" / "invoice_intake.py", outside)
    session.install("pip")
    session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", outside, ROOT)
    with session.chdir(outside):
        for source in (*outside.glob("*.whl"), f"git+{ROOT.as_uri()}"):
            session.run("python", "-m", "pip", "uninstall", "--quiet", "--yes", "jobflow-engine")
            session.run("python", "-m", "pip", "install", "--quiet", source)
            printed = session.run("python", "invoice_intake.py", silent=True, env={"TMPDIR": str(outside)})
            if "Total: 2,559.00 EUR" not in printed:
                session.error(printed)


@nox.session
def docs(session: nox.Session) -> None:
    """The manual as a site, in docs/_build. A warning fails it."""
    install(session, "docs")
    session.run("sphinx-build", "--quiet", "--fail-on-warning", "--fresh-env", "docs", "docs/_build")


@nox.session(python=NEWEST_OTHER)
def core(session: nox.Session) -> None:
    """The engine, a hot folder and Django on the newest other Python that is installed, with dateutil 4."""
    install(session, "test-core", [extra for extra in EXTRAS if extra != "s3"], "python-dateutil>=4")
    parts = ("tests/engine", "tests/folders/test_hot_folder.py", "tests/schedules", "tests/django_host")
    slow = "postgres or trio or firing or retention or test_flow or restarted or reloads"
    session.run("pytest", *PARALLEL, "-k", f"not ({slow})", *parts)


@nox.session
def tests(session: nox.Session) -> None:
    """Every test of jobflow, but only some on trio. With every extra, and `s3` holds dateutil at 2.9."""
    install(session, "test")
    session.run("pytest", *PARALLEL, "-m", "not sabotage", "-k", f"not trio or {ON_TRIO}", *session.posargs)


@nox.session(python=PYTHONS, default=False)
def everywhere(session: nox.Session) -> None:
    """Every test on every Python and both event loops, but for those in a browser."""
    install(session, "test")
    session.run("pytest", *PARALLEL, "-m", "not browser", *session.posargs)


@nox.session(default=False)
def kills(session: nox.Session) -> None:
    """The kill and pause tests at every step, where `tests` tries a sample."""
    install(session, "test")
    parts = ("tests/kills", "tests/remote/test_kills.py", "tests/upgrade")
    session.run(
        "pytest", *PARALLEL, "--timeout=0", *parts, *session.posargs, env={"JOBFLOW_TEST_THOROUGH": "1"}
    )


@nox.session(default=False)
def servers(session: nox.Session) -> None:
    """The servers that CI lacks: Google's emulator, and Azurite and rclone where they are on the PATH."""
    install(session, "servers")
    session.run("pytest", "-q", "tests/other_servers", *session.posargs)


@nox.session(default=False)
def benchmarks(session: nox.Session) -> None:
    """jobflow beside its peers: `nox -s benchmarks -- [CASE ...] [--runs N] [--quick]`."""
    install(session, "bench", ["postgres", "s3", "sftp", "smb", "watch"])
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(default=False)
def faults(session: nox.Session) -> None:
    """The fault simulator, for half an hour of new seeds: `nox -s faults -- [--minutes M] [--seed S]`."""
    install(session, "test-core", ["watch"])
    session.run("python", "-m", "faults", *session.posargs)


@nox.session(default=False)
def soak(session: nox.Session) -> None:
    """Engines under a thousand faults, on each store: `nox -s soak -- [--faults N] [--seed S]`."""
    install(session, "test-core", ["postgres", "watch"])
    for store in ("sqlite", "postgres"):
        session.run("python", "-m", "soak", "--store", store, *session.posargs)


@nox.session(default=False)
def sabotage(session: nox.Session) -> None:
    """Break jobflow's rules on purpose, and require the fault simulator and the soak to notice."""
    install(session, "test")
    session.run("pytest", *PARALLEL, "-m", "sabotage", *session.posargs)
