"""Folders on FTP and FTPS servers: their options, TLS and login."""

import codecs
import ftplib
import os
import posixpath
import socket
import ssl
from collections.abc import Callable
from typing import Any

from jobflow.files.systems.failures import Guard
from jobflow.files.systems.ftp_session import WIRE_ENCODING, FtpSession, on_wire
from jobflow.files.systems.options import Url, check_login, check_names, server_origin, take_timeout
from jobflow.files.systems.place import Place
from jobflow.files.systems.pooled import PooledFileSystem
from jobflow.values.errors import ConfigError

_PORT, _IMPLICIT_PORT = 21, 990
_OUR_OPTIONS = ("timeout", "ssl_context", "ca_file")
_LOGIN_OPTIONS = ("port", "username", "password", "acct", "encoding", "tls")


def at_url(url: Url, *, secure: bool) -> Place:
    check_names(url.options, (*_OUR_OPTIONS, *_LOGIN_OPTIONS), "FTP")
    options = dict(url.options)
    if secure and not options.setdefault(
        "tls", "implicit" if options.get("port") == _IMPLICIT_PORT else True
    ):
        raise ConfigError("tls=False contradicts ftps://. Use ftp:// for a server that has no TLS.")
    return _place(url.host, url.path, options)


def on_instance(fs: Any, path: str, options: dict[str, Any]) -> Place:
    """Connect as an fsspec instance does. Its own connection hangs under threads, and never recovers."""
    check_names(options, _OUR_OPTIONS, "An FTPFileSystem that is already made")
    settings = dict(zip(("username", "password", "acct"), fs.cred, strict=True))
    settings |= {"port": fs.port, "timeout": fs.timeout, "encoding": getattr(fs, "encoding", "utf-8")}
    settings["tls"] = "implicit" if isinstance(fs.tls, str) else bool(fs.tls)
    context = getattr(fs.ftp, "context", None)
    if context and context.check_hostname and not options.get("ca_file"):  # fsspec's own checks nothing
        settings["ssl_context"] = context
    return _place(fs.host, posixpath.join("/", path), settings | options)


def _place(host: str, path: str, options: dict[str, Any]) -> Place:
    check_login(options)
    tls, encoding = options.get("tls", False), options.get("encoding", "utf-8")
    if tls not in (False, True, "implicit"):
        raise ConfigError(f"tls={tls!r} is not allowed. Use True, False or 'implicit'.")
    try:
        codecs.lookup(encoding)
    except (LookupError, TypeError):
        raise ConfigError(
            f"encoding={encoding!r} is not known. Use one such as 'utf-8' or 'cp1252'."
        ) from None
    usual_port = _IMPLICIT_PORT if tls == "implicit" else _PORT
    origin = server_origin("ftps" if tls else "ftp", host, options, usual_port)
    timeout = take_timeout(options)
    context = _context_maker(options, tls=bool(tls))

    def connect() -> FtpSession:
        ftp = _Tls(context(), implicit=tls == "implicit") if tls else ftplib.FTP(encoding=WIRE_ENCODING)
        try:
            ftp.connect(host, options.get("port", usual_port), timeout)
            _log_in(
                ftp, *(on_wire(options.get(name, ""), encoding) for name in ("username", "password", "acct"))
            )
            return FtpSession(ftp, encoding)
        except BaseException:
            ftp.close()
            raise

    filesystem = PooledFileSystem(connect, origin, Guard(origin, options), timeout, publishes=False)
    return Place(filesystem, path, origin)


def _context_maker(options: dict[str, Any], *, tls: bool) -> Callable[[], ssl.SSLContext]:
    context, ca_file = options.get("ssl_context"), options.get("ca_file")
    if not tls and (context or ca_file):
        raise ConfigError(
            "ssl_context and ca_file do nothing for ftp://, which is not encrypted. Use ftps://."
        )
    if context and ca_file:
        raise ConfigError("ssl_context and ca_file were both given. Load the file into the context.")
    if not isinstance(context, ssl.SSLContext | None):
        raise ConfigError("ssl_context is not an SSLContext. Use one from ssl.create_default_context().")
    if not isinstance(ca_file, str | os.PathLike | None):
        raise ConfigError("ca_file is not a path. Use the path of a PEM file of certificates to trust.")
    trusted = os.path.abspath(os.path.expanduser(ca_file)) if ca_file else None
    return lambda: context or ssl.create_default_context(cafile=trusted)


def _log_in(ftp: ftplib.FTP, username: str, password: str, account: str) -> None:
    if isinstance(ftp, _Tls) and not isinstance(ftp.sock, ssl.SSLSocket):
        ftp.auth()
    try:
        ftp.login(username, password, account)
    except ftplib.error_perm as error:
        raise PermissionError(f"The login was refused: {error}") from None
    if isinstance(ftp, _Tls):
        ftp.prot_p()


class _Tls(ftplib.FTP_TLS):
    """ftplib's TLS client, with implicit TLS and with session reuse on data connections."""

    def __init__(self, context: ssl.SSLContext, *, implicit: bool) -> None:
        super().__init__(context=context, encoding=WIRE_ENCODING)
        self._implicit = implicit

    def getresp(self) -> str:
        # `connect` leaves no other place between opening the socket and reading the greeting.
        if self._implicit and self.sock and not isinstance(self.sock, ssl.SSLSocket):
            if self.file:
                self.file.close()
            self.sock = self.context.wrap_socket(self.sock, server_hostname=self.host)
            self.file = self.sock.makefile("r", encoding=self.encoding)
        return super().getresp()

    def ntransfercmd(self, cmd: str, rest: int | str | None = None) -> tuple[socket.socket, int | None]:
        data, size = ftplib.FTP.ntransfercmd(self, cmd, rest)
        # Many servers take a data connection only if it resumes the TLS session of the login.
        session = self.sock.session if isinstance(self.sock, ssl.SSLSocket) else None
        return self.context.wrap_socket(data, server_hostname=self.host, session=session), size
