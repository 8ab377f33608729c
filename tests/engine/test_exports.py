import importlib
import inspect
import typing

import pytest

MODULES = ["", ".blocking", ".conditions", ".events", ".pollers", ".schedules", ".stores", ".testing"]


@pytest.mark.parametrize("name", MODULES)
def test_every_exported_name_exists(name):
    module = importlib.import_module(f"jobflow{name}")
    assert [export for export in module.__all__ if not hasattr(module, export)] == []
    assert not hasattr(module, "Missing")


EXPORTED = [
    getattr(module, name)
    for module in (importlib.import_module(f"jobflow{name}") for name in MODULES)
    for name in module.__all__
]
PROTOCOLS = [
    "Clock",
    "Condition",
    "Context",
    "FileSystem",
    "Found",
    "Poller",
    "Schedule",
    "Store",
]


def types_in(hint):
    yield hint
    for part in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from types_in(part)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_protocol_names_only_exported_types(name):
    [protocol] = {each for each in EXPORTED if getattr(each, "__name__", "") == name}
    public = [member for name, member in inspect.getmembers(protocol) if not name.startswith("_")]
    functions = filter(inspect.isfunction, (getattr(member, "fget", member) for member in public))
    hints = [hint for each in (protocol, *functions) for hint in typing.get_type_hints(each).values()]
    ours = {
        each for each in types_in(hints) if inspect.isclass(each) and each.__module__.startswith("jobflow")
    }
    assert hints
    assert [each for each in ours if each not in EXPORTED] == []
