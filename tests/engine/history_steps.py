"""Handlers for the tests that look back at a workflow."""

from queuety_celery import PermanentError, StreamingStep, current_step, step
from tests.support import ledger


@step
def count(state):
    ledger.record(seen=state.get("n"))
    return {"n": state.get("n", 0) + 1, "enough": state.get("n", 0) >= 2}


@step(backoff=0)
def flaky(state):
    if current_step().attempt == 1:
        raise ValueError(state.get("message", "not yet"))
    return {"mended": True}


@step
def broken(state):
    raise PermanentError("broken")


@step
def double(state, item):
    return item * 2


@step
def undo(state):
    ledger.record("undo", seen=state.get("n"))


@step
def jump(state):
    return {"_next_step": state["to"]}


@step
class Recite(StreamingStep):
    def stream(self, state, existing_chunks):
        yield from "abc"

    def on_complete(self, chunks, state):
        return {"text": "".join(chunks)}
