"""A connection to the mail server, as the event loop uses it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TypeVar, TypeVarTuple

from jobflow.model.context import Context
from jobflow.pollers.mail.session import ImapSession, LoginRefusedError, MailError, Numbering
from jobflow.pollers.mail.settings import MailSettings
from jobflow.runtime.logins import LoginBackoff
from jobflow.values import checks

T = TypeVar("T")
Args = TypeVarTuple("Args")


class MailConnection:
    """An `ImapSession` for async code: it logs in, and runs each blocking command in a thread."""

    session: ImapSession
    numbering: Numbering

    def __init__(self, settings: MailSettings, context: Context, backoff: LoginBackoff) -> None:
        self._backoff = backoff
        self._settings = settings
        self._context = context

    async def open(self) -> None:
        if refusal := self._backoff.refusal:
            raise MailError(refusal)
        session = self.session = ImapSession(self._settings, await self._secret())
        await self.call("connecting", session.connect)
        try:
            await self.call("logging in", session.log_in)
        except LoginRefusedError as error:
            error.args = (self._backoff.refused(str(error)),)
            raise
        self._backoff.accepted()
        self.numbering = await self.call("opening the mailbox", session.select)

    async def reopen(self) -> None:
        validity = self.numbering.validity
        self.close()
        await self.open()
        if self.numbering.validity != validity:
            raise MailError(f"{self._settings.address} has renumbered its messages, and will be read again.")

    def close(self) -> None:
        if hasattr(self, "session"):
            self.session.close()

    async def call(self, doing: str, command: Callable[[*Args], T], *args: *Args) -> T:
        return await self._context.run_sync(partial(self.session.call, doing, command, *args))

    async def _secret(self) -> str:
        source = self._settings.password or self._settings.token
        if not callable(source):
            return str(source)
        try:
            token = source() if checks.is_async(source) else await self._context.run_sync(source)
            token = await token if inspect.isawaitable(token) else token
        except Exception as error:
            # Its message may quote a client secret or a refresh token, which we could not recognise.
            trouble = f"raised {type(error).__name__}"
        else:
            if isinstance(token, str) and token.strip() and token.strip().isprintable():
                return token.strip()
            trouble = f"gave a {type(token).__name__} that is not a token. Return the access token alone"
        raise MailError(f"The token function {checks.function_name(source)} {trouble}.")
