"""The manual's code samples run, a page at a time, and its links lead somewhere."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jobflow import Engine, Item, Job

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.M | re.S)

# As a notebook does it: one namespace and one event loop, with `await` allowed at the top.
RUNNER = """
import ast, asyncio, json, sys
async def run(page, samples):
    for line, sample in samples:
        code = compile("\\n" * line + sample, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if waiting := eval(code, globals()):
            await waiting
asyncio.run(run(sys.argv[1], json.load(sys.stdin)))
"""


def samples(page):
    text = page.read_text("utf-8")
    return [(text.count("\n", 0, match.start(1)), match[1]) for match in SAMPLE.finditer(text)]


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_the_code_samples_run(page, tmp_path):
    command = [sys.executable, "-c", RUNNER, page]
    result = subprocess.run(
        command, input=json.dumps(samples(page)), cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_names_every_setting_and_method():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    names = {*inspect.signature(Job).parameters, *inspect.signature(Engine).parameters}
    names |= {name for kind in (Engine, Item) for name in dir(kind) if not name.startswith("_")}
    assert [name for name in sorted(names) if not re.search(rf"`[^`]*\b{name}\b[^`]*`", reference)] == []
