"""An engine inside a FastAPI application: upload a document, follow it, release it after a check.

    uvicorn fastapi_app:app --app-dir examples --workers 2

    curl --data-binary @letter.txt 'localhost:8000/documents?name=letter.txt'
    curl localhost:8000/documents/ID
    curl localhost:8000/documents/ID/release --json '{"by": "reception"}'
    curl localhost:8000/health

Each uvicorn worker runs an engine, and they share one store. There is no login: put yours in front.
"""

import hashlib
import os
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import anyio
import anyio.to_thread
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from jobflow import ConfigError, Engine, Item, Job, NotFoundError, StateError, StoreUnavailableError

DATA = Path(os.environ.get("INTAKE_DATA", "intake-data")).absolute()
STORE = os.environ.get("INTAKE_STORE", DATA / "jobflow.db")
MAX_UPLOAD_BYTES = int(os.environ.get("INTAKE_MAX_UPLOAD_BYTES", 100 * 1024 * 1024))
UPLOADS, ARCHIVE = DATA / "uploads", DATA / "archive"


def measure(item: Item) -> dict[str, Any]:
    with (UPLOADS / item.data["upload"]).open("rb") as stream:
        return {**item.data, "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}


def archive(item: Item) -> None:
    target = ARCHIVE / item.id
    if not target.exists():  # an attempt may be repeated
        (UPLOADS / item.data["upload"]).rename(target)


JOBS = [
    Job("measure", measure, concurrency=4, then="check"),
    Job.manual("check", then="archive"),
    Job("archive", archive),
]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    for folder in (UPLOADS, ARCHIVE):
        await anyio.Path(folder).mkdir(parents=True, exist_ok=True)
    async with Engine(JOBS, store=STORE) as app.state.engine:
        yield


async def running_engine(request: Request) -> Engine:
    engine: Engine = request.app.state.engine
    return engine


RunningEngine = Annotated[Engine, Depends(running_engine)]
STATUS_CODES = {NotFoundError: 404, StateError: 409, ConfigError: 422, StoreUnavailableError: 503}


async def refuse(request: Request, error: Exception) -> Response:
    code = next(code for kind, code in STATUS_CODES.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, code)


app = FastAPI(lifespan=lifespan, exception_handlers=dict.fromkeys(STATUS_CODES, refuse))


class Release(BaseModel):
    by: str


def describe(item: Item) -> dict[str, Any]:
    return {"id": item.id, "step": item.job, "state": item.state, "error": item.error, **item.data}


async def save(request: Request, path: anyio.Path) -> int:
    """Write the body as it arrives. Its declared length may be missing, so the bytes are counted too."""
    too_large = HTTPException(413, f"The limit is {MAX_UPLOAD_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
        raise too_large
    size = 0
    async with await path.open("xb") as target:
        try:
            async for chunk in request.stream():
                if (size := size + len(chunk)) > MAX_UPLOAD_BYTES:
                    raise too_large
                await target.write(chunk)
        except ClientDisconnect:
            raise HTTPException(400, "The upload was cut short.") from None
        await target.flush()
        await anyio.to_thread.run_sync(os.fsync, target.wrapped.fileno())
    return size


@app.post("/documents", status_code=202)
async def upload(
    name: Annotated[str, Query(min_length=1, max_length=255)], request: Request, engine: RunningEngine
) -> dict[str, Any]:
    path = anyio.Path(UPLOADS, uuid.uuid4().hex)  # the sender's name is only ever data
    try:
        size = await save(request, path)
    except BaseException:
        with anyio.CancelScope(shield=True):
            await path.unlink(missing_ok=True)
        raise
    return describe(await engine.submit("measure", {"name": name, "size": size, "upload": path.name}))


@app.get("/documents/{item_id}")
async def status(item_id: str, engine: RunningEngine) -> dict[str, Any]:
    return describe(await engine.item(item_id))


@app.post("/documents/{item_id}/release")
async def release(item_id: str, request: Release, engine: RunningEngine) -> dict[str, Any]:
    return describe(await engine.release(item_id, by=request.by))


@app.get("/health")
async def health(engine: RunningEngine, response: Response) -> dict[str, Any]:
    status = await engine.status()
    response.status_code = 200 if status.healthy else 503
    return {
        "engines": sum(station.alive for station in status.stations),
        "backlog": {job.name: status.jobs[job.name].backlog for job in JOBS if job.name in status.jobs},
        "problems": len(status.problems),  # their text names hosts and files, and this route is often public
    }
