"""Runs pyftpdlib on loopback: `python ftp_server.py PORT ROOT USER PASSWORD KIND CERTIFICATE`."""

import logging
import sys

from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler, TLS_FTPHandler
from pyftpdlib.servers import FTPServer


class Plain(FTPHandler):
    auth_failed_timeout = 0
    logins = []  # noqa: RUF012 - shared on purpose

    def ftp_PASS(self, line):
        if line.startswith("echo-"):  # a careless server, for tests of what errors may quote
            return self.respond(f"530 {line} is not the password.")
        if self.username == "limited" and sum(each.connected for each in self.logins) >= 2:
            return self.respond("530 Sorry, the maximum number of clients (2) are already connected.")
        self.logins.extend([self] * (self.username == "limited"))
        return super().ftp_PASS(line)

    def respond(self, resp, *args, **options):
        if resp.startswith("226") and self.fs.cwd.endswith("crowded"):
            resp = f"226-Output truncated to 10000 matches\r\n{resp}"  # as Pure-FTPd does
        super().respond(resp, *args, **options)


class Old(Plain):
    """Has no MLSD or MLST, like vsftpd."""

    proto_cmds = {name: spec for name, spec in Plain.proto_cmds.items() if not name.startswith("MLS")}  # noqa: RUF012


class Explicit(TLS_FTPHandler):
    auth_failed_timeout = 0
    tls_control_required = tls_data_required = True


class Implicit(Explicit):
    def handle(self):
        self.secure_connection(self.ssl_context)

    def handle_ssl_established(self):
        super().handle()


if __name__ == "__main__":
    port, root, user, password, kind, certificate = sys.argv[1:]
    logging.basicConfig(level=logging.WARNING)
    handler = {"ftp": Plain, "ftp-old": Old, "ftps": Explicit, "ftps-implicit": Implicit}[kind]
    handler.certfile = certificate
    handler.authorizer = DummyAuthorizer()
    for name in (user, "limited"):
        handler.authorizer.add_user(name, password, root, perm="elradfmwMT")
    handler.authorizer.add_user("reader", password, root, perm="el")
    FTPServer(("127.0.0.1", int(port)), handler).serve_forever()
