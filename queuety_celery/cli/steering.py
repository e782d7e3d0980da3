"""The commands that start, answer and steer workflows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import click

from ..client import Queuety, WorkflowId
from ..engine.control import CANCEL, PAUSE, RESUME, RETRY, Command
from ..errors import InvalidTransition, WorkflowNotFound
from .application import Application
from .exits import Exit, report
from .inputs import DATA_HELP, confirm, id_argument, key_option, read_json, yes_option
from .output import counting, plural, say
from .status_view import place

_UNFINISHED = ("running", "paused", "waiting_for_signal", "waiting_for_workflows")

_data_argument = click.argument("data", required=False)
_name_option = click.option("--name", help="In bulk: the workflows of this name.")


@click.command(epilog=DATA_HELP)
@click.argument("name")
@_data_argument
@key_option
@click.pass_obj
def dispatch(application: Application, name: str, data: str | None, key: str | None) -> None:
    """Start a registered workflow, and print its id.

    \b
    Example:
      queuety dispatch checkout '{"order": 7}' --key order-7
      queuety watch $(queuety dispatch checkout @order.json)
    """
    payload = read_json(data)
    say(str(application.queuety.dispatch(name, payload, idempotency_key=key)))


@click.command(epilog=DATA_HELP)
@id_argument
@click.argument("step")
@_data_argument
@click.pass_obj
def fork(application: Application, workflow_id: str, step: str, data: str | None) -> None:
    """Start a copy of a workflow after STEP, and print its id.

    It starts from the state that STEP left, with DATA merged in. The original is left alone.

    \b
    Example:
      queuety fork 42 fetch_order '{"currency": "EUR"}'
    """
    state = read_json(data)
    say(str(application.queuety.fork_workflow(workflow_id, step, state=state)))


@click.command(epilog=DATA_HELP)
@id_argument
@click.argument("name")
@_data_argument
@click.option("--question", help="If the signal is an answer: the id that `status` shows.")
@key_option
@click.pass_obj
def signal(
    application: Application,
    workflow_id: str,
    name: str,
    data: str | None,
    question: str | None,
    key: str | None,
) -> None:
    """Send a signal. It is kept until a wait takes it.

    \b
    Example:
      queuety signal 42 paid '{"amount": 1999}'
    """
    value = read_json(data)
    application.queuety.signal(workflow_id, name, value, question=question, idempotency_key=key)
    _tell(application.queuety, workflow_id, f"Sent {name} to")


def _answer(name: str, send: Callable[..., None], done: str, summary: str, example: str) -> click.Command:
    usage = f"queuety {name} 42 '{example}' --question q5f0c9e27b1d4"

    @click.command(name, help=f"{summary}\n\n\b\nExample:\n  {usage}", epilog=DATA_HELP)
    @id_argument
    @_data_argument
    @click.option("--question", help="The id that `status` shows. Needed once a second question has opened.")
    @click.option("--step", help="Answer only the question at this step.")
    @key_option
    @click.pass_obj
    def command(
        application: Application,
        workflow_id: str,
        data: str | None,
        question: str | None,
        step: str | None,
        key: str | None,
    ) -> None:
        value = read_json(data)
        send(application.queuety, workflow_id, value, question=question, step=step, idempotency_key=key)
        _tell(application.queuety, workflow_id, done)

    return command


approve = _answer("approve", Queuety.approve_workflow, "Approved", "Approve a workflow.", '{"by": "on-call"}')
reject = _answer(
    "reject", Queuety.reject_workflow, "Rejected", "Reject a workflow.", '{"reason": "too dear"}'
)
input_ = _answer(
    "input",
    Queuety.submit_workflow_input,
    "Gave input to",
    "Give a workflow the input it asks for.",
    '{"size": 3}',
)


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@click.pass_obj
def pause(application: Application, ids: Sequence[str]) -> Exit:
    """Pause workflows. A running step may finish.

    \b
    Example:
      queuety pause 42
    """
    return _each(application.queuety, ids, application.queuety.pause_workflow, PAUSE)


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@click.pass_obj
def resume(application: Application, ids: Sequence[str]) -> Exit:
    """Let paused workflows go on.

    \b
    Example:
      queuety resume 42
    """
    return _each(application.queuety, ids, application.queuety.resume_workflow, RESUME)


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option(
    "--status",
    type=click.Choice(["failed", "cancelled"]),
    help="In bulk: the failed ones (the default), or the cancelled ones whose cleanup failed.",
)
@_name_option
@yes_option
@click.pass_obj
def retry(
    application: Application, ids: Sequence[str], status: str | None, name: str | None, yes: bool
) -> Exit:
    """Go on from the failed step, with fresh attempts.

    \b
    Example:
      queuety retry 42
      queuety retry --status failed --name checkout
    """
    _check_choice(ids, status, name)
    queuety = application.queuety
    if ids:
        return _each(queuety, ids, queuety.retry_workflow, RETRY)
    return _in_bulk(queuety, [status or "failed"], name, queuety.retry_workflow, ("Retry", "Retried"), yes)


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option(
    "--status",
    type=click.Choice([*_UNFINISHED, "failed"]),
    help="In bulk: those with this status. With --name alone, all that are unfinished.",
)
@_name_option
@click.option("--cascade", is_flag=True, help="Also cancel the workflows that they started.")
@yes_option
@click.pass_obj
def cancel(
    application: Application,
    ids: Sequence[str],
    status: str | None,
    name: str | None,
    cascade: bool,
    yes: bool,
) -> Exit:
    """Cancel workflows. Nothing new starts but the cleanup.

    \b
    Example:
      queuety cancel 42 --cascade
      queuety cancel --status waiting_for_signal --name review
    """
    _check_choice(ids, status, name)
    queuety = application.queuety
    act = partial(queuety.cancel_workflow, cascade=cascade)
    if ids:
        return _each(queuety, ids, act, CANCEL)
    return _in_bulk(queuety, [status] if status else _UNFINISHED, name, act, ("Cancel", "Cancelled"), yes)


def _check_choice(ids: Sequence[str], status: str | None, name: str | None) -> None:
    if bool(ids) == (status is not None or name is not None):
        raise click.UsageError("Give either ids, or --status, --name or both.", click.get_current_context())


def _tell(queuety: Queuety, workflow_id: WorkflowId, done: str) -> None:
    say(f"{done} workflow {workflow_id}. Now: {place(queuety.workflow_status(workflow_id))}.")


def _try(act: Callable[[WorkflowId], object], workflow_id: WorkflowId) -> Exit:
    """One workflow's refusal does not stop the others."""
    try:
        act(workflow_id)
    except (InvalidTransition, WorkflowNotFound) as error:
        return report(error)
    return Exit.OK


