"""An application's process that runs the old release. It reads one call a line, and answers each with one."""

import functools
import json
import sys
from pathlib import Path

from celery import Celery

import queuety_celery
from queuety_celery import Queuety
from tests.upgrade import flows

# What an application or a worker can do to the tables, in an order in which each succeeds.
USES = {
    "workflow_status": lambda queuety, ids: queuety.workflow_status(ids["due call"]),
    "dispatch of a known definition": lambda queuety, ids: flows.builder_of(queuety, "due call").dispatch(),
    "dispatch of a new definition": lambda queuety, ids: queuety.workflow("new").then(flows.left).dispatch(),
    "signal": lambda queuety, ids: queuety.signal(ids["signal"], "go"),
    "signal that is not awaited yet": lambda queuety, ids: queuety.signal(ids["delay"], "go"),
    "approve": lambda queuety, ids: queuety.approve_workflow(ids["approval"]),
    "pause": lambda queuety, ids: queuety.pause_workflow(ids["due call"]),
    "resume": lambda queuety, ids: queuety.resume_workflow(ids["paused"]),
    "retry": lambda queuety, ids: queuety.retry_workflow(ids["failed"]),
    "cancel": lambda queuety, ids: queuety.cancel_workflow(ids["delay"]),
    "fork": lambda queuety, ids: queuety.fork_workflow(ids["completed"], "first"),
    "purge": lambda queuety, ids: queuety.purge(0),
    "a hint": lambda queuety, ids: queuety.app.tasks["queuety.run"]([ids["signature"], -1, 1]),
    "a reconciler pass": lambda queuety, ids: queuety.app.tasks["queuety.reconcile"](),
    "run_until_idle": lambda queuety, ids: queuety.run_until_idle(),
}


def dispatch(queuety, name):
    builder, payload = flows.builder_of(queuety, name), flows.CASES[name].payload
    if "burst" in name:  # So many at once are a backlog, which is what starts a burst.
        return builder.dispatch_many([payload] + [{"n": 0}] * 15)[0]
    return builder.dispatch(payload, idempotency_key=name)


def steer(queuety, ids):
    for name, case in flows.CASES.items():
        case.before(queuety, ids[name])


def cancel(queuety, workflow_id):
    queuety.cancel_workflow(workflow_id)


def export(queuety):
    return [queuety.export_workflow(each.workflow_id) for each in queuety.list_workflows(limit=1_000)]


def try_every_use(queuety, ids):
    """The error of each, or None."""
    errors = dict.fromkeys(USES)
    for name, use in USES.items():
        try:
            use(queuety, ids)
        except Exception as error:
            errors[name] = repr(error)
    return errors


@functools.cache
def connect(database_url, broker_url):
    return Queuety(Celery(broker=broker_url), database_url=database_url, reconcile_seconds=0.01)


def main():
    calls = {call.__name__: call for call in (dispatch, steer, cancel, export, try_every_use)}
    print(json.dumps(str(Path(queuety_celery.__file__).parent)), flush=True)
    for line in sys.stdin:
        name, database_url, broker_url, arguments = json.loads(line)
        print(json.dumps(calls[name](connect(database_url, broker_url), *arguments)), flush=True)


if __name__ == "__main__":
    main()
