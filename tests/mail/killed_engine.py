"""Drains mailboxes, each in a forked process that kills itself at a given step of taking a message.

A line of input holds a store, a Mailbox's settings and the step's number, as JSON. A line of output holds
the step's name and the exit code.
"""

import imaplib
import io
import itertools
import json
import os
import signal
import sys

import anyio

import jobflow.pollers.mail.collector  # noqa: F401
from jobflow import Engine, Job
from jobflow.files.systems.local import LocalFileSystem
from jobflow.pollers import Mailbox
from jobflow.stores import SQLiteStore


def drain(path, settings, fatal_step):
    steps = itertools.count()

    def step(name, last_act=lambda: None):
        if next(steps) == fatal_step:
            last_act()
            print(name, end="", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    write, uid = LocalFileSystem.write, imaplib.IMAP4.uid

    def write_or_die(self, target, content):
        whole, name = content.read(), os.path.basename(target)
        if "/.jobflow/mail/" in target and "reason" not in name:
            step(f"amid {name}", lambda: write(self, target, io.BytesIO(whole[: len(whole) // 2])))
        write(self, target, io.BytesIO(whole))
        if name.endswith("manifest"):
            step("after the manifest")

    def uid_or_die(self, command, *args):
        answer = uid(self, command, *args)
        if command in ("STORE", "MOVE"):
            step(f"after {command}")
        return answer

    class DyingStore(SQLiteStore):
        async def commit(self, transitions, now):
            written = await super().commit(transitions, now)
            if transitions[0].added:
                step("after the record")
            return written

        async def write_notes(self, changes, now):
            written = await super().write_notes(changes, now)
            if changes[0].note.scope.startswith("mail"):
                step(f"after {changes[0].note.scope}")
            return written

    LocalFileSystem.write, imaplib.IMAP4.uid = write_or_die, uid_or_die
    job = Job("mail", lambda: None, poller=Mailbox(**settings))
    anyio.run(Engine([job], store=DyingStore(path), run=[], lease=0.5).drain)


for line in sys.stdin:
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(f"|{status}", flush=True)
    else:
        drain(*json.loads(line))
        os._exit(0)
