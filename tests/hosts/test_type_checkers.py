import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("typed_program.py")
OFFLINE = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # or it asks for its latest version
CHECKERS = {"mypy": ["--strict", "--config-file="], "pyright": ["--pythonpath", sys.executable]}


@pytest.mark.parametrize("checker", CHECKERS)
def test_a_handler_is_checked_against_its_jobs_data(checker, tmp_path):
    if checker == "pyright" and not shutil.which("node"):
        pytest.skip("pyright needs Node.js")
    command = [sys.executable, "-m", checker, *CHECKERS[checker], shutil.copy(PROGRAM, tmp_path)]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=OFFLINE).stdout
    wrong = {n for n, line in enumerate(PROGRAM.read_text().splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"typed_program\.py:(\d+).* error", printed))) == wrong, printed
