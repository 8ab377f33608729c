"""Taking files in and handing them out. Neither a file's name nor its content is trusted."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO
from urllib.parse import quote

import anyio.to_thread
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import UploadFile

from jobflow import File, Item, JobflowError

from .login import User
from .pages import Jobflow, go_to, page

router = APIRouter()
PDF = b"%PDF-"
MAX_FILES = 100


@router.get("/upload")
async def upload_form(request: Request, user: User) -> Response:
    return page(request, "upload.html", user=user, settings=request.app.state, max_files=MAX_FILES)


@router.post("/upload")
async def upload(request: Request, client: Jobflow, user: User) -> Response:
    # Read here, not as a parameter, so that the login comes first. Large files go to disk as they arrive.
    async with request.form(max_files=MAX_FILES) as form:
        sent = [each for each in form.getlist("files") if isinstance(each, UploadFile) and each.filename]
        files = {plain_name(each.filename or ""): each.file for each in sent}
        if not files or len(files) < len(sent):
            raise HTTPException(422, "Choose one or more files, with different names.")
        item = await client.submit(request.app.state.upload_to, files=files, tags={"uploaded_by": user})
    return go_to(f"/items/{item.id}")


def plain_name(name: str) -> str:
    """Without folders, and without invisible characters, which can make `fdp.exe` read as `exe.pdf`."""
    return "".join(char if char.isprintable() else "_" for char in re.split(r"[/\\]", name)[-1])


def files_of(item: Item) -> list[File]:
    return [*item.files, *item.outputs.values()]


def first_pdf(item: Item) -> int | None:
    for index, file in enumerate(files_of(item)[:10]):
        with suppress(OSError, JobflowError), file.open() as stream:  # the page is of use without its file
            if stream.read(len(PDF)) == PDF:
                return index
    return None


@router.get("/items/{item_id}/files/{index}")
async def download(item_id: str, index: int, client: Jobflow) -> Response:
    files = files_of(await client.item(item_id))
    if index not in range(len(files)):
        raise HTTPException(404, "The item has no such file.")
    return await anyio.to_thread.run_sync(response_with, files[index])


def response_with(file: File) -> Response:
    try:
        stream = file.open()
    except FileNotFoundError:
        raise HTTPException(404, f"{file.name!r} is no longer where it was filed.") from None
    except OSError as error:
        raise HTTPException(503, f"{file.name!r} cannot be read now: {error}") from None
    # HTML or SVG that was shown here would be a page of the desk. So only what starts as a PDF is shown,
    # and only as a PDF, whatever its name says.
    start = stream.read(len(PDF))
    how, kind = ("inline", "application/pdf") if start == PDF else ("attachment", "application/octet-stream")
    disposition = f"{how}; filename*=UTF-8''{quote(plain_name(file.name), safe='')}"
    return StreamingResponse(chunks(start, stream), 200, {"content-disposition": disposition}, kind)


def chunks(start: bytes, stream: BinaryIO) -> Iterator[bytes]:
    with stream:
        yield start
        while chunk := stream.read(256 * 1024):
            yield chunk