def _each(queuety: Queuety, ids: Sequence[str], act: Callable[[WorkflowId], bool], command: Command) -> Exit:
    def act_and_tell(workflow_id: WorkflowId) -> None:
        if act(workflow_id):
            _tell(queuety, workflow_id, command.verb.capitalize())
        else:
            say(f"Workflow {workflow_id} is {command.leads_to} already.")

    return max([_try(act_and_tell, workflow_id) for workflow_id in ids], default=Exit.OK)


def _in_bulk(
    queuety: Queuety,
    statuses: Sequence[str],
    name: str | None,
    act: Callable[[WorkflowId], object],
    verbs: tuple[str, str],
    yes: bool,
) -> Exit:
    counted = set(_matching(queuety, statuses, name))
    if not counted:
        say("No workflow matches.")
        return Exit.OK
    if not yes:
        kind = "unfinished" if statuses[1:] else statuses[0]
        confirm(f"{verbs[0]} {plural(len(counted), f'{kind} workflow')}{f' named {name}' if name else ''}?")
        # The answer may have taken minutes. Touch only what was counted and still matches.
        counted.intersection_update(_matching(queuety, statuses, name))
    done, worst = 0, Exit.OK
    try:
        with counting(verbs[1], len(counted)) as progress:
            for workflow_id in sorted(counted):
                refusal = _try(act, workflow_id)
                done, worst = done + (not refusal), max(worst, refusal)
                progress(done)
    finally:
        say(f"{verbs[1]} {done:,} of {plural(len(counted), 'workflow')}.")
    return worst


def _matching(queuety: Queuety, statuses: Sequence[str], name: str | None) -> Iterator[int]:
    for status in statuses:
        before = None
        while page := queuety.list_workflows(status=status, name=name, before=before, limit=500):
            # All that can be done for a cancelled workflow is to retry its cleanup.
            yield from (
                each.workflow_id for each in page if status != "cancelled" or each.cleanup == "failed"
            )
            before = page[-1].workflow_id
