"""The example notebooks, and the progress bar, in a real Jupyter kernel."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parents[2] / "examples"


def outputs_of(notebook, folder):
    NotebookClient(notebook, timeout=100, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tour", ["<svg", "&lt;i&gt;ask us", "other letter case", "data.amount: 4800 -&gt; 4500"]),
        ("priorities", ["<svg", "1 job starved", "no job starved", "comes first in its lane"]),
    ],
)
def test_an_example_notebook_is_kept_without_outputs_and_runs(name, expected, tmp_path):
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)

    outputs = outputs_of(notebook, tmp_path)

    html = "".join(output.data.get("text/html", "") for output in outputs if "data" in output)
    assert [text for text in expected if text not in html] == []
    assert list(tmp_path.iterdir()) == []


def test_the_progress_bar_is_drawn_in_the_cell_that_drains_and_not_as_an_error(tmp_path):
    sources = [
        "import jobflow, jobflow.blocking\njobs = [jobflow.Job('a', lambda: None)]",
        "engine = jobflow.Engine(jobs, store=':memory:')\nawait engine.submit_many('a', range(3));",
        "await engine.drain(progress=True);",
        "import time\nslow = jobflow.Job('a', lambda: time.sleep(0.2))\n"
        "engine = jobflow.blocking.Engine([slow], store=':memory:')\nengine.start();",
        "engine.submit_many('a', range(4))\nengine.drain(progress=True);",
        "engine.stop()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))

    assert {output.name for output in outputs_of(notebook, tmp_path)} == {"stdout"}
    texts = ["".join(output.text for output in cell.outputs) for cell in notebook.cells]
    assert [bool(text) for text in texts] == [False, False, True, False, True, False]
    assert "3/3" in texts[2]
    assert "100%" in texts[4]
