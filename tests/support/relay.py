"""A loopback port in front of a test's own server, which can be shut or stalled while the server lives on."""

import select
import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port, server_port):
        self.port = port
        self.flowing = threading.Event()
        self.flowing.set()
        #: Called with each piece that a client sends, before the server gets it.
        self.on_request = lambda data: None
        self.clients = set()
        self._server_port = server_port
        self._listener = None

    def start(self):
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._acceptor = threading.Thread(target=self._accept, args=[self._listener], daemon=True)
        self._acceptor.start()

    def stop(self):
        if self._listener:
            _shut(self._listener)
            self._acceptor.join()
            self._listener.close()
            self._listener = None
        for client in list(self.clients):
            _shut(client)
        self.flowing.set()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                self.clients.add(client)
                threading.Thread(target=self._carry, args=[client], daemon=True).start()

    def _carry(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._server_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(1 << 18):
                self.flowing.wait()
                if ready is client:
                    self.on_request(data)
                (server if ready is client else client).sendall(data)
        self.clients.discard(client)


def _shut(sock):
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
