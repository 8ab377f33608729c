"""Reading a PostgreSQL URL without ever showing its password."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

import attrs
from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from jobflow.values.errors import ConfigError

DEFAULT_SCHEMA = "jobflow"
_MAX_IDENTIFIER_BYTES = 63

# A driver's name, as SQLAlchemy's URLs have it, is ignored.
_URL = re.compile(r"(?i:postgres(?:ql)?(?:\+\w+)?)://((?:[^@/]*@)?[^?]*)\??(.*)", re.DOTALL)

_DEFAULTS = {
    "fallback_application_name": "jobflow",
    "connect_timeout": "3",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
}


@attrs.frozen
class Address:
    """Where a store is: libpq's connection parameters and the schema. It prints without the password."""

    parameters: dict[str, Any] = attrs.field(repr=False)
    schema: str

    def __str__(self) -> str:
        host, port, database = (self.parameters.get(name, "") for name in ("host", "port", "dbname"))
        return describe(host, port, database, self.schema)


def describe(host: str, port: object, database: str, schema: str) -> str:
    host = f"[{host}]" if ":" in host else quote(host, safe=",")
    return f"postgresql://{host}{f':{port}' if port else ''}/{quote(database)}?schema={quote(schema)}"


def parse_address(url: str, schema: str) -> Address:
    match = _URL.fullmatch(url.strip()) if isinstance(url, str) else None
    parameters = None
    options = match[2].split("&") if match else []
    if match and "\0" not in url:
        query = "&".join(option for option in options if option and not option.startswith("schema="))
        with suppress(ProgrammingError, UnicodeError):  # their messages quote the URL
            parameters = conninfo_to_dict(f"postgresql://{match[1]}{'?' if query else ''}{query}")
    named = {unquote(option.removeprefix("schema=")) for option in options if option.startswith("schema=")}
    if parameters is None or _has_stray_password(parameters, named):
        raise ConfigError(
            "The PostgreSQL URL cannot be read. It is not shown, since it may hold a password. Use "
            "postgresql://user:password@host:5432/database?name=value&name=value with libpq's parameters or "
            "schema=, and percent-encode any of @ / ? & % and space in its parts."
        )

    if schema != DEFAULT_SCHEMA:
        named.add(_check_schema(schema))
    if len(named) > 1:
        raise ConfigError(f"The store is given several schemas: {sorted(named)}. Name only one.")
    return Address(
        {**_DEFAULTS, **parameters, "client_encoding": "UTF8"},
        _check_schema(named.pop() if named else DEFAULT_SCHEMA),
    )


def _has_stray_password(parameters: dict[str, Any], schemas: set[str]) -> bool:
    """Whether an unescaped password, or one after the wrong separator, is in a part that messages show."""
    shown = [*(parameters.get(name, "") for name in ("host", "dbname", "user")), *schemas]
    return (
        any(re.search(r"(?i)(password|pwd)\s*=", part) for part in shown)
        or "@" in parameters.get("host", "") + parameters.get("dbname", "")
        or "?" in parameters.get("user", "")
        or not re.fullmatch(r"[\d,]*", parameters.get("port", ""))
    )


def _check_schema(schema: str) -> str:
    if (
        not isinstance(schema, str)
        or not schema.isprintable()
        or not 0 < len(schema.encode()) <= _MAX_IDENTIFIER_BYTES
        or schema.startswith(("pg_", "$"))
    ):
        raise ConfigError(
            f"schema={schema!r} is not allowed. Use a name of 1 to {_MAX_IDENTIFIER_BYTES} bytes "
            "that does not start with 'pg_' or '$', such as 'jobflow'."
        )
    return schema
