"""Reading headers as mail programs really write them, which is often not as the standards say."""

import re
from email import errors
from email.header import decode_header
from itertools import count, takewhile
from urllib.parse import unquote_to_bytes

import webencodings

_ENCODED_WORD = re.compile(r"=\?[^?\s]+\?[bq]\?[^?]*\?=", re.IGNORECASE)
_ENCODED_WORDS = re.compile(rf"(?:{_ENCODED_WORD.pattern}(?:\s+(?==\?))?)+", re.IGNORECASE)
# A value ends where the next parameter begins, even if a semicolon or its closing quote is missing.
_NEXT = r"\s{0,8}(?:;|$)|\s{1,8}(?:(?:file)?name|size|charset|boundary|\w{1,12}-date)[*\d]{0,5}="
_PARAMETER = re.compile(
    rf"""(?<![\w*-]) ([\w*-]++) \s{{0,8}} = \s{{0,8}}
    (?: " ((?:\\["\\]|.)*?) (?:"(?={_NEXT}|\s{{0,8}}\()|$) | (.*?) (?={_NEXT}) )""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
# Mail has these labels too, which browsers refuse.
_NOT_ON_THE_WEB = (
    "utf-7",
    "iso-2022-kr",
    "hz-gb-2312",
    "latin-1",
    "cp437",
    "cp850",
    "cp852",
    "cp932",
    "cp936",
    "cp949",
    "cp950",
)


def text_of(content: bytes, charset: str | None) -> str:
    """Senders leave out charsets, and make them up. Those count as UTF-8."""
    label = (charset or "").strip().lower()
    if label in _NOT_ON_THE_WEB:
        return content.decode(label, "replace")
    return str(webencodings.decode(content, webencodings.lookup(label) or webencodings.UTF8)[0])


def _bytes(header: str) -> bytes:
    return header.encode("utf-8", "surrogateescape")


def plain(header: str) -> str:
    """A header's text, with any 8-bit characters read as UTF-8."""
    return text_of(_bytes(header), None)


def decoded(header: str) -> str:
    """`plain`, with its `=?charset?...?=` words decoded. A broken one stays as it is."""

    def words(match: re.Match[str]) -> str:
        quoted = re.sub(rb"[\x80-\xff]", lambda byte: b"=%02X" % byte[0][0], _bytes(match[0])).decode()
        try:
            pieces = decode_header(quoted)
        except errors.HeaderParseError:
            return match[0]
        # A language may follow the charset, after a star.
        return "".join(
            text_of(p, c and c.partition("*")[0]) if isinstance(p, bytes) else p for p, c in pieces
        )

    return plain(_ENCODED_WORDS.sub(words, header))


def media_type(header: str) -> str | None:
    match = re.match(r"""["']?([\w.+-]+/[\w.+-]+)""", header)
    return match and match[1].lower()


def parameters(header: str) -> dict[str, str]:
    """The values without their quotes, by name. Of two with one name, the first counts."""
    values: dict[str, str] = {}
    for name, quoted, bare in _PARAMETER.findall(header):
        value = re.sub(r'\\(["\\])', r"\1", quoted) or _unwrapped(bare)
        values.setdefault(name.lower(), value)
    return values


def _unwrapped(bare: str) -> str:
    """Without a comment after it, or single quotes around it."""
    return re.sub(r"^'([^']*)'$", r"\1", re.sub(r"\s\([^()]*\)$", "", bare.strip()).strip())


def file_names(header: str) -> list[str]:
    """Each name that a header gives, the most trustworthy first."""
    values = parameters(header)
    return [decoded(form) for name in ("filename", "name") for form in forms_of(name, values)]


def forms_of(name: str, values: dict[str, str]) -> list[str]:
    """A parameter's value in each form that is given: encoded, in sections, and plain."""
    sections = takewhile(
        values.__contains__, (f"{name}*{n}*" if f"{name}*{n}*" in values else f"{name}*{n}" for n in count())
    )
    extended = ([f"{name}*"] if f"{name}*" in values else [], list(sections))
    forms = [_joined([(values[key], key.endswith("*")) for key in keys]) for keys in extended]
    return list(filter(None, [*forms, values.get(name)]))


def _joined(sections: list[tuple[str, bool]]) -> str:
    """A value in the form of RFC 2231. Each section comes with whether it is percent-encoded."""
    charset = None
    if sections and sections[0][1] and sections[0][0].count("'") >= 2:
        charset, _, first = sections[0][0].split("'", 2)
        sections = [(first, True), *sections[1:]]
    pieces = (unquote_to_bytes(_bytes(text)) if is_encoded else _bytes(text) for text, is_encoded in sections)
    return text_of(b"".join(pieces), charset)
