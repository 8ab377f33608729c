"""`manage.py jobflow_worker`: an engine with the project's jobs."""

from argparse import ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.db import connections

from jobflow.django.clients import get_engine
from jobflow.django.reloading import is_supervised, supervise
from jobflow.values.errors import JobflowError


class Command(BaseCommand):
    help = "Runs jobflow's jobs until SIGTERM or Ctrl-C."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--run", nargs="*", metavar="JOB", help="Work on the items of these jobs only.")
        parser.add_argument("--poll", nargs="*", metavar="JOB", help="Poll and schedule these jobs only.")
        parser.add_argument("--slots", type=int, help="The most items that run at once.")
        mode = parser.add_mutually_exclusive_group()
        mode.add_argument("--drain", action="store_true", help="Stop when no work is left.")
        mode.add_argument("--reload", action="store_true", help="Start again whenever the code changes.")

    def handle(self, *args: Any, **options: Any) -> None:
        if options["reload"] and not is_supervised():
            return supervise(self.stdout.write)
        try:
            engine = get_engine(
                **{key: options[key] for key in ("run", "poll", "slots") if options[key] is not None}
            )
            connections.close_all()  # this thread never uses them again
            if options["drain"]:
                return self.stdout.write(str(engine.drain()))
            if options["verbosity"]:
                self.stdout.write("The worker is starting. Stop it with Ctrl-C.")
                self.stdout.flush()
            engine.serve()
            return self.stdout.write("The worker has stopped.") if options["verbosity"] else None
        except JobflowError as error:
            raise CommandError(error) from error
