"""The workflows that the command's tests look at. `-A tests.cli.flows` finds `queuety`."""

from queuety_celery import PermanentError, Queuety, StreamingStep, step
from tests.support import ledger

HOSTILE = '\x1b[2J\x1b]0;title\x07[bold red]x[/] :bomb: \u202e\x9b"<b>\n'

queuety = Queuety()


@step
def fetch(state):
    return {"total": 1999}


@step
def charge(state):
    if state.get("decline"):
        raise PermanentError(state["decline"])


@step(backoff=3600)
def flaky(state):
    raise ConnectionError("the bank is away")


@step
def ship(state):
    return {"shipped": True}


@step
def resize(state, item):
    if item == "held":
        ledger.gate()


@step
class Draft(StreamingStep):
    def stream(self, state, existing_chunks):
        yield state["text"]

    def on_complete(self, chunks, state):
        return {}


def checkout(queuety, name="checkout"):
    return queuety.workflow(name).then(fetch).then(charge).then(ship)


queuety.register(checkout(queuety))
queuety.register(
    queuety.workflow("review")
    .then(fetch)
    .compensate_with(ship)
    .wait_for_decision(name="decide", timeout=60, on_timeout="fetch")
    .run_workflow(checkout(queuety), name="pay")
)
