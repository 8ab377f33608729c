"""Debian's dovecot on loopback, as pytest fixtures.

`mail_server` is a new account on a running server, and `make_mail_server` takes the server's variant:

    mailbox(**settings)             a Mailbox that logs in to it
    deliver(raw), messages(), renumber()
                                    behind jobflow's back, even in an outage
    person()                        an imaplib client, for someone who reads the same mail
    stop(), start(), stall(), resume(), connections()
"""

import grp
import http.server
import imaplib
import itertools
import json
import os
import pwd
import shutil
import signal
import socket
import tempfile
import threading
import uuid
from contextlib import contextmanager
from email.message import EmailMessage
from pathlib import Path
from urllib.parse import parse_qs

import pytest
import trustme

from jobflow.pollers import Mailbox
from support.servers import PASSWORD, Daemon, Port, is_listening, require, wait_until

CONFIG = """
base_dir = {folder}/run
state_dir = {folder}/state
log_path = /dev/stderr
protocols = imap
listen = 127.0.0.1
default_internal_user = {user}
default_internal_group = {group}
default_login_user = {user}
first_valid_uid = 1
ssl = {ssl}
ssl_cert = <{folder}/server.pem
ssl_key = <{folder}/server.pem
disable_plaintext_auth = no
auth_mechanisms = plain xoauth2
auth_failure_delay = 0
mail_location = maildir:~/Maildir
mail_fsync = never
mail_max_userip_connections = 100
maildir_very_dirty_syncs = no
imap_capability = {capabilities}
passdb {{
  driver = oauth2
  mechanisms = xoauth2
  args = {folder}/oauth2.conf
}}
passdb {{
  driver = passwd-file
  mechanisms = plain
  args = {folder}/homes/%u/passwd
}}
userdb {{
  driver = static
  args = uid={uid} gid={gid} home={folder}/homes/%u allow_all_users=yes
}}
service anvil {{
  chroot =
  unix_listener anvil-auth-penalty {{
    mode = 0
  }}
}}
service imap-login {{
  chroot =
  inet_listener imap {{
    port = {plain_port}
  }}
  inet_listener imaps {{
    port = {tls_port}
  }}
}}
"""


def message(*attachments, subject="Invoice", body="Please find it attached.", **headers):
    """A message's bytes. Each attachment is a name with its content."""
    mail = EmailMessage()
    defaults = {
        "from_": "Ann Sender <ann@example.com>",
        "to": "invoices@example.org",
        "date": "Tue, 05 Jan 2027 10:30:00 +0100",
        "message_id": f"<{uuid.uuid4().hex}@example.com>",
    }
    for name, value in (defaults | headers | {"subject": subject}).items():
        mail[name.rstrip("_").replace("_", "-").title()] = value
    mail.set_content(body)
    for name, content in attachments:
        mail.add_attachment(content, "application", "octet-stream", filename=name)
    return mail.as_bytes().replace(b"\n", b"\r\n")


class Tokens(http.server.ThreadingHTTPServer):
    """The OAuth2 introspection endpoint that dovecot asks about each token."""

    def __init__(self):
        self.owners = owners = {}

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
                owner = owners.get(form["token"][0])
                body = json.dumps({"active": "yes" if owner else "no", "username": owner or ""}).encode()
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()


class Dovecot(Daemon):
    def __init__(self, program, tokens, *, certified="127.0.0.1", capabilities="", tls=True):
        # Not pytest's folder: dovecot needs short socket paths and, as root, drops to a user who must get in.
        folder = Path(tempfile.mkdtemp(prefix="dovecot-"))
        folder.chmod(0o755)
        self.account = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
        self.tokens, self._tls_port = tokens, Port()
        self.tls_port = self._tls_port.number
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert(certified).private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        (folder / "homes").mkdir()
        (folder / "oauth2.conf").write_text(
            f"introspection_url = http://127.0.0.1:{tokens.server_port}/\nintrospection_mode = post\n"
            "username_attribute = username\nactive_attribute = active\nactive_value = yes\n"
        )

        def command(port):
            config = CONFIG.format(
                folder=folder,
                user=self.account.pw_name,
                group=grp.getgrgid(self.account.pw_gid).gr_name,
                uid=self.account.pw_uid,
                gid=self.account.pw_gid,
                plain_port=port,
                tls_port=self.tls_port if tls else 0,
                ssl="yes" if tls else "no",
                capabilities=capabilities,
            )
            (folder / "dovecot.conf").write_text(config)
            return [program, "-F", "-c", folder / "dovecot.conf"]

        super().__init__(folder, command)

    def start(self):
        (self.folder / "run" / "master.pid").unlink(missing_ok=True)
        super().start()
        with socket.create_connection(("127.0.0.1", self.port), 30) as probe:
            probe.recv(100)

    def stop(self):
        if self._process:
            self.signal(signal.SIGSTOP)  # or the master could start a process that outlives it
            super().stop()
            wait_until(lambda: not is_listening(self.port), "dovecot to let go of its port")

    def connections(self):
        rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
        ports = (f":{self.port:04X}", f":{self.tls_port:04X}")
        return sum(row[2].endswith(ports) and row[3] in ("01", "08") for row in rows)

    def close(self):
        super().close()
        self._tls_port.release()
        shutil.rmtree(self.folder, ignore_errors=True)


