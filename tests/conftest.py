import functools
import inspect
import os
import re

import pytest
from hypothesis import settings

pytest_plugins = ["support.flows", "support.kills", "support.postgres", "support.servers"]

# What needs POSIX, and is left out on Windows: these files, and each test with such a fixture or call.
POSIX_FILES = [
    *("faults", "kills", "processes", "soak", "upgrade", "*/test_kills.py"),
    *("mail/test_connections.py", "mail/test_mailbox.py", "mail/test_messages.py"),
    *("filesystems/test_disk.py", "filesystems/test_syncing.py"),
]
POSIX_FIXTURES = {"alias", "bind", "mail_server", "make_mail_server", "nest"}
POSIX_CALLS = re.compile(
    r"os\.(fork|mkfifo|geteuid|seteuid|umask|symlink)|symlink_to|signal\.SIG|setrlimit|st_mode"
    r'|pass_fds|/proc/|/dev/|"rm"'
)

if os.name == "nt":
    collect_ignore_glob = POSIX_FILES

    def pytest_collection_modifyitems(items):
        source = functools.cache(inspect.getsource)
        for item in items:
            needs_fixture = POSIX_FIXTURES & set(item.fixturenames)
            if needs_fixture or POSIX_CALLS.search(source(getattr(item.function, "__func__", item.function))):
                item.add_marker(pytest.mark.skip("needs POSIX"))
else:
    pytest_plugins.append("support.dovecot")

settings.register_profile("jobflow", derandomize=True, deadline=None, database=None)
settings.load_profile("jobflow")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param
