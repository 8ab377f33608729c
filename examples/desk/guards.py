"""What is checked on every request, and added to every response."""

from collections.abc import Collection
from dataclasses import dataclass

from fastapi import HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .pages import error_page

HEADERS = {
    # No script at all, so text that escaped the templates' escaping still could not run.
    "content-security-policy": "default-src 'none'; style-src 'self'; frame-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'self'",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "cache-control": "private, no-cache",
}


def is_cross_site(request: Request) -> bool:
    """Browsers set these headers, and a page cannot. A request with neither is from a program like curl."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")  # "same-site" includes other ports of this machine
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers["host"]


@dataclass
class Guards:
    app: ASGIApp
    hosts: Collection[str]
    max_mib: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request, received = Request(scope), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            self.check_size(int(request.headers.get("content-length", 0)))
            message = await receive()
            received += len(message.get("body", b""))  # a length need not be declared
            self.check_size(received)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        refusal = self.refusal(request)
        respond = error_page(request, 403, refusal) if refusal else self.app
        return await respond(scope, receive_within_limit, send_with_headers)

    def refusal(self, request: Request) -> str | None:
        # Another site can point its own name at this machine (DNS rebinding). The browser then takes it
        # for the same site, and only the name tells them apart.
        if request.headers.get("host", "").partition(":")[0].lower() not in self.hosts:
            return "The desk does not answer to this host name. If it should, add the name to hosts=."
        if request.method not in ("GET", "HEAD") and is_cross_site(request):
            return "This form was sent from another site, so nothing was changed."
        return None

    def check_size(self, size: int) -> None:
        if size > self.max_mib * 2**20:
            raise HTTPException(413, f"The limit is {self.max_mib} MiB at a time. Nothing was stored.")
