"""The `Mailbox` poller."""

from collections.abc import Iterable
from functools import partial
from typing import cast

import attrs

from jobflow.files.store import FileStore
from jobflow.model.context import Context
from jobflow.model.filestore import FileContext, FilePoller
from jobflow.model.found import Found
from jobflow.pollers.mail.receipts import receipt_for
from jobflow.pollers.mail.settings import MailSettings

#: The default seconds between polls. Each poll logs in, and providers limit how often an account may.
INTERVAL = 15


@attrs.frozen(eq=False, repr=False)
class Mailbox(MailSettings, FilePoller):
    """Makes an item of each message in an IMAP mailbox, with the attachments that match as its files.

        Mailbox("imap.example.com", "*.pdf", username="scans", password=secret, folder="mail")

    The store remembers what was taken. The mailbox itself changes only as `mark` and `move_to` ask. It is
    polled every 15 seconds, unless the job has a `poll_interval` or a schedule.

    The server:
        host: The server's name.
        username: The account. Required.
        password: The account's password. Give either this or `token`.
        token: An OAuth2 access token, or a plain or async function that gives one at each login.
        tls: "implicit" (the default), "starttls" or "none".
        port: Default: 993 with implicit TLS, and otherwise 143.
        ca_file: A PEM file of the certificate authorities to trust. Default: the system's.
        timeout: The time limit for connecting, and for each read and write. Default: "30s".

    Which mail it takes:
        mailbox: The IMAP folder to read, written with the server's own separator. Default: "INBOX".
        since: A `date`. Mail that was received before that day is passed over. Default: all mail is taken.
        require_attachment: Pass over a message that has no matching attachment. Default: False.
        max_size: A message of more bytes than this, as the server stores it, stays on the server. Default:
            64 MiB.
        max_per_poll: The most messages in each poll interval. Default: no limit.
        mark: "seen", "flagged", "answered" or a keyword, to set on mail that was taken. Default: none.
        move_to: An IMAP folder for mail that was taken. It is created if it is missing. Default: none.

    The items and their files:
        folder: A local or mounted folder in which attachments are kept. It is created on first use. Required.
        pattern: The names of the attachments to take. Default: "*".
        ignore_case: Match `pattern` in any letter case. Default: True.
        original: Add the whole message as the last file, `message.eml`. Default: False.
        done: Where the files of done items go, as for `Folder`. It may be remote, but not None. Default:
            "done", below `folder`.
        failed: Where the files of failed and cancelled items go. Default: "failed", below `folder`.
        keep: How long files stay in `done`. Default: "forever".
        priority: The priority of each item. Default: 0.
        tags: The tags of each item. Default: none.
    """

    @property
    def default_interval(self) -> float:
        return INTERVAL

    def item_files(self, context: FileContext) -> FileStore:
        return FileStore(
            attrs.evolve(self.file_settings, receipt_for=partial(receipt_for, context.stored_as)), context
        )

    async def poll(self, context: Context) -> Iterable[Found]:
        # Imported here, so that programs without a mailbox do not load the IMAP and email libraries.
        from jobflow.pollers.mail.collector import Collector

        if Collector not in context.memory:
            context.memory[Collector] = Collector(self, cast(FileContext, context))
        await context.memory[Collector].look()
        return ()

    def __str__(self) -> str:
        return f"mail with {self.patterns} in {self.address}"

    def __repr__(self) -> str:
        return f"Mailbox({self.address!r}, {str(self.patterns)!r})"
