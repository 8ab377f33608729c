"""The manual's code samples run, a page at a time, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import jobflow
from jobflow import conditions, events, pollers, schedules, testing

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.M | re.S)


def script_of(page):
    """Its samples as one script, each at the line that it has in the page."""
    text, script = page.read_text("utf-8"), ""
    for match in SAMPLE.finditer(text):
        script += "\n" * (text.count("\n", 0, match.start(1)) - script.count("\n")) + match[1]
    return script


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_the_code_samples_run_as_a_script(page, tmp_path):
    (script := tmp_path / "samples.py").write_text(script_of(page), "utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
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
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == [
        "changelog.md",
        "index.md",
    ]


@pytest.mark.parametrize("module", [jobflow, conditions, events, pollers, schedules, testing])
def test_the_reference_has_every_public_class_and_function(module):
    listed = re.findall(r"^\.\. auto\w+:: .*\.(\w+)$", (ROOT / "docs/reference.md").read_text("utf-8"), re.M)
    assert {*module.__all__} - {*listed} <= {"Pace", "Tag", "TEMPORARY"}  # two type aliases and a list
