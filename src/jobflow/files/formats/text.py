"""The checks of XML and JSON. Each raises `CutShortError` if the file is cut.

They count brackets and do not parse, since a parser needs memory for each level and each long value.
"""

import codecs
import re
from collections.abc import Iterator

from jobflow.files.formats.content import Content, CutShortError, Ending, TooComplexError

MAX_DEPTH = 100_000

_NAME = r"[^\s<>/!?\0]{1,500}"
_MARKUP = r"<(?:!--|!\[CDATA\[|\?|![A-Z]|(?P<closes>/?)(?P<name>{})(?=[\s/>]))"
_ANY_MARKUP = re.compile(_MARKUP.format(_NAME))
_ENDS = {
    start: re.compile(re.escape(end))
    for start, end in {"<!--": "-->", "<![CDATA[": "]]>", "<?": "?>", '"': '"', "'": "'"}.items()
}
_IN_TAG = re.compile(r"""["'\[]|/?>""")  # a bracket opens the declarations within a DOCTYPE
_JSON_OUTSIDE_STRINGS = re.compile(r"[\s\0\d{}\[\],:.+\-EINaefilnrstuy]*")  # with NaN and Infinity


def _decoded(content: Content, errors: str) -> Iterator[str]:
    # Only the structure matters, and that is ASCII in every encoding that gets here.
    return codecs.iterdecode(content.chunks(), content.encoding, errors)


class _Scanner:
    """Searches forward through a text for patterns that match only a few hundred characters."""

    def __init__(self, content: Content) -> None:
        self._chunks, self._at = _decoded(content, "replace"), 0  # which leaves every tag a name
        self.text = ""  # the latest chunk

    def find(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        while (match := pattern.search(self.text, self._at)) is None:
            if (chunk := next(self._chunks, None)) is None:
                return None
            self.text, self._at = self.text[max(self._at, len(self.text) - 1024) :] + chunk, 0
        self._at = match.end()
        return match

    def end_of(self, markup: str) -> str | None:
        """Pass over the rest of a tag, comment or the like, and give its last characters."""
        while (found := self.find(_ENDS.get(markup, _IN_TAG))) and found[0] in ("'", '"'):
            if not self.find(_ENDS[found[0]]):
                return None
        return found and found[0]


def xml(content: Content) -> Ending:
    """The root element must be closed. Only elements of its name are counted."""
    scanner, pattern, depth = _Scanner(content), _ANY_MARKUP, 0
    while markup := scanner.find(pattern):
        if (end := scanner.end_of(markup[0])) is None:
            if depth or markup["name"] or pattern is _ANY_MARKUP:
                raise CutShortError
            return Ending.DOUBTFUL
        if markup["name"]:
            if pattern is _ANY_MARKUP:
                pattern = re.compile(_MARKUP.format(re.escape(markup["name"])))
            depth += -1 if markup["closes"] else end == ">"
            if depth > MAX_DEPTH:
                raise TooComplexError(f"it is nested over {MAX_DEPTH:,} deep")
    if not depth and pattern is not _ANY_MARKUP:
        return Ending.WHOLE
    last = re.search(rf"</({_NAME})>\s*\Z", scanner.text[-1024:])
    if depth == 1 and last and not _Scanner(content).find(re.compile(rf"<{re.escape(last[1])}[\s/>]")):
        return Ending.DAMAGED  # it closes its root under another name
    raise CutShortError


def json(content: Content) -> Ending:
    """Every bracket and string must be closed."""
    depth, in_string, escape = 0, False, ""
    for chunk in _decoded(content, "ignore"):
        text = re.sub(r"(?s)\\.", "", escape + chunk)
        escape = "\\" if text.endswith("\\") else ""
        parts = text.removesuffix("\\").split('"')
        outside = "".join(parts[in_string::2])
        if not _JSON_OUTSIDE_STRINGS.fullmatch(outside):
            return Ending.DAMAGED
        depth += outside.count("{") + outside.count("[") - outside.count("}") - outside.count("]")
        in_string ^= len(parts) % 2 == 0
    if in_string or depth > 0:
        raise CutShortError
    return Ending.DAMAGED if depth else Ending.WHOLE
