"""Keeping passwords out of errors and logs."""

import re
import reprlib
import traceback

_DOMAIN = r"(?:smb|ssh|ftps?)://[\w.-]{1,64}//?(?![A-Za-z]:/)(?:\w{1,64} )?"  # as in OFFICE/Mail Room
_USER = rf"(?:{_DOMAIN}|://(?!\[[\da-fA-F]*:))[^\s/:]{{0,256}}:"
# A password may hold a slash or an @ that nobody escaped, so a port that an @ follows may be one too.
_PASSWORD_OF_USER = re.compile(rf"{_USER}((?:(?!://)\S)+)@")
# It may hold spaces too, unless it starts like a port or a path.
_PASSPHRASE_OF_USER = re.compile(rf"{_USER}(?!\d+\b|[/\\\s])([^\n@]{{1,256}})@")

_BLANK = r"(?:\s|\\[tn])"  # also as `repr` writes it
_NAMED = rf"(?:password|passwd|pwd)[\w.%\[\]-]{{0,64}}{_BLANK}*="
_QUOTED = r"""(?:"[^"\n]*"|\{(?:[^}\n]|\}\})*\}?)"""
_UNQUOTED = r"""(?:(?:\\ |[^\s&;])*[^\s&;'"])?"""
_PARAMETERS = [
    re.compile(rf"{_NAMED}{gap}((?:\\?(?:{single_quoted}|{_QUOTED}))*{_UNQUOTED})", re.IGNORECASE)
    # What follows a space may be the value, or the name of another password after an empty one.
    for gap in (f"{_BLANK}*", rf"(?:{_BLANK}+(?!{_BLANK}|[\w.-]{{0,64}}{_NAMED}))?")
    # Only in some syntaxes does a backslash escape a quote.
    for single_quoted in (r"'[^'\n]*'", r"'(?:\\'(?=[^'\n]*')|[^'\n])*'")
]

_ROOMY = reprlib.Repr()
_ROOMY.maxstring = _ROOMY.maxother = 10_000


def without_passwords(text: str) -> str:
    """Mask the password in each URL or connection string, as drivers and clients quote them in errors."""
    readings = _PASSWORD_OF_USER, _PASSPHRASE_OF_USER, *_PARAMETERS
    matches = [match for reading in readings for match in reading.finditer(text)]
    shown, masked_to = [], 0
    # Where two readings overlap, either may be right, so all of both is masked.
    for start, end in sorted(match.span(1) for match in matches if match[1]):
        if start > masked_to:
            shown.append(text[masked_to:start])
        masked_to = max(masked_to, end)
    return "***".join([*shown, text[masked_to:]])


def masked_traceback(error: BaseException) -> str:
    return without_passwords("".join(traceback.format_exception(error)))


def short_repr(value: object) -> str:
    """For a message. It is masked first, since a cut could leave a password that no longer looks like one."""
    text = without_passwords(_ROOMY.repr(value))
    return text if len(text) <= 60 else f"{text[:28]}...{text[-29:]}"
