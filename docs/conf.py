"""How Sphinx builds the manual. The reference comes from the docstrings, which are written for `help()`."""

import re
from importlib.metadata import version as version_of

project = "jobflow"
release = version_of("jobflow-engine")
extensions = ["myst_parser", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"
toc_object_entries_show_parents = "hide"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
smartquotes = False

_SETTING = re.compile(r"( *)(\w+(?:, \w+)*): (.*)")


def as_rst(lines):
    """Indented paragraphs are code, and those of `name: meaning` lines are lists of settings."""
    for paragraph in "\n".join(lines).strip("\n").split("\n\n"):
        rows = paragraph.splitlines()
        if len(rows) > 1 and rows[0].endswith(":") and _SETTING.fullmatch(rows[1]):
            yield from (f".. rubric:: {rows.pop(0)[:-1]}", "")
        if rows and _SETTING.fullmatch(rows[0]) and not rows[0].lstrip()[0].isupper():
            yield from _settings(rows)
        elif paragraph.startswith("    "):
            yield from (".. code-block:: python", "", *rows)
        else:
            yield from map(_prose, rows)
        yield ""


def _settings(rows):
    indent = _SETTING.fullmatch(rows[0])[1]
    for row in rows:
        if (match := _SETTING.fullmatch(row)) and match[1] == indent:
            yield from (f"``{match[2]}``", f"    {_prose(match[3])}")
        else:
            yield f"    {_prose(row.strip())}"


def _prose(text):
    """RST takes a star for emphasis, and wants a space after code, as in the plural of `Job`."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(
        f"`{part}`\\ " if part[:1] == "`" else re.sub(r"[*|\\]|_\b", r"\\\g<0>", part) for part in parts
    )


def rewrite(app, what, name, value, options, lines):
    lines[:] = list(as_rst(lines))


def tidy_signature(app, what, name, value, options, signature, returns):
    """attrs shows a default that is computed as NOTHING."""
    return signature and signature.replace("=NOTHING", "=..."), returns


def setup(app):
    app.connect("autodoc-process-signature", tidy_signature)
    app.connect("autodoc-process-docstring", rewrite)
