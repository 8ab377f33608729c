"""Numbered schema changes, shared by both databases."""

from collections.abc import Sequence

from jobflow.core.errors import ConfigError
from jobflow.stores.session import Session


def load_migrations(package: str) -> list[str]:
    """The scripts in a package's `migrations` folder. The nth takes the schema to version n."""
    from importlib.resources import files

    scripts = files(package).joinpath("migrations").iterdir()
    return [script.read_text("utf-8") for script in sorted(scripts, key=lambda script: script.name)]


def pending(session: Session, scripts: Sequence[str], place: str) -> Sequence[str]:
    """The scripts that a database still needs. Only reads, and refuses a foreign or newer database."""
    tables = session.tables()
    if not tables:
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


def migrate(session: Session, scripts: Sequence[str], place: str) -> None:
    """Bring a schema up to date. The caller holds a transaction that keeps other migrators out."""
    for script in pending(session, scripts, place):
        session.run_script(script)
        session.execute("UPDATE jobflow_meta SET version = version + 1")
