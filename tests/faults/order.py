"""One workflow with every kind of step, what its caller does to it, and what came of it."""

import json
import re

from sqlalchemy import text

from queuety_celery import PermanentError, StreamingStep, current_step, step

FIRST_ID = 7_000_001  # So that an id can be told from any other number in a state.
LEDGER = "CREATE TABLE ledger (id SERIAL, entry VARCHAR(100))"


def book(entry):
    current_step().connection.execute(text("INSERT INTO ledger (entry) VALUES (:entry)"), {"entry": entry})


@step
def count_pass(state):
    return {"passes": state["passes"] + 1, "enough": state["passes"] == 1}


@step(backoff=1)
def charge(state):
    book("charge")
    if current_step().attempt == 1:
        raise ConnectionError("The bank did not answer")
    return {"charged": True}


@step
def reserve(state):
    book("reserve")
    return {"reserved": True}


@step
def quote(state):
    current_step().progress(asked=1)
    return {"quoted": True}


@step
def price(state, line):
    if line == state["booked_line"]:
        book(f"line {line}")
    return line * 2


@step
def add_up(state, outcome):
    return {"prices": [result["output"] for result in outcome["results"]]}


@step
class Describe(StreamingStep):
    def stream(self, state, existing_chunks):
        yield from ["one ", "order"][len(existing_chunks) :]

    def on_complete(self, chunks, state):
        return {"description": "".join(chunks)}


@step
def pack(state):
    return {"packed": True}


@step
def ship(state):
    if state["item"] == "abroad":
        raise PermanentError("No carrier goes there")
    book(f"ship {state['item']}")


@step
def unpack(state):
    book(f"unpack {state['item']}")


@step
def undo_pass(state):
    book(f"undo pass {state['passes']}")


@step
def refund(state):
    book("undo charge")


@step
def release(state):
    book("undo reserve")


@step
def apologise(state):
    book("undo: apologise")


def build(queuety):
    parcel = queuety.workflow("parcel").then(pack).compensate_with(unpack).then(ship).compensate_on_failure()
    return (
        queuety.workflow("order")
        .then(count_pass)
        .compensate_with(undo_pass)
        .repeat_until("count_pass", "enough")
        .then(charge)
        .compensate_with(refund)
        .parallel([reserve, quote])
        .compensate_with(release)
        .for_each("lines", price, reducer=add_up)
        .then(Describe)
        .delay(14)  # Beyond the reach of a countdown, so it is the reconciler that hints it.
        .run_workflow(queuety.workflow("packing").then(pack))
        .start_workflows("parcels", parcel, inherit_state=False)
        .wait_for_workflows("started_workflow_ids", "all_settled", "shipped")
        .wait_for_signal("paid", name="payment", timeout=86_400)
        .goto("approval")
        .then(charge, name="skipped")
        .wait_for_approval(name="approval")
        .wait_for_signal("delivered", name="delivery")
        .on_cancel(apologise)
    )


def play(world, lines):
    """The caller's part. Only a caller that may die uses idempotency keys: they would hide a repeat."""

    def key(name):
        return {"idempotency_key": name} if world.deadly else {}

    payload = {"passes": 0, "lines": list(range(lines)), "booked_line": lines - 2}
    order = world.call("dispatch", "order", payload | {"parcels": ["home", "abroad"]}, **key("order"))

    def reach(name):
        world.run_until(lambda: world.queuety.workflow_status(order).current_step_name == name)

    reach("payment")
    world.call("signal", order, "paid", {"amount": 5}, **key("paid"))
    reach("approval")
    world.call("approve_workflow", order, {"by": 7}, **key("approved"))
    reach("delivery")
    world.call("cancel_workflow", order)
    world.run_until(lambda: not world.sql("SELECT 1 FROM queuety_jobs"))
    return order


def outcome(world, order):
    """All that no fault may change, with each workflow's id replaced by its rank."""
    queuety = world.queuety
    ids = [id_ for (id_,) in world.sql("SELECT id FROM queuety_workflows ORDER BY id")]
    ledger = [entry for (entry,) in world.sql("SELECT entry FROM ledger ORDER BY id")]
    found = {
        "workflows": [_workflow(queuety, id_) for id_ in ids],
        "ledger": sorted(ledger),
        "compensations": [entry for entry in ledger if entry.startswith("undo")],
        "chunks": queuety.stream_tail(order),
        "left over": world.sql("SELECT 1 FROM queuety_links UNION ALL SELECT 2 FROM queuety_joins"),
    }
    return json.loads(re.sub(r"\b7\d{6}\b", lambda id_: str(ids.index(int(id_[0]))), json.dumps(found)))


def _workflow(queuety, workflow_id):
    status, timeline = queuety.workflow_status(workflow_id), queuety.workflow_timeline(workflow_id)
    unordered = ("item_completed", "attempt_failed", "lease_lost", "waiting")
    return {
        "name": status.name,
        "parent": status.parent_workflow_id,
        "status": status.status,
        "cleanup": status.cleanup,
        "error": status.error and status.error.message,
        "state": status.state,
        "history": [(each.event, each.step, each.data) for each in timeline if each.event not in unordered],
        "items": sorted((each.step, each.index) for each in timeline if each.event == "item_completed"),
    }
