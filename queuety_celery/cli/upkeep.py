"""The commands that look after the tables."""

from datetime import timedelta

import click

from .application import Application
from .inputs import confirm, duration, yes_option
from .output import counting, plural, say, span


@click.command()
@click.option(
    "--after-restore",
    is_flag=True,
    help="The database comes from a backup: skip the workflow ids that may have been given out since.",
)
@click.pass_obj
def migrate(application: Application, after_restore: bool) -> None:
    """Create the tables, or bring them up to this release.

    \b
    Example:
      queuety -A shop migrate
    """
    application.queuety.migrate(after_restore=after_restore)
    say(f"The tables in {application.queuety.health().database} are up to date.")
    if after_restore:
        say("New workflows get ids well past those that the restore has lost.")


@click.command()
@click.option("--older-than", type=duration, metavar="TIME", required=True, help="Such as 12h, 30d or 2w.")
@yes_option
@click.pass_obj
def purge(application: Application, older_than: timedelta, yes: bool) -> None:
    """Delete the workflows that finished long ago.

    Failed ones go too. Those that others still need are spared. It is safe to interrupt, and to run
    under traffic.

    \b
    Example:
      queuety purge --older-than 30d
    """
    queuety = application.queuety
    if not yes:
        confirm(
            f"Delete for good the workflows in {queuety.health().database} that completed, failed or were "
            f"cancelled more than {span(older_than.total_seconds())} ago?"
        )
    with counting("Purged") as progress:
        purged = queuety.purge(older_than, progress=progress)
    say(f"Purged {plural(purged, 'workflow')}.")
