import inspect
import re

import pytest

import jobflow
from jobflow import conditions, pollers, schedules, stores, testing

NAMES = {
    jobflow: "Client Engine Exponential Fail Fault Found Goto Hold Job Lane Retry RetryPolicy Snooze "
    "Status check",
    pollers: "Companions Destination Folder Mailbox Marker Query Quiet",
    stores: "SQLiteStore",
    testing: "Arrivals Station Varying VirtualClock simulate",
    conditions: " ".join(conditions.__all__),
    schedules: " ".join(sorted({*schedules.__all__} - {"Runs"})),  # a result, which users never make
}
PUBLIC = [getattr(module, name) for module, names in NAMES.items() for name in names.split()]
METHODS = [jobflow.Client.submit, jobflow.Client.submit_many, jobflow.Engine.drain]


@pytest.mark.parametrize("public", PUBLIC + METHODS, ids=lambda public: public.__qualname__)
def test_help_names_every_parameter(public):
    named = re.findall(r"(?m)(?:`|^ +(?=\w+: ))(\w+)", public.__doc__)
    assert set(inspect.signature(public).parameters) - {"self", *named} == set()


@pytest.mark.parametrize("kind", [jobflow.Engine, jobflow.Item, jobflow.Schedule])
def test_help_describes_every_method_and_property(kind):
    members = inspect.getmembers(kind, lambda each: inspect.isfunction(each) or isinstance(each, property))
    assert [name for name, member in members if not name.startswith("_") and not member.__doc__] == []
