"""Running a mail job in tests, and listening to what it tells the server."""

from contextlib import contextmanager

from jobflow import Engine, Job
from support.relay import Relay
from support.servers import Port


def contents(item):
    return {file.name: file.read_bytes() for file in item.files}


async def collect(poller, store=":memory:", **settings):
    """Drain one job, and give the data and the files of each item that its handler saw."""
    seen = []
    job = Job("mail", lambda item: seen.append((item.data, contents(item))), poller=poller)
    await Engine([job], store=store, **settings).drain(timeout=60)
    return seen


async def subjects(poller, store=":memory:", **settings):
    return [data["subject"] for data, _ in await collect(poller, store, **settings)]


@contextmanager
def wiretap(server):
    """A relay to the plain port. `said` is what clients sent, and `settings` lead a Mailbox through it."""
    port = Port()
    relay = Relay(port.number, server.plain_port)
    relay.said = bytearray()
    relay.on_request = relay.said.extend
    relay.settings = {"tls": "none", "port": port.number}
    relay.start()
    try:
        yield relay
    finally:
        relay.stop()
        port.release()
