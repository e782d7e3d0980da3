"""The handlers that the workers run. Most write a row in the ledger, inside their step's transaction."""

import os
import time
from pathlib import Path

from billiard import current_process
from celery.signals import worker_process_init
from sqlalchemy import text

from queuety_celery import PermanentError, StreamingStep, current_step, step

# It has no unique key on what the steps write, so that a double write shows.
CREATE_LEDGER = "CREATE TABLE ledger (id SERIAL, number INT NOT NULL, entry VARCHAR(40) NOT NULL)"
WORDS = ["one ", "two ", "three ", "four"]

# A worker's death may spend an attempt, and here one job may meet several.
patient_step = step(max_attempts=25, backoff=0.2)


@worker_process_init.connect
def leave_pid(**_):
    Path(f"child-{os.getppid()}-{current_process().index}.pid").write_text(str(os.getpid()))


def write(state, entry):
    insert = text("INSERT INTO ledger (number, entry) VALUES (:number, :entry)")
    current_step().connection.execute(insert, {"number": state["number"], "entry": entry})


@patient_step
def note(state):
    """Leaves the connection alone, so it can share its commit with other workflows."""
    return {"trail": [*state["trail"], current_step().name]}


@patient_step
def post(state):
    write(state, current_step().name)
    return note(state)


@patient_step
def post_slowly(state):
    """Keeps its write uncommitted for long enough that faults find it so."""
    output = post(state)
    time.sleep(0.05)
    return output


@patient_step
def post_at_second_try(state):
    output = post(state)
    if current_step().attempt == 1:
        raise ConnectionError("The first attempt always fails")
    return output


@patient_step
def decline(state):
    write(state, "declined")
    raise PermanentError("Declined")


@patient_step
def undo(state):
    write(state, f"undo {state['trail'][-1]}")


@patient_step
def close(state):
    write(state, "close")


@patient_step
def branch(state):
    name = f"branch {current_step().index}"
    write(state, name)
    return {name: True}


@patient_step
def square(state, item):
    return item * item


@patient_step
def post_square(state, item):
    write(state, f"item {item}")
    return item * item


@patient_step
def gather(state, outcome):
    return {"squares": [result["output"] for result in outcome["results"]]}


@patient_step
def post_child(state):
    name = f"child {state['item']}"
    write(state, name)
    return {name: True}


@patient_step
def count(state):
    passes = state["passes"] + 1
    write(state, f"pass {passes}")
    return {"passes": passes}


@patient_step
class Recite(StreamingStep):
    def stream(self, state, existing_chunks):
        yield from WORDS[len(existing_chunks) :]

    def on_complete(self, chunks, state):
        write(state, "recited")
        return {"text": "".join(chunks)}
