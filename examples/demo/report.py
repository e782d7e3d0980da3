"""The demo's Celery app and its three-step workflow. run.py and the workers both import this."""

import os
import time
from pathlib import Path

from celery import Celery

from queuety_celery import Queuety, current_step, step

app = Celery("report")
app.conf.queuety_database_url = "sqlite:///demo.db"  # QUEUETY_DATABASE_URL, when set, wins.

if not os.environ.get("CELERY_BROKER_URL"):
    app.conf.broker_transport = "transport:Transport"
    app.conf.broker_transport_options = {
        "data_folder_in": ".",
        "data_folder_out": ".",
        "polling_interval": 0.05,
    }
    app.conf.worker_enable_remote_control = False

# A queue and tables of its own keep the demo away from whatever else is on your servers.
app.conf.task_default_queue = "queuety_demo"

# The default lease is 30 s; a short one saves the wait for the dead worker's to run out.
LEASE_SECONDS = 2
queuety = Queuety(app, table_prefix="queuety_demo_", lease_seconds=LEASE_SECONDS, reconcile_seconds=0.5)


@step
def fetch_orders(state):
    note_start()
    return {"orders": [120, 80, 45]}


@step
def summarize(state):
    note_start()
    if current_step().attempt == 1:
        time.sleep(60)  # A slow call, during which the worker is killed.
    return {"summary": f"{len(state['orders'])} orders, {sum(state['orders'])} EUR"}


@step
def format_report(state):
    note_start()
    return {"report": f"Customer {state['customer_id']}: {state['summary']}"}


report = queuety.workflow("generate_report").then(fetch_orders).then(summarize).then(format_report)


def note_start():
    """Record every execution outside the database, as evidence that does not rely on the engine."""
    running = current_step()
    with journal(running.workflow_id).open("a") as file:
        print(running.name, running.attempt, os.environ["DEMO_WORKER"], file=file)


def journal(workflow_id):
    return Path(f"journal-{workflow_id}.txt")
