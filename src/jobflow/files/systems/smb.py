"""Folders on SMB shares: their options and login.

Each location has connections of its own. smbprotocol's `smbclient` shares them across the process, so that a
second job would act under the first one's login.
"""

import socket
import uuid
from contextlib import suppress
from typing import Any

from smbprotocol.connection import Connection
from smbprotocol.exceptions import SMBAuthenticationError, SMBException, SMBResponseException
from smbprotocol.session import Session

from jobflow.files.systems.failures import Guard
from jobflow.files.systems.options import Url, check_login, check_names, server_origin, take_timeout
from jobflow.files.systems.place import Place
from jobflow.files.systems.pooled import PooledFileSystem
from jobflow.files.systems.smb_session import SmbSession
from jobflow.values import checks
from jobflow.values.errors import ConfigError

_PORT = 445
_OPTIONS = ("port", "username", "password", "encrypt", "require_signing", "auth_protocol", "timeout")
#: A request costs one for each 64 KiB that it carries.
_CREDITS = 64


def at_url(url: Url) -> Place:
    check_names(url.options, _OPTIONS, "SMB")
    return _place(url.host, url.path, dict(url.options))


def on_instance(fs: Any, path: str, options: dict[str, Any]) -> Place:
    """Connect as an fsspec instance does."""
    check_names(
        options, ("require_signing", "auth_protocol", "timeout"), "An SMBFileSystem that is already made"
    )
    settings = {name: value for name in _OPTIONS if (value := getattr(fs, name, None)) is not None}
    return _place(fs.host, f"/{path.lstrip('/')}", settings | options)


def _place(host: str, path: str, options: dict[str, Any]) -> Place:
    check_login(options)
    origin, timeout = server_origin("smb", host, options, _PORT), take_timeout(options)
    if not path.strip("/"):
        raise ConfigError("The smb:// location names no share. Use smb://host/share/folder.")
    signs = checks.flag(options.get("require_signing", True), "require_signing")
    encrypts = checks.flag(options.get("encrypt", False), "encrypt")
    protocol = checks.choice(
        options.get("auth_protocol", "negotiate"), "auth_protocol", ("negotiate", "ntlm", "kerberos")
    )

    def connect() -> SmbSession:
        connection = _Connection(uuid.uuid4(), host, options.get("port", _PORT), require_signing=signs)
        session = Session(
            connection, options.get("username"), options.get("password"), encrypts, auth_protocol=protocol
        )
        try:
            connection.open(timeout)
            _log_in(session)
            # Any but a guest has a key, and SMB 3.1.1 opens no share for it unless it signs.
            session.signing_required = bool(session.signing_key) and not session.encrypt_data
            connection.echo(session.session_id, timeout, credit_request=_CREDITS)
        except BaseException:
            with suppress(OSError):
                connection.transport.close()
            raise
        return SmbSession(session)

    filesystem = PooledFileSystem(connect, origin, Guard(origin, options), timeout)
    server = server_origin("smb", host, options | {"username": ""}, _PORT)  # a share is one for all accounts
    return Place(filesystem, path, origin, server=server, caseless=True)


def _log_in(session: Any) -> None:
    try:
        session.connect()
    except (SMBAuthenticationError, SMBResponseException) as error:
        raise PermissionError(f"The login was refused: {error}") from None
    except SMBException as error:
        if "guest" not in str(error):
            raise
        raise PermissionError(
            "The server took the login for a guest's, which cannot be signed. Check the username and "
            "password or, for a guest share, give the storage option require_signing=False."
        ) from None


class _Connection(Connection):  # type: ignore[misc]
    """smbprotocol's connection, with a limit on every wait."""

    def open(self, timeout: float) -> None:
        self._timeout = timeout
        try:
            self.connect(timeout=timeout)
        except ValueError as error:  # how it reports a server that is out of reach
            raise ConnectionError(str(error)) from None
        self.transport._sock.settimeout(timeout)
        self.transport._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def receive(self, request: Any, wait: bool = True, timeout: float | None = None, **options: Any) -> Any:
        if not request.response_event.wait(self._timeout if self.transport.connected else 0):
            raise TimeoutError if self.transport.connected else ConnectionError("The server hung up")
        return super().receive(request, wait, self._timeout, **options)
