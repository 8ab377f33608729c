"""Booking invoices in an ERP that allows ten requests a second, is sometimes busy, and goes down for a while.

    python examples/erp_booking.py

The ERP is a small HTTP server on loopback, which counts how it was treated.
"""

import json
import threading
import time
from collections import Counter, defaultdict, deque
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from jobflow import Breaker, Item, Job, Pause, Retry
from jobflow.blocking import Engine

INVOICES, SUPPLIERS = 60, 8


def book(item: Item) -> None:
    request = Request(item.config["url"], json.dumps(item.data).encode())
    try:
        build_opener(ProxyHandler({})).open(request, timeout=10).close()
    except HTTPError as error:
        with error:
            delay = error.headers.get("Retry-After")
        if error.code == HTTPStatus.TOO_MANY_REQUESTS:  # meant for all our requests
            raise Pause(delay or "1s", "the ERP asked for it") from None
        raise Retry(str(error), code=error.code, after=delay) from None


def booking(url: str) -> Job:
    return Job(
        "book",
        book,
        config={"url": url},
        concurrency=4,
        rate="10/s",
        ordered_by="supplier",
        breaker=Breaker(failures=3, pause="1s"),
    )


class Erp(HTTPServer):
    """It is down from its second to its fifth second, and finds every twentieth invoice locked at first."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Booking)
        self.began = time.monotonic()
        self.recent: deque[float] = deque(maxlen=10)
        self.locked = set(range(0, INVOICES, 20))
        self.booked: defaultdict[int, list[int]] = defaultdict(list)
        self.answers: Counter[HTTPStatus] = Counter()

    def answer(self, invoice: dict[str, int]) -> HTTPStatus:
        now = time.monotonic()
        if len(self.recent) == self.recent.maxlen and now - self.recent[0] < 1:
            return HTTPStatus.TOO_MANY_REQUESTS
        self.recent.append(now)
        if 2 <= now - self.began < 5:
            return HTTPStatus.SERVICE_UNAVAILABLE
        if invoice["number"] in self.locked:
            self.locked.remove(invoice["number"])
            return HTTPStatus.LOCKED
        self.booked[invoice["supplier"]].append(invoice["number"])
        return HTTPStatus.OK


class Booking(BaseHTTPRequestHandler):
    """One request."""

    server: Erp

    def do_POST(self) -> None:
        status = self.server.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.answers[status] += 1
        self.send_response_only(status)
        if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.LOCKED):
            self.send_header("Retry-After", "1")
        self.end_headers()


def main() -> None:
    with Erp() as erp:
        threading.Thread(target=erp.serve_forever, daemon=True).start()
        with Engine([booking(f"http://127.0.0.1:{erp.server_port}/")], store=":memory:") as engine:
            for number in range(INVOICES):
                invoice = {"number": number, "supplier": number % SUPPLIERS}
                engine.submit("book", invoice, tags={"supplier": invoice["supplier"]})
            engine.drain(retries=True)
            counts = engine.status().jobs["book"].counts
        erp.shutdown()
    print(f"Booked: {counts['done']}. Failed: {counts['failed']}.")
    print(f"Suppliers out of order: {sum(numbers != sorted(numbers) for numbers in erp.booked.values())}.")
    print(f"Refused for the rate: {erp.answers[HTTPStatus.TOO_MANY_REQUESTS]}.")
    print(f"Calls while it was down: {erp.answers[HTTPStatus.SERVICE_UNAVAILABLE]}.")


if __name__ == "__main__":
    main()
