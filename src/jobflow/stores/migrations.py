"""Numbered schema changes, shared by both databases."""

import time
from collections.abc import Sequence
from math import ceil

from jobflow.stores import version2
from jobflow.stores.session import SqlSession
from jobflow.values.errors import ConfigError, StoreUnavailableError

#: What SQL alone cannot do, by the version whose script it follows.
_REWRITES = {2: version2.rewrite}
#: A lease that was renewed further ahead than this goes by a virtual or wrong clock, and might never lapse.
_CLOCK_SLACK = 60


def load_migrations(package: str) -> list[str]:
    """The scripts in a package's `migrations` folder. The nth takes the schema to version n."""
    from importlib.resources import files

    scripts = files(package).joinpath("migrations").iterdir()
    return [script.read_text("utf-8") for script in sorted(scripts, key=lambda script: script.name)]


def pending(
    session: SqlSession, scripts: Sequence[str], place: str, *, is_shared: bool = False
) -> Sequence[str]:
    """The scripts that a database still needs. Only reads, and refuses a foreign or newer database."""
    tables = session.tables()
    if not tables or (is_shared and "jobflow_meta" not in tables):
        return scripts
    if "jobflow_meta" not in tables:
        raise ConfigError(
            f"{place} is not a jobflow store: it holds other tables, such as {min(tables)!r}. "
            "Nothing was changed. Give the store a new or empty place of its own."
        )
    [(version,)] = session.rows("SELECT version FROM jobflow_meta")
    if version > len(scripts):
        raise ConfigError(
            f"{place} has schema version {version}, which is newer than the {len(scripts)} that this "
            "jobflow knows. Nothing was changed. Upgrade jobflow-engine."
        )
    return scripts[version:]


def migrate(session: SqlSession, scripts: Sequence[str], place: str, *, is_shared: bool = False) -> None:
    """Bring a schema up to date. The caller holds a transaction that keeps other migrators out."""
    needed = pending(session, scripts, place, is_shared=is_shared)
    version = len(scripts) - len(needed)
    if version and needed:
        _require_no_engines(session, place)  # first without locks, which would hold those engines up
        with session.exclusively():  # the locks last as long as the caller's transaction
            _require_no_engines(session, place)
    for number, script in enumerate(needed, version + 1):
        session.run_script(script)
        if version and number in _REWRITES:
            _REWRITES[number](session)
        session.execute("UPDATE jobflow_meta SET version = version + 1")


def _require_no_engines(session: SqlSession, place: str) -> None:
    leases = session.leases(time.time())
    if live := [lease for lease in leases if lease.remaining > 0 and lease.silent_for >= -_CLOCK_SLACK]:
        raise StoreUnavailableError(
            f"The store {place} must be upgraded, and an older jobflow is still using it: "
            f"{', '.join(sorted(lease.station for lease in live))}. Nothing was changed. Stop those engines. "
            f"If they were killed, their leases lapse within {ceil(max(each.remaining for each in live))} s."
        )
