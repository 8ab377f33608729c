import pytest


@pytest.fixture
def anyio_backend():
    """The engines under test are in other processes."""
    return "asyncio"
