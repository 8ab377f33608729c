import base64
import gc
import logging
import socket
import threading
import warnings

import anyio
import pytest
from support.dovecot import message
from support.flows import eventually, files_in, nothing, problems
from support.mail import subjects, wiretap
from support.servers import PASSWORD, wait_until

from jobflow import Engine, Job
from jobflow.pollers import Mailbox


async def trouble(poller, store=":memory:"):
    async with Engine([Job("mail", nothing, poller=poller)], store=store) as engine:
        await engine.drain()
        assert not await engine.items()
        return await problems(engine)


@pytest.mark.parametrize("tls", ["implicit", "starttls", "none"])
async def test_each_kind_of_connection_works_and_is_closed(mail_server, tls):
    mail_server.deliver(message())
    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        assert await subjects(mail_server.mailbox(tls=tls)) == ["Invoice"]
        gc.collect()
    assert [str(warning.message) for warning in caught if "socket" in str(warning.message)] == []
    assert mail_server.connections() == 0


@pytest.mark.parametrize("tls", ["implicit", "starttls"])
async def test_an_unknown_authority_or_another_hosts_certificate_is_refused(make_mail_server, tls):
    server, impostor = make_mail_server(), make_mail_server(certified="other.example")
    assert "CERTIFICATE_VERIFY_FAILED" in await trouble(server.mailbox(tls=tls, ca_file=None))
    assert "not valid for '127.0.0.1'" in await trouble(impostor.mailbox(tls=tls))
    assert server.connections() == impostor.connections() == 0


async def test_a_server_without_starttls_is_never_sent_the_password(make_mail_server):
    server = make_mail_server(tls=False)
    with wiretap(server) as tap:
        assert "TLS not supported" in await trouble(server.mailbox(tls="starttls", port=tap.port))
    assert b"AUTHENTICATE" not in tap.said
    assert b"LOGIN" not in tap.said


async def test_common_slips_are_named(mail_server):
    assert "use tls='starttls'" in await trouble(mail_server.mailbox(port=mail_server.plain_port))
    assert "doesn't exist: Invoices" in await trouble(mail_server.mailbox(mailbox="Invoices"))
    assert "missing.pem' cannot be read" in await trouble(mail_server.mailbox(ca_file="missing.pem"))


async def test_a_password_may_hold_any_character(mail_server):
    password = 'pä"ss\\ wörd'
    mail_server.set_password(password)
    mail_server.deliver(message())
    assert await subjects(mail_server.mailbox(password=password)) == ["Invoice"]


async def test_a_token_logs_in_until_it_expires(mail_server):
    poller = mail_server.mailbox(token=mail_server.issue_token())
    mail_server.deliver(message())
    assert await subjects(poller) == ["Invoice"]
    mail_server.issue_token()
    assert "failed while logging in" in await trouble(poller)


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_a_token_function_is_asked_for_each_login(mail_server, kind):
    async def fetch():
        return mail_server.issue_token()

    poller = mail_server.mailbox(token=fetch if kind == "async" else mail_server.issue_token)
    async with Engine([Job("mail", nothing, poller=poller)], store=":memory:") as engine:
        for count in (1, 2):
            mail_server.deliver(message())
            await engine.drain()
            assert len(await engine.items()) == count
            mail_server.issue_token()


@pytest.fixture
def echoing_port():
    """A server that refuses each login by quoting it. It offers AUTH=PLAIN once that is in `offers`."""
    offers = []

    def serve(listener):
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                return
            with connection, connection.makefile("rb") as lines:
                connection.sendall(b"* OK ready\r\n")
                for line in lines:
                    tag = line.split()[0]
                    if b"CAPABILITY" in line:
                        connection.sendall(
                            b"* CAPABILITY IMAP4rev1%s\r\n%s OK .\r\n" % (b"".join(offers), tag)
                        )
                        continue
                    if b"AUTHENTICATE" in line:
                        connection.sendall(b"+ \r\n")
                        line = next(lines)
                    connection.sendall(b"%s BAD you said %s" % (tag, line))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        yield listener.getsockname()[1], offers
        listener.shutdown(socket.SHUT_RDWR)


