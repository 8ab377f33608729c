"""Who is at the desk. This is the one function that a host must replace."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request


async def current_user(request: Request) -> str:
    """Give the person's name, for claims and the history, or raise `HTTPException`.

    This stand-in asks for no password, so it turns other machines away even if the server listens to them.
    """
    if request.client is None or request.client.host not in ("127.0.0.1", "::1"):
        raise HTTPException(403, "This desk has no login yet, so it only serves its own machine.")
    return "operator"


User = Annotated[str, Depends(current_user)]
