"""The parts of IMAP that imaplib leaves to us."""

import imaplib
import socket
import threading

import pytest

from jobflow.pollers.mail import session


@pytest.mark.parametrize(
    ("name", "sent"),
    [
        ("~peter/mail/台北/日本語", '"~peter/mail/&U,BTFw-/&ZeVnLIqe-"'),  # the example in RFC 3501
        ("Müller & Söhne+", '"M&APw-ller &- S&APY-hne+"'),
        ("ü&📎", '"&APw-&-&2D3czg-"'),
        ('a "b" \\', r'"a \"b\" \\"'),
    ],
)
def test_a_mailbox_name_is_sent_in_modified_utf_7(name, sent):
    assert session._name(name) == sent


def test_a_line_may_be_longer_than_imaplib_allows_but_not_endless(monkeypatch):
    ours, theirs = socket.socketpair()
    line = b"* SEARCH" + b" 1234567" * 200_000 + b"\r\n"

    def serve():
        with theirs, theirs.makefile("rb") as commands:
            theirs.sendall(b"* OK ready\r\n")
            tag = commands.readline().split()[0]
            theirs.sendall(b"* CAPABILITY IMAP4rev1\r\n" + tag + b" OK done\r\n" + line + b"x" * 20)

    server = threading.Thread(target=serve, daemon=True)
    server.start()
    client = session._Client(ours, "localhost", 143)
    assert client.readline() == line
    assert len(line) > imaplib._MAXLINE
    monkeypatch.setattr(session, "_MAX_LINE", 10)
    with pytest.raises(imaplib.IMAP4.error, match="over 10 bytes"):
        client.readline()
    server.join()
    client.shutdown()
