"""Folders on SFTP servers: their options, host keys and login."""

import functools
import os
import posixpath
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from jobflow.files.systems.failures import Guard
from jobflow.files.systems.options import Url, check_login, check_names, server_origin, take_timeout
from jobflow.files.systems.place import Place
from jobflow.files.systems.pooled import PooledFileSystem
from jobflow.files.systems.sftp_session import HOME, SftpSession
from jobflow.files.systems.sftp_wire import Wire, deadline
from jobflow.values.errors import ConfigError

_PORT = 22
_USUAL_KNOWN_HOSTS = ("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts")
_LOGIN_OPTIONS = (
    *("port", "username", "password", "key_filename", "pkey", "passphrase", "allow_agent", "look_for_keys"),
    *("compress", "disabled_algorithms", "auth_strategy"),
)


def at_url(url: Url) -> Place:
    check_names(url.options, (*_LOGIN_OPTIONS, "known_hosts", "timeout"), "SFTP")
    return _place(url.host, url.path, dict(url.options), None)


def on_instance(fs: Any, path: str, options: dict[str, Any]) -> Place:
    """Connect as an fsspec instance does. Its own connection hangs under threads, and never recovers."""
    check_names(options, ("known_hosts", "timeout"), "An SFTPFileSystem that is already made")
    if fs.ssh_kwargs.get("sock"):
        raise ConfigError("An SFTPFileSystem made with sock= cannot reconnect. Give it a host and a port.")
    settings = {k: v for k, v in fs.ssh_kwargs.items() if k in (*_LOGIN_OPTIONS, "timeout") and v is not None}
    # fsspec accepts any host key at each connection. We accept only the one that it has accepted already.
    transport = fs.client.get_transport()
    accepted = None if options.get("known_hosts") or transport is None else transport.host_key
    return _place(fs.host, posixpath.join(HOME, path), settings | options, accepted)


def _place(host: str, path: str, options: dict[str, Any], accepted: paramiko.PKey | None) -> Place:
    check_login(options)
    origin = server_origin("sftp", host, options, _PORT)
    timeout = take_timeout(options)
    files = _paths(options.pop("known_hosts", None), "known_hosts")
    if "key_filename" in options:
        options["key_filename"] = _paths(options["key_filename"], "key_filename")
    port = options.get("port", _PORT)
    name = host.lower() if port == _PORT else f"[{host.lower()}]:{port}"

    def connect() -> SftpSession:
        keys = [accepted] if accepted else _known_keys(name, files)
        return SftpSession(_log_in(host, options, _OnlyTheseKeys(keys), timeout))

    return Place(PooledFileSystem(connect, origin, Guard(origin, options), timeout), path, origin)


def _paths(value: Any, name: str) -> list[str]:
    values = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(path, str | os.PathLike) and path for path in values):
        raise ConfigError(f"The storage option {name!r} is not a path. Use a file's path, or a list of them.")
    return [os.path.abspath(os.path.expanduser(path)) for path in values]


class _OnlyTheseKeys(paramiko.MissingHostKeyPolicy):
    """A paramiko policy that refuses a server unless its host key is one of the given keys."""

    def __init__(self, keys: Sequence[paramiko.PKey]) -> None:
        self._keys = keys

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        if not any(key.asbytes() == known.asbytes() for known in self._keys):
            trouble = "is not the one that is known for it" if self._keys else "is not in known_hosts"
            raise ConnectionError(
                f"The host key of {hostname}, {key.fingerprint}, {trouble}. Confirm it with the server's "
                "owner, then add it to ~/.ssh/known_hosts or to the file in the storage option known_hosts."
            )

    def transport(self, sock: Any, *args: Any, **settings: Any) -> paramiko.Transport:
        """A transport that asks first for a type of key that we know, as a server may have several."""
        transport = paramiko.Transport(sock, *args, **settings)
        known = {key.get_name() for key in self._keys}
        security = transport.get_security_options()
        security.key_types = sorted(
            security.key_types, key=lambda name: re.sub(r"^rsa-sha2-\d+$", "ssh-rsa", name) not in known
        )
        return transport


def _log_in(host: str, options: dict[str, Any], policy: _OnlyTheseKeys, timeout: float) -> Wire:
    sock = socket.create_connection((host, options.get("port", _PORT)), timeout)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client = paramiko.SSHClient()
    client.set_missing_host_key_policy(policy)
    hang_up = functools.partial(_hang_up, client, sock)
    try:
        # paramiko has several timeouts, and some waits that none of them covers.
        with deadline(timeout, hang_up):
            limits: dict[str, Any] = dict.fromkeys(("banner_timeout", "auth_timeout"), 2 * timeout)
            client.connect(host, sock=sock, transport_factory=policy.transport, **limits, **options)
            transport = client.get_transport()
            if transport is None:
                raise ConnectionError("The server closed the connection")
            channel = transport.open_session()
            channel.invoke_subsystem("sftp")
            return Wire(channel, hang_up, timeout)
    except BaseException as error:
        hang_up()
        if isinstance(error, paramiko.AuthenticationException):
            raise PermissionError(f"The login was refused: {error}") from None
        raise


def _hang_up(client: paramiko.SSHClient, sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)  # wakes any thread that waits on it
    if transport := client.get_transport():
        transport.close()
    with suppress(AttributeError):  # when two threads close it at once
        client.close()
    sock.close()


def _known_keys(host: str, files: Sequence[str]) -> list[paramiko.PKey]:
    """The keys on record for a host. paramiko's own loader fails on a line that starts with a marker."""
    usual = (os.path.expanduser(path) for path in _USUAL_KNOWN_HOSTS)
    trusted: list[paramiko.PKey] = []
    revoked: list[paramiko.PKey] = []
    for marker, names, kind, key in _lines(files or [path for path in usual if os.path.exists(path)]):
        if marker in ("", "@revoked") and _names_host(names, host):
            with suppress(InvalidHostKey, paramiko.SSHException, ValueError):
                if (entry := HostKeyEntry.from_line(f"{names} {kind} {key}")) and entry.key:
                    (revoked if marker else trusted).append(entry.key)
    return [key for key in trusted if key not in revoked]


def _lines(files: Sequence[str]) -> Iterator[list[str]]:
    for path in files:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            for line in file:
                fields = line.split() if line.lstrip().startswith("@") else ["", *line.split()]
                if len(fields) >= 4 and not fields[1].startswith("#"):
                    yield fields[:4]


def _names_host(names: str, host: str) -> bool:
    if names.startswith("|1|"):
        with suppress(ValueError, AssertionError):
            return paramiko.HostKeys.hash_host(host, names) == names
        return False
    # In these patterns, brackets are literal.
    matching = [
        name for name in names.lower().split(",") if fnmatchcase(host, name.lstrip("!").replace("[", "[[]"))
    ]
    return bool(matching) and not any(name.startswith("!") for name in matching)
