import subprocess
import sys
from datetime import UTC, date, datetime, timedelta

import pytest

from jobflow import ConfigError, load_jobs
from jobflow.pollers import Mailbox

SETTINGS = {"host": "127.0.0.1", "username": "me", "password": "hunter2", "folder": "mail"}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"host": "imaps://me:hunter2@127.0.0.1"}, "host is not a server's name"),
        ({"host": "127.0.0.1:993"}, "give the port"),
        ({"port": 70_000}, "is not a port"),
        ({"tls": False}, "Use one of 'implicit', 'starttls', 'none'"),
        ({"tls": "none", "ca_file": "ca.pem"}, "has no effect"),
        ({"password": None}, "exactly one"),
        ({"token": "hunter2"}, "exactly one"),
        ({"password": "hunter2\n"}, "password is empty, or is not one line"),
        ({"password": None, "token": b"hunter2"}, "token is empty, or is not one line"),
        ({"mailbox": "INBOX\r\nA1 DELETE x"}, "mailbox is empty, or is not one line"),
        ({"move_to": "inbox"}, "is the mailbox that is read"),
        ({"mark": "\\Deleted"}, "Use 'seen'"),
        ({"mark": "two words"}, "Use 'seen'"),
        ({"since": datetime(2027, 1, 1, tzinfo=UTC)}, "is not a day"),
        ({"max_size": "10 MB"}, "whole number"),
        ({"timeout": 0}, "no time at all"),
        ({"folder": "memory://mail"}, "not on this machine"),
        ({"done": "."}, "Use another"),
    ],
)
def test_a_wrong_setting_is_named_without_quoting_a_credential(changes, expected):
    with pytest.raises(ConfigError, match=expected) as raised:
        Mailbox(**SETTINGS | changes)
    assert "hunter2" not in str(raised.value)


def test_a_mailbox_loads_from_toml(tmp_path, monkeypatch):
    monkeypatch.setenv("MAIL_TOKEN", "hunter2")
    (tmp_path / "jobs.toml").write_text("""
        [jobs.mail]
        kind = "read"
        [jobs.mail.poller.mailbox]
        host = "127.0.0.1"
        pattern = "*.pdf, *.xml"
        username = "me"
        token.env = "MAIL_TOKEN"
        folder = "mail"
        ca_file = "ca.pem"
        tls = "starttls"
        timeout = "5s"
        since = 2027-01-31
        mark = "seen"
    """)
    [job] = load_jobs(tmp_path / "jobs.toml", kinds={"read": lambda: None})
    poller = job.poller
    assert repr(poller) == "Mailbox('imap://me@127.0.0.1/INBOX', '*.pdf, *.xml')"
    assert (poller.folder, poller.ca_file) == (str(tmp_path / "mail"), str(tmp_path / "ca.pem"))
    assert (poller.token, poller.timeout) == ("hunter2", timedelta(seconds=5))
    assert (poller.since, poller.mark) == (date(2027, 1, 31), "\\Seen")


def test_the_mail_libraries_are_not_imported_until_a_look():
    program = f"""if True:
        import sys
        from jobflow.pollers import Mailbox
        Mailbox(**{SETTINGS})
        print([name for name in ("imaplib", "ssl") if name in sys.modules])
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[]\n"
