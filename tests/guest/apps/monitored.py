"""Sentry, set up as its Celery page says. Events go to the ledger."""

import os
import signal

import sentry_sdk
from celery import signals
from sentry_sdk.transport import Transport

from queuety_celery import Queuety, current_step, step
from tests.guest import journey, shop
from tests.guest.support import make_app
from tests.support import ledger
from tests.support.waiting import wait_until


class LedgerTransport(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            ledger.note("sentry", event=event)


@signals.celeryd_init.connect
def start_web(**_):
    sentry_sdk.init(
        dsn="http://key@127.0.0.1/1",  # The transport never uses it.
        transport=LedgerTransport,
        traces_sample_rate=1.0,
        release="tests",
    )


app = make_app("shop")
queuety = Queuety(app)
shop.add_tasks(app)

flow = journey.define(app, queuety, sentry_sdk.capture_message)


@step(name="monitored.die", backoff=0)
def die(state):
    if current_step().attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)


@step(name="monitored.dawdle", backoff=0)
def dawdle(state):
    running = current_step()
    wait_until(lambda: running.cancelled, "the timeout")


@step(name="monitored.tag")
def tag(state):
    sentry_sdk.set_tag(f"order-{state['number']}", "seen")
    raise shop.PermanentError(f"Order {state['number']} is refused")


@app.task(name="shop.fail")
def fail():
    raise shop.OutOfStock("An ordinary task fails")


def _request(call):
    """Return the call's result and the id of the trace that it was made in."""
    with sentry_sdk.isolation_scope():
        sentry_sdk.continue_trace({})
        with sentry_sdk.start_span(name="request") as span:
            return call(), span.trace_id


def send_ordinary_task():
    return _request(lambda: fail.delay().id)


def dispatch_journey():
    return _request(flow.dispatch)


def approve(workflow_id):
    return _request(lambda: queuety.approve_workflow(workflow_id))[1]
