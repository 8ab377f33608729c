"""A mailbox's settings, checked. No error here quotes what may be a credential."""

import os
import re
from collections.abc import Awaitable, Callable, Mapping
from datetime import date, datetime, timedelta
from typing import Literal

import attrs

from jobflow.files.destination import Destination, Location, dated_part, resolve
from jobflow.files.patterns import Patterns, split_patterns
from jobflow.files.readiness import Immediately
from jobflow.files.settings import FileSettings
from jobflow.values import checks
from jobflow.values.data import Tag, check_priority, encode_tags
from jobflow.values.errors import ConfigError
from jobflow.values.times import Duration, Forever, duration, retention

PORTS = {"implicit": 993, "starttls": 143, "none": 143}

_HOST = re.compile(r"[\w.-]+|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*")
_KEYWORD = re.compile(r"[\w$.-]{1,64}", re.ASCII)
_SYSTEM_FLAGS = ("\\Seen", "\\Flagged", "\\Answered")


def _keep(value: Duration) -> timedelta | Forever:
    return retention(value, "keep")


def _timeout(value: Duration) -> timedelta:
    return duration(value, "timeout", positive=True)


def _ca_file(value: Location | None) -> str | None:
    if not isinstance(value, str | os.PathLike | None):
        raise ConfigError(f"ca_file={value!r} is not a path. Use that of a PEM file.")
    return None if value is None else os.path.abspath(os.path.expanduser(value))


def _mark(value: str | None) -> str | None:
    if value is None:
        return None
    if isinstance(value, str):
        flag = "\\" + value.removeprefix("\\").capitalize()
        if flag in _SYSTEM_FLAGS:
            return flag
        if _KEYWORD.fullmatch(value):
            return value
    raise ConfigError(
        f"mark={value!r} is not allowed. Use 'seen', 'flagged', 'answered' or a keyword such as 'Imported'."
    )


def _check_line(value: object, name: str) -> None:
    if not isinstance(value, str) or not value or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", value):
        raise ConfigError(
            f"{name} is empty, or is not one line of text. Use a str with no line end.", setting=name
        )


@attrs.frozen(eq=False, repr=False)
class MailSettings:
    """The fields of `Mailbox`, which documents them. The code that talks to the server needs only these."""

    host: str
    pattern: tuple[str, ...] = attrs.field(default=("*",), converter=split_patterns)
    username: str = attrs.field(kw_only=True)
    folder: Location = attrs.field(kw_only=True)
    password: str | None = attrs.field(default=None, kw_only=True)
    token: str | Callable[[], str | Awaitable[str]] | None = attrs.field(default=None, kw_only=True)
    tls: Literal["implicit", "starttls", "none"] = attrs.field(default="implicit", kw_only=True)
    port: int | None = attrs.field(default=None, kw_only=True)
    ca_file: str | None = attrs.field(default=None, kw_only=True, converter=_ca_file)
    timeout: timedelta = attrs.field(default=timedelta(seconds=30), kw_only=True, converter=_timeout)

    mailbox: str = attrs.field(default="INBOX", kw_only=True)
    since: date | None = attrs.field(default=None, kw_only=True)
    mark: str | None = attrs.field(default=None, kw_only=True, converter=_mark)
    move_to: str | None = attrs.field(default=None, kw_only=True)
    max_size: int = attrs.field(default=64 * 1024 * 1024, kw_only=True)
    max_per_poll: int | None = attrs.field(default=None, kw_only=True)

    ignore_case: bool = attrs.field(default=True, kw_only=True)
    require_attachment: bool = attrs.field(default=False, kw_only=True)
    original: bool = attrs.field(default=False, kw_only=True)
    done: Location | Destination = attrs.field(default="done", kw_only=True)
    failed: Location | Destination = attrs.field(default="failed", kw_only=True)
    keep: timedelta | Forever = attrs.field(default="forever", kw_only=True, converter=_keep)
    priority: int = attrs.field(default=0, kw_only=True)
    tags: Mapping[str, Tag] | None = attrs.field(default=None, kw_only=True)

    file_settings: FileSettings = attrs.field(init=False)

    @file_settings.default
    def _file_settings(self) -> FileSettings:
        source = Destination(self.folder)
        root = source.place()
        if root.origin:
            raise ConfigError(
                f"folder={root.address!r} is not on this machine. Use a local or mounted folder; "
                "done= and failed= may be remote."
            )
        return FileSettings(
            root=root,
            done=resolve(self.done, "done", source, root),
            failed=resolve(self.failed, "failed", source, root),
            ready=Immediately(),
            give_up_after=timedelta(0),
            keep=self.keep,
            priority=self.priority,
            tags=self.tags,
            dated={"done": dated_part(self.done, "done"), "failed": dated_part(self.failed, "failed")},
            is_made=True,
        )

    def __attrs_post_init__(self) -> None:
        self._check_server()
        self._check_login()
        self._check_mailboxes()
        if self.since is not None and (not isinstance(self.since, date) or isinstance(self.since, datetime)):
            raise ConfigError(
                f"since={self.since!r} is not a day. Use a date, such as date(2027, 1, 31).", setting="since"
            )
        checks.count(self.max_size, "max_size")
        checks.optional_count(self.max_per_poll, "max_per_poll")
        for name in ("ignore_case", "require_attachment", "original"):
            checks.flag(getattr(self, name), name)
        check_priority(self.priority)
        encode_tags(self.tags)

    def _check_server(self) -> None:
        if not isinstance(self.host, str) or not _HOST.fullmatch(self.host):
            raise ConfigError(
                "host is not a server's name. Use one such as 'imap.example.com', "
                "and give the port, username and password as settings of their own.",
                setting="host",
            )
        checks.choice(self.tls, "tls", PORTS)
        if self.port is not None and checks.count(self.port, "port") > 65_535:
            raise ConfigError(
                f"port={self.port} is not a port. Use a number from 1 to 65535.", setting="port"
            )
        if self.tls == "none" and self.ca_file is not None:
            raise ConfigError("ca_file has no effect with tls='none'. Leave one of them out.")

    def _check_login(self) -> None:
        _check_line(self.username, "username")
        if (self.password is None) == (self.token is None):
            raise ConfigError("A Mailbox logs in with a password or, for OAuth2, a token. Give exactly one.")
        if self.password is not None:
            _check_line(self.password, "password")
        elif not callable(self.token):
            _check_line(self.token, "token")

    def _check_mailboxes(self) -> None:
        _check_line(self.mailbox, "mailbox")
        if self.move_to is not None:
            _check_line(self.move_to, "move_to")
            if self.move_to.casefold() == self.mailbox.casefold():
                raise ConfigError(
                    f"move_to={self.move_to!r} is the mailbox that is read. Use another, such as 'Imported'."
                )

    @property
    def patterns(self) -> Patterns:
        return Patterns(self.pattern, self.ignore_case)

    @property
    def server_port(self) -> int:
        return self.port or PORTS[self.tls]

    @property
    def address(self) -> str:
        """Names the mailbox in messages and notes. It holds no password or token."""
        host = f"[{self.host}]" if ":" in self.host else self.host.lower()
        port = "" if self.server_port == PORTS[self.tls] else f":{self.port}"
        return f"imap://{self.username}@{host}{port}/{self.mailbox}"