class MailServer:
    def __init__(self, daemon, folder):
        self.username, self.folder = f"user-{uuid.uuid4().hex[:12]}", folder
        self.plain_port, self.tls_port = daemon.port, daemon.tls_port
        self.start, self.stop, self.connections = daemon.start, daemon.stop, daemon.connections
        self._daemon, self._serial = daemon, itertools.count(1_800_000_000)
        home = daemon.folder / "homes" / self.username
        self.maildir = home / "Maildir"
        for path in (home, self.maildir, *(self.maildir / name for name in ("new", "cur", "tmp"))):
            path.mkdir()
            self._hand_over(path)
        self.set_password(PASSWORD)

    def _hand_over(self, path):
        os.chown(path, self._daemon.account.pw_uid, self._daemon.account.pw_gid)

    def set_password(self, password):
        self.maildir.with_name("passwd").write_text(f"{self.username}:{{PLAIN}}{password}\n", "utf-8")

    def settings(self, **changes):
        """The arguments of a Mailbox, as JSON."""
        return {
            "host": "127.0.0.1",
            "port": self.tls_port if changes.get("tls", "implicit") == "implicit" else self.plain_port,
            "username": self.username,
            "password": None if "token" in changes else PASSWORD,
            "ca_file": None if changes.get("tls") == "none" else str(self._daemon.folder / "ca.pem"),
            "folder": str(self.folder),
        } | changes

    def mailbox(self, **changes):
        return Mailbox(**self.settings(**changes))

    def issue_token(self):
        """A new access token. The account's earlier ones expire."""
        owners, token = self._daemon.tokens.owners, f"token-{uuid.uuid4().hex}"
        for expired in [old for old, owner in owners.items() if owner == self.username]:
            del owners[expired]
        owners[token] = self.username
        return token

    def deliver(self, *messages, received=None):
        """Gives the file of the last one."""
        for raw in messages:
            draft = self.maildir / "tmp" / f"{next(self._serial)}.test"
            draft.write_bytes(raw)
            self._hand_over(draft)
            if received:
                os.utime(draft, (received.timestamp(), received.timestamp()))
            path = draft.rename(self.maildir / "new" / draft.name)
        return path

    def messages(self, mailbox=""):
        """Each message in a mailbox, with its maildir flags: S is seen, F flagged and T deleted."""
        folder = self.maildir / f".{mailbox}" if mailbox else self.maildir
        paths = [*folder.glob("new/*"), *folder.glob("cur/*")]
        return {path.read_bytes(): path.name.partition(":2,")[2] for path in paths}

    def renumber(self):
        """What a migration does: the same messages, with a new UIDVALIDITY and UIDs from 1."""
        for path in self.maildir.glob("dovecot*"):
            path.unlink()
        (self.maildir / "dovecot-uidlist").write_text(f"3 V{next(self._serial) - 1_700_000_000} N1\n")
        self._hand_over(self.maildir / "dovecot-uidlist")

    @contextmanager
    def person(self):
        with imaplib.IMAP4("127.0.0.1", self.plain_port, timeout=30) as client:
            client.login(self.username, PASSWORD)
            client.select()
            yield client

    def stall(self):
        self._daemon.signal(signal.SIGSTOP)

    def resume(self):
        self._daemon.signal(signal.SIGCONT)


@pytest.fixture(scope="session")
def _dovecots():
    program = shutil.which("dovecot", path=f"{os.environ['PATH']}:/usr/sbin")
    require(program and Path("/usr/lib/dovecot/imap").exists(), "Debian's dovecot-imapd")
    tokens, daemons = Tokens(), {}

    def daemon(**variant):
        if repr(variant) not in daemons:
            daemons[repr(variant)] = Dovecot(program, tokens, **variant)
        return daemons[repr(variant)]

    yield daemon
    for started in daemons.values():
        started.close()
    tokens.shutdown()
    tokens.server_close()


@pytest.fixture
def make_mail_server(_dovecots, tmp_path):
    """Takes `certified` (the name in its certificate), `capabilities` and `tls`."""
    servers = []

    def make(**variant):
        servers.append(MailServer(_dovecots(**variant), tmp_path / "mail"))
        return servers[-1]

    yield make
    for server in servers:
        server.resume()
        server.start()


@pytest.fixture
def mail_server(make_mail_server):
    return make_mail_server()
