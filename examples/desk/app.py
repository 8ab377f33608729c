"""The application: its settings, an engine in its lifespan, and a health check."""

import os
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Response
from fastapi.staticfiles import StaticFiles

from jobflow import Engine, Job

from . import files, items, jobs, workflow
from .guards import Guards
from .login import current_user
from .pages import ERROR_PAGES, Jobflow


def make_app(
    flow: Sequence[Job],
    *,
    store: str | Path,
    upload_to: str,
    max_upload_mib: int = 100,
    hosts: Collection[str] = ("localhost", "127.0.0.1"),
) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # Each uvicorn worker runs an engine, and they share the store. If the engines run elsewhere, use
        # `Client(store)` here: the pages need no more.
        async with Engine(flow, store=store) as app.state.jobflow:
            yield

    app = FastAPI(lifespan=lifespan, exception_handlers=ERROR_PAGES, openapi_url=None)
    app.state.upload_to, app.state.max_upload_mib = upload_to, max_upload_mib
    app.add_middleware(Guards, hosts=hosts, max_mib=max_upload_mib)
    for module in (jobs, items, files):
        app.include_router(module.router, dependencies=[Depends(current_user)])
    app.add_api_route("/health", health)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    return app


async def health(client: Jobflow, response: Response) -> dict[str, Any]:
    status = await client.status()
    response.status_code = 200 if status.healthy else 503
    return {
        "engines": sum(station.alive for station in status.stations),
        "backlog": {job.name: job.backlog for job in status.jobs.values() if job.source != "system"},
        "problems": len(status.problems),  # their text names hosts and files, and this route has no login
    }


app = make_app(workflow.JOBS, store=os.environ.get("DESK_STORE", "desk.db"), upload_to="read")
