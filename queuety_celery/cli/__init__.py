"""The `queuety` command."""

import io
import logging
import sys

import click

from . import doctor, queries, steering, upkeep
from .application import Application
from .exits import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.option(
    "-A",
    "--app",
    envvar="CELERY_APP",
    metavar="APP",
    help="Your Celery app, as for celery, or a Queuety. Default: $CELERY_APP, else the ready-made app.",
)
@click.version_option(package_name="queuety-celery")
@click.pass_context
def queuety(context: click.Context, app: str | None) -> None:
    """See where a workflow is and why, and mend it.

    \b
    Example:
      queuety -A shop list --status failed
      queuety -A shop status 42
      queuety -A shop retry 42

    \b
    Exit codes:
      0 done            3 no such workflow          6 the workflow failed
      1 not all is well 4 not allowed now           7 the workflow was cancelled
      2 bad input       5 app or database unusable  8 timed out
    """
    context.obj = Application(app)


for module in (queries, steering, upkeep, doctor):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            queuety.add_command(command)


def main() -> None:
    logging.disable()  # The command says what matters itself, escaped and without passwords.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    queuety(prog_name="queuety")
