"""The IMAP poller."""

from jobflow.pollers.mail.poller import Mailbox

__all__ = ["Mailbox"]
