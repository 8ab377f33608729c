"""Spotting credentials that are written out, to keep them from files, stores and messages."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from jobflow.config.problems import Place

_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|(?<![a-z])pass|pwd|secret|token|credentials?|authorization|connection.?string"
    r"|(api|access|account|private|secret|customer).?key)$",
    re.IGNORECASE,
)
# Up to the last `@`, since a password may hold a raw `/` or `@`. A web server's port is no password.
_LOGIN = re.compile(r"(?!(?:(?<=http)|(?<=https))://[\w.-]+:\d{1,5}/)://[^\s:/\[]{0,256}:(\S{1,4096})@")
# A text that is one URL may have spaces in its login, which a folder's location accepts.
_SPACED_LOGIN = re.compile(r"\s*(?!https?:)[\w+.-]{2,32}://[^:/\[]{0,256}:([^/]{1,4096})@", re.IGNORECASE)
_PARAMETER = re.compile(r"(?:^|[?&;\s])([\w-]{1,64}) {0,8}=(?= {0,8}([^&;\s]{1,4096}))")
_SIGNATURE = re.compile(r"(^|-)sig(nature)?$", re.IGNORECASE)


class Credential(NamedTuple):
    """A password or a token that was found written out in a job's settings."""

    place: Place
    text: str
    embedded: bool  # in a URL or a connection string

    @property
    def refusal(self) -> str:
        reference = '{ env = "NAME" }'
        if self.embedded:
            return (
                "It holds a credential, which would be kept as plain text. Put the whole value in an "
                f"environment variable and write {reference}, or give only the password that way."
            )
        return f"A credential would be kept as plain text. Put it in the environment and write {reference}."


def names_a_secret(place: Place) -> bool:
    name = next((step for step in reversed(place) if isinstance(step, str)), "")
    if "storage_options" in place and name in ("key", "pkey"):
        return True
    return "tags" not in place and "delays" not in place and _SECRET_NAME.search(name) is not None


def credentials_in_text(text: str) -> Iterator[str]:
    """The passwords and tokens in a URL or a connection string, as written and decoded."""
    found = _LOGIN.findall(text) if "@" in text else []
    found += spaced.groups() if (spaced := _SPACED_LOGIN.match(text)) else ()
    found += (
        v for name, v in _PARAMETER.findall(text) if _SECRET_NAME.search(name) or _SIGNATURE.search(name)
    )
    for secret in found:
        yield from (secret, unquote(secret))


def find_credentials(value: object, place: Place = ()) -> Iterator[Credential]:
    """The credentials that are written out anywhere in a job's settings, given as JSON values."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from find_credentials(member, (*place, name))
    elif isinstance(value, list):
        for index, member in enumerate(value):
            yield from find_credentials(member, (*place, index))
    elif isinstance(value, str):
        if value and names_a_secret(place):
            yield Credential(place, value, embedded=False)
        else:
            yield from (Credential(place, secret, embedded=True) for secret in credentials_in_text(value))
    elif type(value) is int and names_a_secret(place) and "pass" in str(place[-1]).lower():
        yield Credential(place, str(value), embedded=False)
