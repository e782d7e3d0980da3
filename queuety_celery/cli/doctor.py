"""`queuety doctor`: what is wrong with an installation, and the fix for each thing."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from typing import Literal

import click
from celery import Celery

from ..broker.hints import RUN
from ..definition import checks
from ..errors import OutdatedSchema, QueuetyError
from ..queries.health import Health
from ..settings import Settings
from .application import Application
from .exits import Exit, explain
from .inputs import duration, json_option
from .output import coloured, line, plural, print_json, say, span, without_passwords

_BROKER_SECONDS = 3
_MISSED_PASSES = 6


@dataclass
class Finding:
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    message: str
    fix: str | None = None

    def __post_init__(self) -> None:
        self.message = without_passwords(self.message)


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
            yield _reconciler(health, queuety.settings)
        yield from _jobs(health, max_wait)
        yield from _definitions(health)
        yield _cleanups(health)
        queues |= {backlog.queue for backlog in health.backlogs}
    if app is None:
        yield Finding("broker", "skipped", "None is used: jobs run in the process that asks for them")
        return
    yield (broker := _broker(app))
    if broker.status == "ok":
        yield from _consumers(app, queues, reply_timeout)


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


def _reconciler(health: Health, settings: Settings) -> Finding:
    fix = "Start a worker, or look in its log. Without passes, timers do not fire and lost work is not found."
    if health.reconciler_age is None:
        return Finding("reconciler", "failed", "It has never made a pass", fix)
    by = "beat" if health.reconciled_by_beat else "a worker"
    message = f"Its last pass was {span(health.reconciler_age)} ago, started by {by}"
    if health.reconciler_age > _MISSED_PASSES * settings.reconcile_seconds:
        return Finding("reconciler", "failed", message, fix)
    return Finding("reconciler", "ok", message)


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


def _broker(app: Celery) -> Finding:
    limits = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _BROKER_SECONDS)
    try:
        connection = app.connection_for_write(connect_timeout=_BROKER_SECONDS, transport_options=limits)
    except ValueError:  # Its message would quote part of the password.
        return Finding("broker", "failed", "broker_url cannot be parsed", "Percent-encode its password.")
    try:
        connection.ensure_connection(max_retries=0)
        return Finding("broker", "ok", connection.as_uri())
    except Exception as error:
        fix = "Start it, or correct broker_url. Nothing is lost: work goes on when it is back."
        return Finding("broker", "failed", f"{connection.as_uri()} cannot be reached: {explain(error)}", fix)
    finally:
        connection.collect()


def _consumers(app: Celery, queues: set[str], reply_timeout: float) -> Iterator[Finding]:
    if not app.conf.worker_enable_remote_control:
        yield Finding("consumers", "skipped", "Workers cannot be asked: worker_enable_remote_control is off")
        return
    replies = app.control.inspect(timeout=reply_timeout).active_queues() or {}
    default = app.amqp.router.route({}, RUN)["queue"].name
    for queue in sorted({queue or default for queue in queues}):
        if workers := sum(any(each["name"] == queue for each in consumed) for consumed in replies.values()):
            yield Finding("consumers", "ok", f"The queue {queue} has {plural(workers, 'worker')}")
        else:
            fix = f"Start a worker with --queues={queue}. (A busy worker of the solo pool cannot answer.)"
            yield Finding("consumers", "failed", f"No worker says that it consumes the queue {queue}", fix)
