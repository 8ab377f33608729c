"""What all pages share: the client, the templates, and a page for each error."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import jinja2
from fastapi import Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jobflow import Client, ConfigError, JobflowError, NotFoundError, StateError

#: Times are shown, and days are searched, in this zone.
ZONE = UTC


async def client_of(request: Request) -> Client:
    client: Client = request.app.state.jobflow
    return client


Jobflow = Annotated[Client, Depends(client_of)]


def when(instant: datetime | None) -> str:
    return f"{instant.astimezone(ZONE):%Y-%m-%d %H:%M:%S}" if instant else ""


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters.update(when=when, json=as_json, number="{:,}".format)
templates.globals.update(zone=ZONE)


def page(request: Request, template: str, code: int = 200, **values: Any) -> Response:
    html = templates.get_template(template).render(request=request, **values)
    return HTMLResponse(html.encode(errors="replace"), code)  # an item's data may hold half a surrogate pair


def go_to(path: str, **query: Any) -> Response:
    """Every post ends with this, so that reloading the page does not repeat it."""
    return RedirectResponse(f"{path}?{urlencode(query)}" if query else path, 303)


def error_page(request: Request, code: int, message: str) -> Response:
    return page(request, "error.html", code, status=code, message=message)


async def refuse(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            response = error_page(request, error.status_code, error.detail)
            response.headers.update(error.headers or {})  # a login may send a challenge, or redirect
            return response
        case RequestValidationError():
            faults = (f"{fault['loc'][-1]}: {fault['msg']}." for fault in error.errors())
            return error_page(request, 422, " ".join(faults))
        case ClientDisconnect():
            return error_page(request, 400, "The request was cut short.")
    codes = {NotFoundError: 404, StateError: 409, ConfigError: 422}
    code = next((code for kind, code in codes.items() if isinstance(error, kind)), 503)
    return error_page(request, code, str(error))


ERROR_PAGES: dict[Any, Any] = dict.fromkeys(
    [HTTPException, RequestValidationError, ClientDisconnect, JobflowError], refuse
)
