"""Templates for the names of delivered files."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePath
from string import Formatter
from typing import Any

from jobflow.files.names import fitted
from jobflow.files.safe_names import harmless, safe_name
from jobflow.model.files import File
from jobflow.model.item import Item
from jobflow.model.outcomes import Fail
from jobflow.values.errors import ConfigError
from jobflow.values.plain import plain

_FIELD = re.compile(r"name|stem|suffix|id|created|data(\[[^\[\]]+\])*|tags\[[^\[\]]+\]")


def _pieces(template: str) -> Iterator[tuple[str, str | None, str]]:
    """Each stretch of plain text, with the field and the format that follow it."""
    for text, field, form, conversion in Formatter().parse(template):
        if field is not None and (conversion or "{" in (form or "") or not _FIELD.fullmatch(field)):
            raise ValueError(f"{{{field}}} is no field")
        yield text, field, form or ""


def check_template(template: str) -> None:
    try:
        plain = "".join(text + "x" * (field is not None) for text, field, _ in _pieces(template))
        if not all(part.strip(". ") for part in plain.split("/")):
            raise ValueError("it must be a name, or a path below the location")
    except ValueError as error:
        raise ConfigError(
            f"name={template!r} is not allowed: {error}. The fields are {{name}}, {{stem}}, {{suffix}}, "
            "{id}, {created:%Y/%m}, {data[number]} and {tags[supplier]}.",
            setting="name",
        ) from None


def filled(template: str, item: Item, file: File) -> str:
    """Only the template's own text, and the format of `created`, can make subfolders."""
    stem, suffix = posixpath.splitext(file.name)
    roots = {
        "name": file.name,
        "stem": stem,
        "suffix": suffix,
        "id": item.id,
        "data": plain(item.data),
        "tags": item.tags,
    }
    name = ""
    for text, field, form in _pieces(template):
        name += text
        if field == "created":
            name += format(item.created_at, form or "%Y-%m-%d")
        elif field is not None:
            name += harmless(_value(roots, field, form))
    return name


def _value(roots: dict[str, Any], field: str, form: str) -> str:
    value: Any = roots
    for key in re.findall(r"[^\[\]]+", field):
        members = (
            dict(enumerate(value)) if isinstance(value, list) else value if isinstance(value, dict) else {}
        )
        value = members.get(int(key) if isinstance(value, list) and key.isdigit() else key)
    if value is None or (value == "" and field != "suffix"):
        raise Fail(f"The name of a delivered file needs {field}, which this item lacks.")
    try:
        if not isinstance(value, dict | list):
            return format(value, form)
    except ValueError:
        pass
    raise Fail(
        f"The name of a delivered file cannot show {field}, a {type(value).__name__}, as {form or 'text'}."
    )


def below_location(name: object) -> str:
    """A path that is not hidden and leads nowhere else, whatever the item or a function put in it."""
    if not isinstance(name, str | PurePath):
        raise Fail(f"The name of a delivered file must be text, and is a {type(name).__name__}.")
    text = name.as_posix() if isinstance(name, PurePath) else name
    return "/".join(fitted(safe_name(part) or "_") for part in text.strip("/").split("/"))
