import importlib

import pytest

MODULES = ["", ".blocking", ".conditions", ".events", ".pollers", ".schedules", ".stores", ".testing"]


@pytest.mark.parametrize("name", MODULES)
def test_every_exported_name_exists(name):
    module = importlib.import_module(f"jobflow{name}")
    assert [export for export in module.__all__ if not hasattr(module, export)] == []
    assert not hasattr(module, "Missing")
