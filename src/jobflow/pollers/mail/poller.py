"""The `Mailbox` poller."""

from collections.abc import Iterable
from functools import partial

import attrs

from jobflow.files.store import FileStore
from jobflow.model.context import Context
from jobflow.model.poller import Found, Poller
from jobflow.pollers.mail.receipts import receipt_for
from jobflow.pollers.mail.settings import MailSettings

#: The default seconds between polls. Each poll logs in, and providers limit how often an account may.
INTERVAL = 15


@attrs.frozen(eq=False, repr=False)
class Mailbox(MailSettings, Poller):
    """Makes an item of each message in an IMAP mailbox, with the attachments that match as its files.

    The store remembers what was taken. The mailbox itself changes only as `mark` and `move_to` ask.
    """

    @property
    def default_interval(self) -> float:
        return INTERVAL

    def item_files(self, context: Context) -> FileStore:
        return FileStore(
            attrs.evolve(self.file_settings, receipt_for=partial(receipt_for, context.job.name)), context
        )

    async def poll(self, context: Context) -> Iterable[Found]:
        # Imported here, so that programs without a mailbox do not load the IMAP and email libraries.
        from jobflow.pollers.mail.collector import Collector

        if Collector not in context.memory:
            context.memory[Collector] = Collector(self, context)
        await context.memory[Collector].look()
        return ()

    def __str__(self) -> str:
        return f"mail with {self.patterns} in {self.address}"

    def __repr__(self) -> str:
        return f"Mailbox({self.address!r}, {str(self.patterns)!r})"
