"""Polling a mailbox. Each poll has a connection of its own, so none goes stale or leaks."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import islice

from jobflow.files.intake import OvertakenError
from jobflow.files.names import digest
from jobflow.files.store import FileStore
from jobflow.model.filestore import FileContext
from jobflow.model.reports import PollReport, Wait
from jobflow.pollers.mail import receipts
from jobflow.pollers.mail.connection import MailConnection
from jobflow.pollers.mail.letter import read_letter
from jobflow.pollers.mail.session import Envelope, MailError, Numbering
from jobflow.pollers.mail.settings import MailSettings
from jobflow.runtime.logins import LoginBackoff
from jobflow.state.scopes import MAIL_BOOKMARKS, Bookmark
from jobflow.values.data import describe_error, to_json
from jobflow.values.errors import JobflowError

logger = logging.getLogger(__name__)

#: A poll starts no download after this many seconds, so that its progress is saved.
LOOK_SECONDS = 10
#: How often, in seconds, the messages that were left on the server are tried again.
REVIEW_INTERVAL = 300
#: How often, in seconds, the receipts are compared with the mailbox.
RECEIPTS_INTERVAL = 86_400
MAX_NAMED = 200


class Collector:
    """Polls one job's mailbox: downloads new messages, makes their items, and saves how far it got."""

    def __init__(self, settings: MailSettings, context: FileContext) -> None:
        assert isinstance(context.files, FileStore)
        self._settings = settings
        self._patterns = settings.patterns
        self._context = context
        self._files = context.files
        self._next_review = -math.inf
        self._backoff = LoginBackoff(context.clock.monotonic)

    async def look(self) -> None:
        imap = MailConnection(self._settings, self._context, self._backoff)
        try:
            await self._files.connect(create=True)
            if self._files.needs_sweep():
                await self._files.sweep()
            await imap.open()
            await self._collect(imap)
            await imap.call("logging out", imap.session.log_out)
        except OvertakenError:
            self._context.look_again(0)
        finally:
            imap.close()
        if obstacle := self._files.intake.obstacle:
            raise JobflowError(
                f"Mail in its queue folder cannot be recovered yet: {describe_error(obstacle)}"
            )

    async def _collect(self, imap: MailConnection) -> None:
        context, settings, name = self._context, self._settings, self._context.stored_as
        note = await MAIL_BOOKMARKS.get(context.store, name)
        bookmark = self._resume(note.value, imap.numbering)
        line = await self._line(imap, bookmark)
        pace = context.job.max_per_poll or settings.max_per_poll
        uids = list(islice(line, pace or context.max_per_poll))

        dealt_with = await self._work_through(imap, uids, bookmark)
        bookmark = bookmark._replace(through=max([bookmark.through, *uids[:dealt_with]]))
        if len(line) == dealt_with:
            bookmark = await self._review_receipts(imap, bookmark)
        if bookmark != note.value:  # if another engine writes one first, that is as good
            await note.write(context.store, bookmark, context.clock.time())
        for _ in range(dealt_with):
            line.popleft()
        context.report(report := self._intake(bookmark, len(line)))
        if report.blocked:
            first, why = next(iter(report.left.items()))
            context.warn(
                f"{report.blocked} message(s) are left in {settings.address}. For {first}, {why.detail}."
            )
        if line:
            context.look_again(None if pace and not context.slot.draining else 0)

    async def _review_receipts(self, imap: MailConnection, bookmark: Bookmark) -> Bookmark:
        now = self._context.clock.time()
        if bookmark.reviewed is not None:
            if abs(now - bookmark.reviewed) < RECEIPTS_INTERVAL:
                return bookmark
            present = set(await imap.call("searching", imap.session.uids_after, 0, None))
            await receipts.review(self._context, self._numbering(imap), present, min(now, bookmark.reviewed))
        return bookmark._replace(reviewed=now)

    def _numbering(self, imap: MailConnection) -> str:
        return digest(f"{self._settings.address} {imap.numbering.validity}")

    def _resume(self, stored: Bookmark, numbering: Numbering) -> Bookmark:
        """A copy of the stored bookmark if it still applies, or else one at the start."""
        source, next_uid = self._source(numbering), numbering.next_uid
        # A server that was restored from a backup may give out the same UIDs again.
        if stored.source != source or (next_uid is not None and next_uid <= stored.through):
            return Bookmark(source, 0, {})
        return stored._replace(left=dict(stored.left))

    def _source(self, numbering: Numbering) -> str:
        """An opaque key of all that decides which UIDs are new. A bookmark with another key starts over."""
        settings = self._settings
        wanted = [settings.pattern, settings.ignore_case] if settings.require_attachment else None
        return to_json([settings.address, numbering.validity, settings.since and str(settings.since), wanted])

    async def _line(self, imap: MailConnection, bookmark: Bookmark) -> deque[int]:
        """The UIDs that this slot has yet to fetch. One search of the server serves all its polls."""
        context = self._context
        source, line = context.slot.memory.get("mail", (None, None))
        if source != bookmark.source or not bookmark.through:
            search = imap.session.uids_after
            line = deque(await imap.call("searching", search, bookmark.through, self._settings.since))
            if context.slot.requested or context.clock.monotonic() >= self._next_review:
                self._next_review = context.clock.monotonic() + REVIEW_INTERVAL
                line += sorted(bookmark.left)
            context.slot.memory["mail"] = bookmark.source, line
        assert isinstance(line, deque)
        return line

    async def _work_through(self, imap: MailConnection, uids: Sequence[int], bookmark: Bookmark) -> int:
        """Make items of these messages, then mark or move them. Returns how many UIDs were dealt with."""
        if not uids:
            return 0
        settings, clock = self._settings, self._context.clock
        envelopes = {each.uid: each for each in await imap.call("listing", imap.session.envelopes, uids)}
        stop_at, dealt_with, taken = clock.monotonic() + LOOK_SECONDS, 0, {}
        for uid in uids:
            earlier = bookmark.left.pop(uid, None)
            if uid in envelopes:
                envelope = envelopes[uid]
                content = await self._fetch(imap, envelope)
                if isinstance(content, Wait):
                    self._leave(envelope, content, earlier, bookmark)
                elif receipt := await self._take(envelope, content):
                    taken[uid] = receipt
            dealt_with += 1
            if clock.monotonic() >= stop_at:
                break
        if safe := list(taken):
            await receipts.locate(self._context, self._numbering(imap), taken)
        if safe and settings.mark:
            await imap.call("marking mail", imap.session.mark, safe, settings.mark)
        if safe and settings.move_to:
            await imap.call(f"moving mail to {settings.move_to!r}", imap.session.move, safe, settings.move_to)
        return dealt_with

    async def _fetch(self, imap: MailConnection, envelope: Envelope) -> bytes | Wait:
        """The message, or why it stays on the server."""
        limit = self._settings.max_size
        too_large = Wait("too_large", f"it is larger than max_size={limit:_} bytes")
        if envelope.deleted:
            return Wait("deleted", "someone has flagged it as deleted")
        if envelope.size > limit:
            return too_large
        for _ in range(2):
            try:
                # Bounded, because some servers only estimate sizes.
                raw = await imap.call("sending it", imap.session.download, envelope.uid, limit + 1)
            except MailError as error:
                trouble = str(error)
            else:
                return too_large if len(raw) > limit else raw
            await imap.reopen()  # which raises if the trouble is the server's, and not this message's
        return Wait("unavailable", trouble)

    async def _take(self, envelope: Envelope, raw: bytes) -> str | None:
        """Make the message's item, unless it has one. Gives its receipt's name, if it gets one."""
        context, settings = self._context, self._settings
        read = partial(read_letter, raw, envelope.received, self._patterns, original=settings.original)
        data, files = await context.run_sync(read)
        if settings.require_attachment and not data["attachments"] and not data["damage"]:
            return None
        receipt = receipts.receipt_for(context.stored_as, data)
        if await receipt.scope.read(context.store, [receipt.name]):
            logger.info("Job %r has taken message %d before.", context.job.name, envelope.uid)
        else:
            await self._files.intake.receive(data, files)
        return receipt.name

    def _leave(
        self, envelope: Envelope, why: Wait, earlier: tuple[str, str] | None, bookmark: Bookmark
    ) -> None:
        facts = f"{envelope.size:_} bytes"
        if envelope.received:
            facts += f", received {envelope.received:%Y-%m-%d %H:%M} UTC"
        detail = f"{why.detail.rstrip('.')} ({facts})"
        bookmark.left[envelope.uid] = why.reason, detail
        if why.reason != "deleted" and (earlier is None or earlier[0] != why.reason):
            job, address = self._context.job.name, self._settings.address
            logger.warning("Job %r leaves message %d in %s: %s.", job, envelope.uid, address, detail)

    def _intake(self, bookmark: Bookmark, queued: int) -> PollReport:
        blocked = {uid: left for uid, left in bookmark.left.items() if left[0] != "deleted"}
        named = islice((blocked | bookmark.left).items(), MAX_NAMED)
        return PollReport(
            queued=queued,
            blocked=len(blocked),
            stranded=self._files.intake.stranded,
            left={f"message {uid}": Wait(*why) for uid, why in named},
        )
