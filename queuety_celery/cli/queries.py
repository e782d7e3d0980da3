"""The commands that change nothing."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import click
from rich.text import Text

from ..client import Queuety
from ..definition import checks
from ..queries.status import WorkflowSummary
from ..queries.timeline import TimelineEntry
from ..store.tables.workflows import WorkflowStatus
from . import mermaid, output
from .application import Application
from .exits import Exit
from .inputs import duration, id_argument, json_option
from .output import coloured, err, out, print_json, relative, say, shortened, table
from .status_view import Sighting, draw
from .watching import follow


@click.command("list")
@click.option("--status", type=click.Choice([each.value for each in WorkflowStatus]))
@click.option("--name", help="Only workflows of this name.")
@click.option("--key", "idempotency_key", help="Only those dispatched with this idempotency key.")
@click.option("--parent", metavar="ID", help="Only the children of this workflow.")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True)
@click.option("--before", metavar="ID", help="The next page: only those older than this one.")
@json_option
@click.pass_obj
def list_(application: Application, /, as_json: bool, **filters: Any) -> None:
    """List workflows, newest first.

    \b
    Example:
      queuety list --status failed --name checkout
    """
    found = application.queuety.list_workflows(**filters)
    if as_json:
        print_json(found)
    elif found:
        table(("ID", "NAME", "STATUS", "STARTED", "STEP"), map(_listed, found))
    else:
        say("No workflow matches.", console=err)
    if len(found) == filters["limit"] and out.is_terminal:
        say(f"For older ones, add --before {found[-1].workflow_id}", console=err)


@click.command()
@id_argument
@click.option("--full", is_flag=True, help="Show every step, the whole traceback, and the state.")
@click.option("--state-at", metavar="STEP", help="Print only the state as this step last left it, as JSON.")
@json_option
@click.pass_obj
def status(
    application: Application, workflow_id: str, full: bool, state_at: str | None, as_json: bool
) -> None:
    """Show where a workflow is, why, and what would move it.

    \b
    Example:
      queuety status 42
    """
    queuety = application.queuety
    if state_at is not None:
        print_json(queuety.workflow_state_at(workflow_id, state_at))
    elif as_json:
        print_json(queuety.workflow_status(workflow_id))
    else:
        seen = Sighting.of(queuety, workflow_id)
        say(*draw(seen, application, full=full))
        if full:
            say("", "State", *output.as_json(seen.workflow.state, indent=2).split("\n"))


@click.command()
@id_argument
@click.option("--timeout", type=duration, metavar="TIME", help="Give up after this long, such as 90s or 5m.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON at each change.")
@click.pass_obj
def watch(application: Application, workflow_id: str, timeout: timedelta | None, as_json: bool) -> Exit:
    """Keep a workflow's status live until it ends.

    Exits with 0 if it completes, 6 if it fails, 7 if it is cancelled, and 8 at the time-out.

    \b
    Example:
      queuety watch 42 --timeout 10m
    """
    return follow(application, workflow_id, timeout, as_json)


@click.command()
@id_argument
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Only the last N events.")
@json_option
@click.pass_obj
def timeline(application: Application, workflow_id: str, last: int | None, as_json: bool) -> None:
    """Show every attempt, output, error, wait and signal.

    \b
    Example:
      queuety timeline 42 --last 20
    """
    queuety = application.queuety
    if last:
        entries = queuety.workflow_timeline(workflow_id, limit=last, newest_first=True)[::-1]
    else:
        entries = list(_whole_timeline(queuety, workflow_id))
    if as_json:
        print_json(entries)
    else:
        table(("TIME", "EVENT", "STEP", "DETAILS"), map(_event, entries))


@click.command()
@click.argument("subject", metavar="ID|NAME")
@click.pass_obj
def graph(application: Application, subject: str) -> None:
    """Print a workflow or a registered definition as Mermaid.

    \b
    Example:
      queuety graph 42
      queuety graph checkout > checkout.mmd
    """
    queuety = application.queuety
    is_name = checks.workflow_id(subject) is None
    say(
        *mermaid.flowchart(
            queuety.registered(subject).outline() if is_name else queuety.workflow_outline(subject)
        )
    )


@click.command()
@id_argument
@click.option("--json", is_flag=True, expose_value=False, hidden=True)
@click.pass_obj
def export(application: Application, workflow_id: str) -> None:
    """Print a workflow's definition, state and history as JSON.

    \b
    Example:
      queuety export 42 > workflow-42.json
    """
    print_json(application.queuety.export_workflow(workflow_id))


def _listed(workflow: WorkflowSummary) -> tuple[str | Text, ...]:
    started = workflow.created_at
    step = "(definition unreadable)" if workflow.definition_error else workflow.current_step_name or ""
    error = f": {shortened(str(workflow.error), 80)}" if workflow.error else ""
    cleanup = f" (cleanup {workflow.cleanup})" if workflow.cleanup in ("running", "failed") else ""
    return (
        str(workflow.workflow_id),
        workflow.name,
        coloured(workflow.status),
        relative(started) if out.is_terminal else started.isoformat(timespec="seconds"),
        f"{step}{error}{cleanup}",
    )


def _whole_timeline(queuety: Queuety, workflow_id: str) -> Iterator[TimelineEntry]:
    after = None
    while page := queuety.workflow_timeline(workflow_id, after=after):
        yield from page
        after = page[-1].id


def _event(entry: TimelineEntry) -> tuple[str | Text, ...]:
    details = [
        entry.attempt and f"attempt {entry.attempt}",
        entry.seconds is not None and f"{entry.seconds:.2f} s",
        entry.error and shortened(str(entry.error)),
        *(
            f"{name}={shortened(str(value))}"
            for name, value in entry.details.items()
            if (name, value) != ("role", "step")
        ),
        entry.data is not None and shortened(output.as_json(entry.data)),
    ]
    return (
        f"{entry.at.astimezone():%b %d %H:%M:%S}"
        if out.is_terminal
        else entry.at.isoformat(timespec="milliseconds"),
        coloured(entry.event),
        f"{entry.step or ''}{'' if entry.index is None else f'[{entry.index}]'}",
        ", ".join(str(each) for each in details if each),
    )