async def test_credentials_reach_no_store_log_error_or_repr(mail_server, echoing_port, tmp_path, caplog):
    def broken():
        raise RuntimeError(f"POST /token?client_secret={PASSWORD} failed")

    async def said(settings):
        errors = []

        class Witness(Mailbox):
            async def poll(self, context):
                try:
                    return await super().poll(context)
                except Exception as error:
                    errors.append(error)
                    raise

        poller = Witness(**settings)
        text = await trouble(poller, str(tmp_path / "jobflow.db"))
        assert errors
        assert not any(error.__context__ or error.__cause__ for error in errors)
        return f"{text} {poller} {poller!r} {Job('mail', nothing, poller=poller)!r}"

    caplog.set_level(logging.DEBUG)
    (port, offers), texts = echoing_port, []
    mail_server.set_password("another")
    echo = {"tls": "none", "port": port}
    for changes, expected in [
        ({}, "Authentication failed"),
        ({"token": broken}, "token function broken raised RuntimeError"),
        ({"token": lambda: {"access_token": PASSWORD}}, "gave a dict"),
        ({"password": f'{PASSWORD}"\\'} | echo, "you said"),
        ({"token": PASSWORD} | echo, "you said ***"),
        (echo, "you said ***"),
    ]:
        texts.append(await said(mail_server.settings(**changes)))
        assert expected in texts[-1]
        offers[:] = [b" AUTH=PLAIN"] if "you said" in expected else []

    everything = " ".join([*texts, caplog.text]).encode() + b"".join(files_in(tmp_path).values())
    assert PASSWORD.encode() not in everything
    assert base64.b64encode(f"\0{mail_server.username}\0{PASSWORD}".encode()) not in everything


async def test_an_outage_is_reported_and_a_restarted_server_is_reconnected(mail_server):
    async def done(count):
        return len(await engine.items(state="done")) == count and not await problems(engine)

    job = Job("mail", nothing, poller=mail_server.mailbox(move_to="Imported"), poll_interval=0.05)
    mail_server.deliver(message(("1.pdf", b"1")))
    async with Engine([job], store=":memory:") as engine:
        await eventually(lambda: done(1))
        await anyio.to_thread.run_sync(mail_server.stop)
        assert "cannot look for work" in await eventually(lambda: problems(engine))
        mail_server.deliver(message(("2.pdf", b"2")))
        await anyio.to_thread.run_sync(mail_server.start)
        await eventually(lambda: done(2))
        await engine.drain()
    assert files_in(mail_server.folder / "done") == {"1.pdf": b"1", "2.pdf": b"2"}
    assert mail_server.messages() == {}


@pytest.mark.parametrize("command", [b"FETCH 2 (BODY", b"UID MOVE"], ids=["download", "move"])
async def test_a_restart_in_the_middle_of_a_look_loses_and_repeats_nothing(mail_server, tmp_path, command):
    restarts, db = [], str(tmp_path / "jobflow.db")

    def restart_once(data):
        if command in data and not restarts:
            restarts.append(data)
            mail_server.stop()
            mail_server.start()

    mail_server.deliver(*(message(subject=subject) for subject in "123"))
    with wiretap(mail_server) as tap:
        tap.on_request = restart_once
        poller = mail_server.mailbox(move_to="Imported", **tap.settings)
        assert await subjects(poller, db) + await subjects(poller, db) == ["1", "2", "3"]
    assert len(restarts) == 1
    assert (len(mail_server.messages()), len(mail_server.messages("Imported"))) == (0, 3)


@pytest.mark.parametrize("command", [b"", b"AUTHENTICATE", b"BODY.PEEK"])
async def test_a_server_that_stalls_times_out(mail_server, command):
    mail_server.deliver(message())
    with wiretap(mail_server) as tap:
        tap.on_request = lambda data: command in data and mail_server.stall()
        poller = mail_server.mailbox(timeout=0.5, **tap.settings)
        assert "did not answer within 0.5 s" in await trouble(poller)


async def test_a_stalled_server_delays_no_other_job_and_is_let_go_when_the_engine_leaves(mail_server):
    async def connected():
        return mail_server.connections()

    async def other_job_ran():
        return await engine.items("other", "done")

    mail_server.stall()
    jobs = [Job("mail", nothing, poller=mail_server.mailbox(timeout="1h")), Job("other", nothing)]
    async with Engine(jobs, store=":memory:", grace=0) as engine:
        await eventually(connected)
        await engine.submit("other", None)
        await eventually(other_job_ran)
    wait_until(lambda: not mail_server.connections(), "the connection to close", 5)
