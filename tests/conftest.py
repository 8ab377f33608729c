import pytest
from hypothesis import settings

pytest_plugins = ["support.flows", "support.kills", "support.postgres", "support.servers", "support.dovecot"]

settings.register_profile("jobflow", derandomize=True, deadline=None, database=None)
settings.load_profile("jobflow")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param
