"""`queuety doctor`: what is wrong with an installation, and the fix for each thing."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import islice

import click

from ..definition import checks
from ..errors import OutdatedSchema, QueuetyError
from ..queries.health import Health
from ..settings import Settings
from .application import Application
from .broker_checks import check_broker
from .exits import Exit
from .findings import Finding
from .inputs import duration, json_option
from .output import coloured, line, plural, print_json, say, span

_MISSED_PASSES = 6
_FAILED_PASSES = 3


@click.command()
@click.option(
    "--max-wait",
    type=duration,
    metavar="TIME",
    default="5m",
    show_default=True,
    help="How long a due job may wait.",
)
@click.option(
    "--reply-timeout",
    type=duration,
    metavar="TIME",
    default="1s",
    show_default=True,
    help="How long workers have to say which queues they consume.",
)
@json_option
@click.pass_obj
def doctor(application: Application, max_wait: timedelta, reply_timeout: timedelta, as_json: bool) -> Exit:
    """Check the database, the broker and the workers.

    It names the fix for each problem, and exits with 1 if a check fails, so it serves as a health check.

    \b
    Example:
      queuety -A shop doctor --max-wait 2m
    """
    findings = []
    for finding in _examine(application, max_wait.total_seconds(), reply_timeout.total_seconds()):
        findings.append(finding)
        if not as_json:
            say(
                line(
                    coloured(finding.status, f"{finding.status:<9}"), f"{finding.check:<12}{finding.message}"
                )
            )
            if finding.fix:
                say(line(" " * 21, (f"Fix: {finding.fix}", "bold")))
    if as_json:
        print_json(findings)
    return Exit.PROBLEM if any(finding.status == "failed" for finding in findings) else Exit.OK


def _examine(application: Application, max_wait: float, reply_timeout: float) -> Iterator[Finding]:
    queuety, queues = application.queuety, {""}
    app = None if queuety.app is None or queuety.app.conf.task_always_eager else queuety.app
    try:
        health = queuety.health()
    except QueuetyError as error:  # It names its own fix.
        yield Finding("schema" if isinstance(error, OutdatedSchema) else "database", "failed", str(error))
    else:
        yield Finding("database", "ok", f"{health.server['version']} at {health.database}")
        yield from list(_server(health, queuety.settings)) or [Finding("settings", "ok", "Nothing to change")]
        yield Finding("schema", "ok", "Up to date")
        if app:
            yield from _reconciler(health, queuety.settings)
        yield from _jobs(health, max_wait)
        yield from _definitions(health)
        yield _cleanups(health)
        queues |= {backlog.queue for backlog in health.backlogs}
    if app is None:
        yield Finding("broker", "skipped", "None is used: jobs run in the process that asks for them")
        return
    yield from check_broker(app, queues, reply_timeout)


def _server(health: Health, settings: Settings) -> Iterator[Finding]:
    server = health.server
    if server.get("read_only") not in (None, 0, "OFF"):
        yield Finding("settings", "failed", "The server is read-only", "Point database_url at the primary.")
    if (flush := server.get("innodb_flush_log_at_trx_commit", 1)) != 1:
        message = (
            f"innodb_flush_log_at_trx_commit is {flush}: after a power cut, finished steps may run again"
        )
        yield Finding("settings", "warning", message, "Set it to 1.")
    if server.get("log_bin") and server["sync_binlog"] != 1:
        message = f"sync_binlog is {server['sync_binlog']}: after a power cut, replicas may lack commits"
        yield Finding("settings", "warning", message, "Set it to 1.")
    if isinstance(packet := server.get("max_allowed_packet"), int) and packet <= settings.max_state_bytes:
        message = f"max_allowed_packet is {packet:,}, and a state may have {settings.max_state_bytes:,} bytes"
        yield Finding("settings", "warning", message, "Raise max_allowed_packet, or lower max_state_bytes.")


def _reconciler(health: Health, settings: Settings) -> Iterator[Finding]:
    age, unended = health.reconciler_age, health.unended_passes
    by = "beat" if health.reconciled_by_beat else "a worker"
    message = (
        "It has never made a pass" if age is None else f"Its last pass was {span(age)} ago, started by {by}"
    )
    harm = "Without passes, timers do not fire and lost work is not found."
    if unended >= _FAILED_PASSES:
        message = f"Its last {unended} passes have begun and not ended"
        yield Finding("reconciler", "failed", message, f"See why in the workers' logs. {harm}")
    elif age is None or age > _MISSED_PASSES * settings.reconcile_seconds:
        yield Finding("reconciler", "failed", message, f"Start a worker, or look in its log. {harm}")
    else:
        yield Finding("reconciler", "ok", message)
    for phase, passes, error in health.failing_phases:
        yield Finding(
            "reconciler",
            "failed" if passes >= _FAILED_PASSES else "warning",
            f"It failed in {phase} in its last {f'{passes} passes' if passes > 1 else 'pass'}: {error}",
            "Mend that; the workers' logs have the traceback. The rest of each pass is done meanwhile.",
        )


def _jobs(health: Health, max_wait: float) -> Iterator[Finding]:
    backlogs = [backlog for backlog in health.backlogs if backlog.due]
    for queue, due, oldest in backlogs:
        message = f"{plural(due, 'job')} due on {queue or 'the default queue'}, the oldest for {span(oldest)}"
        if oldest > max_wait:
            yield Finding(
                "backlog", "failed", message, "Add workers for that queue, or see what keeps them busy."
            )
        else:
            yield Finding("backlog", "ok", message)
    if not backlogs:
        yield Finding("backlog", "ok", "No job is due")
    for name in health.unknown_handlers:
        fix = "Add its module to the workers' imports, and restart them. If it was renamed, give it an alias."
        yield Finding("handlers", "failed", f"Jobs wait for a worker that knows {name}", fix)
    if not health.unknown_handlers:
        yield Finding("handlers", "ok", "No job waits for an unknown handler")


def _definitions(health: Health) -> Iterator[Finding]:
    for workflow_id, problem in islice(health.definition_errors.items(), 10):
        yield Finding("definitions", "failed", problem, f"Or end it with `queuety cancel {workflow_id}`.")


def _cleanups(health: Health) -> Finding:
    if not health.failed_cleanups:
        return Finding("cleanups", "ok", "No compensation or hook is left failed")
    count, newest = len(health.failed_cleanups), checks.listing(health.failed_cleanups, 10)
    fix = "See why with `queuety status`, mend the cause, and go on with `queuety retry`."
    return Finding(
        "cleanups", "warning", f"The cleanup of {plural(count, 'workflow')} has failed: {newest}", fix
    )
