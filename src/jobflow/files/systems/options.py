"""Reading URLs and storage options. No error here quotes either, as both may hold credentials."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from jobflow.values.errors import ConfigError, did_you_mean
from jobflow.values.times import duration

DEFAULT_TIMEOUT = 30

_SERVER_OPTIONS = ("endpoint_url", "base_url", "account_name", "account_host", "host", "port")
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[\w:.%]+)\]|(?P<host>[\w.-]*))(?::(?P<port>[0-9]{1,5})?)?")
#: These servers may have Windows accounts, which people also write as `DOMAIN/user`.
_WITH_DOMAINS = ("smb", "sftp", "ssh", "ftp", "ftps")
_USER_AND_PASSWORD = re.compile(r"/?(?![A-Za-z]:/)[^/:]+:.*@", re.S)  # `C:/` would be a Windows drive


class Url(NamedTuple):
    """A server's URL, split into its host, its path and the options to connect with."""

    host: str
    path: str  # literal: `?`, `#` and `%20` are parts of names
    options: dict[str, Any]  # the storage options, over the URL's port, username and password


def split_url(scheme: str, rest: str, options: Mapping[str, Any]) -> Url:
    """Read the `user:password@host:port/path` that follows `scheme://`."""
    authority, _, path = rest.partition("/")
    login, _, server = authority.rpartition("@")
    username, _, password = login.partition(":")
    match = _HOST_AND_PORT.fullmatch(server)
    cut_login = "@" in path and _may_be_cut_login(scheme, login, server, path, options)
    if not match or cut_login or int(match["port"] or 0) > 65_535:
        raise ConfigError(
            f"The {scheme}:// location cannot be read as {scheme}://user:password@host:port/path. If the "
            "login has a '/' or the path has an '@', give username and password in storage_options, and "
            "take them out of the URL."
        )
    found = {"username": unquote(username), "password": unquote(password), "port": int(match["port"] or 0)}
    given = {name: value for name, value in options.items() if value is not None}
    return Url(match["v6"] or match["host"], f"/{path}", {k: v for k, v in found.items() if v} | given)


def _may_be_cut_login(scheme: str, login: str, server: str, path: str, options: Mapping[str, Any]) -> bool:
    """With a raw slash in a login, its two halves would pass for a host and a path, and be shown."""
    if login.partition(":")[2]:  # me:pa@ss/word@host
        return True
    if not login and scheme in _WITH_DOMAINS and _USER_AND_PASSWORD.match(path):  # OFFICE/me:password@host
        return True
    # me@corp.example:/word@host, or me:12/word@host
    return "username" not in options and (server.endswith(":") if login else ":" in server)


def server_origin(scheme: str, host: str, options: Mapping[str, Any], usual_port: int) -> str:
    """The start of a server's addresses. It names the account, since each may see folders of its own."""
    if not host:
        raise ConfigError(f"The {scheme}:// location names no server. Use {scheme}://host/path.")
    account = f"{options['username']}@" if options.get("username") else ""
    port = options.get("port", usual_port)
    name = f"[{host}]" if ":" in host else host
    return f"{scheme}://{account}{name.lower()}" + ("" if port == usual_port else f":{port}")


def server_of(origin: str, options: Mapping[str, Any]) -> str:
    """An origin, with whatever in the options chooses its server. It holds no secret."""
    settings = {**(options.get("client_kwargs") or {}), **options}
    named = [str(settings[name]) for name in _SERVER_OPTIONS if settings.get(name)]
    named += re.findall(r"(?i)(?:AccountName|BlobEndpoint)=([^;]+)", options.get("connection_string") or "")
    bare = sorted(re.sub(r"^\w+://([^/]*@)?|/*(\?.*)?$", "", each).lower() for each in named)
    return " ".join([*bare, origin])


def take_timeout(options: dict[str, Any]) -> float:
    value = options.pop("timeout", None)
    return duration(DEFAULT_TIMEOUT if value is None else value, "timeout", positive=True).total_seconds()


def check_names(options: Mapping[str, Any], known: Collection[str], subject: str) -> None:
    for name in options:
        if name not in known:
            fix = f"Use {', '.join(sorted(known))}." if known else "Leave storage_options out."
            raise ConfigError(
                f"{subject} has no storage option {name!r}. {fix}{did_you_mean(name, known)}",
                setting="storage_options",
            )


def check_login(options: Mapping[str, Any]) -> None:
    port = options.get("port", 1)
    if isinstance(port, bool) or not isinstance(port, int) or not 0 < port < 65_536:
        raise ConfigError(f"The storage option port={port!r} is not a port. Use a number from 1 to 65535.")
    for name in ("username", "password"):
        value = options.get(name, "")
        if not isinstance(value, str) or "\n" in value or "\r" in value:
            raise ConfigError(
                f"The storage option {name!r} is not one line of text. Use a str with no line end."
            )
