"""From a path or a URL to a store. No error here quotes a URL, which may hold a password."""

import os
import re
from typing import cast
from urllib.parse import unquote

from jobflow.config.credentials import credentials_in_text
from jobflow.config.problems import without
from jobflow.config.registry import Registry
from jobflow.protocols.store import Store
from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError

_SCHEME = re.compile(r"([a-z][a-z0-9+._-]*)://", re.IGNORECASE)
# What would otherwise become an empty database in a file of that name: a URL that `Path` has flattened or
# that lacks its slashes, or libpq's keywords.
_NOT_A_PATH = re.compile(r"://|^(sqlite|postgres(ql)?)(\+\w+)?:|:/[^/]*@|(^|\s)(host|dbname|password)=", re.I)
_FORMS = "a path such as 'jobflow.db', ':memory:', a URL such as 'postgresql://host/database', or a Store"


def resolve_store(store: Store | str | os.PathLike[str], registry: Registry) -> Store:
    """Read a `store=` argument. Nothing is opened yet."""
    if not isinstance(store, str | os.PathLike):
        if not _is_store(store):
            raise ConfigError(f"store= is a {type(store).__name__}. Use {_FORMS}.")
        return store
    text = os.fsdecode(store)
    if scheme := _SCHEME.match(text.strip()):
        return _at_url(scheme[1].lower(), text.strip(), registry)
    if _NOT_A_PATH.search(text):
        raise ConfigError(
            f"store= is neither a file name nor a whole URL. Use {_FORMS}. Give a URL as a str."
        )
    return _sqlite(text)


def sqlite_at_url(url: str) -> Store:
    """As in SQLAlchemy: `sqlite:///relative.db` and `sqlite:////absolute.db`."""
    match = re.fullmatch(r"[^:]+:///([^?]+)", url)
    if match is None:
        raise ConfigError(
            "A SQLite URL is sqlite:///relative.db, sqlite:////absolute.db or sqlite:///:memory:, "
            "with no host and no options."
        )
    return _sqlite(unquote(match[1]))


def postgres_at_url(url: str) -> Store:
    # Imported here, so that a missing extra is reported as that, and not as a broken plugin.
    from jobflow.stores.postgres.store import PostgresStore

    return PostgresStore(url)


def _sqlite(path: str) -> Store:
    from jobflow.stores.sqlite.store import SQLiteStore

    return SQLiteStore(path)


def _at_url(scheme: str, url: str, registry: Registry) -> Store:
    name = scheme if registry.has("stores", scheme) else scheme.partition("+")[0]  # postgresql+psycopg
    make = registry.find("stores", name)
    try:
        store = make(url)
    except ConfigError as error:
        trouble = str(error)
    except Exception as error:
        trouble = f"{registry.origin('stores', name)} failed: {describe_error(error)}"
    else:
        if _is_store(store):
            return cast(Store, store)
        trouble = f"{registry.origin('stores', name)} gave a {type(store).__name__}, not a Store."
    # Raised out here, so that the first error, which may quote the URL, is not attached.
    raise ConfigError(without(credentials_in_text(url), trouble))


def _is_store(value: object) -> bool:
    return not isinstance(value, type) and all(hasattr(value, name) for name in ("open", "add", "find"))
