import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"

STORED_SCHEDULE = """
from datetime import UTC, datetime
from acme_intake.quarter_end import QuarterEnd
from jobflow.config import Registry, build_job, make_definition

definition = make_definition("ledger", {"config": {"folder": "x"}, "schedule": QuarterEnd(6)}, Registry())
schedule = build_job("a", definition, Registry()).schedule
print(definition["schedule"], schedule.next_after(datetime(2027, 4, 1, tzinfo=UTC)))
"""


def test_the_example_plugin_is_installed_and_its_kinds_run_in_an_engine(tmp_path):
    copy, site = tmp_path / "plugin", tmp_path / "site"
    shutil.copytree(EXAMPLE, copy, ignore=shutil.ignore_patterns("ledger"))

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, copy)

    with (copy / "orders.csv").open("a") as orders:
        orders.write("1003,Half written,1")
    assert sorted(python(copy / "run.py")) == ["1001 Northwind done", "1002 Contoso done"]
    assert json.loads((copy / "ledger/1002.json").read_text())["total"] == "80.00"
    assert python("-c", STORED_SCHEDULE) == ["{'quarter_end': {'hour': 6}} 2027-06-30 06:00:00+00:00"]
