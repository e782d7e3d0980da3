"""A worker killed in the middle of something larger than one step."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from queuety_celery import PermanentError, StreamingStep, WorkflowFailed, current_step, step
from tests.support import history, ledger
from tests.support.waiting import wait_until

WORDS = ["one", "two", "three", "four", "five", "six"]
WAITING_FOR_LINKS = """
    SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'INSERT%queuety_links%'
"""


def stall():
    """Hold a first attempt until its worker is killed."""
    if current_step().attempt == 1:
        ledger.record("stalled")
        ledger.gate()


@step
def square(state, item):
    ledger.record("square")
    if item in state["stall_on"]:
        stall()
    return item * item


@step
def note(state):
    ledger.record()


@step
def plan(state):
    ledger.record()
    ledger.gate("plan")
    return {"topics": list(range(5))}


@step
def research(state):
    ledger.record()
    return {"finding": state["item"] * 10}


@step
class Recite(StreamingStep):
    def stream(self, state, existing_chunks):
        ledger.record("recite", existing=existing_chunks)
        if state["start_over"]:
            current_step().reset_stream()
            existing_chunks = []
        for word in WORDS[len(existing_chunks) :]:
            yield word
            if word == "three":
                stall()

    def on_complete(self, chunks, state):
        return {"words": chunks}


@step
def book(state):
    return {"booked": [*state.get("booked", []), current_step().name]}


@step
def unbook(state):
    ledger.record("unbook", booked=state["booked"])
    if state["booked"][-1] == "hotel":
        stall()


@step
def decline(state):
    raise PermanentError("declined")


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    cluster = make_module_cluster(lease_seconds=1.5, reconcile_seconds=0.25)
    cluster.start_worker()
    return cluster


def replace_worker(cluster):
    """The new worker also serves the next test."""
    cluster.processes[-1].kill()
    cluster.start_worker()


def test_a_kill_in_a_fan_out_repeats_only_the_running_items(cluster):
    items, stall_on = list(range(20)), [5, 9]
    squares = cluster.queuety.workflow("squares").for_each("items", square, "squares").then(note)
    workflow_id = squares.dispatch({"items": items, "stall_on": stall_on})
    ledger.wait_for("stalled", times=2)
    # Both slots are held. Once their sets are broken up, every other item is committed or not begun.
    leased = "SELECT slot, shared FROM queuety_jobs WHERE phase = 'leased' ORDER BY slot"
    wait_until(lambda: cluster.sql(leased) == [(slot, False) for slot in stall_on], "two jobs, each alone")

    replace_worker(cluster)

    [state] = cluster.results([workflow_id])
    assert [each["output"] for each in state["squares"]["results"]] == [item * item for item in items]
    runs = ledger.entries("square")
    assert sorted(run.index for run in runs) == sorted(items + stall_on)
    assert len({run.key for run in runs}) == len(items)
    recorded = history.entries(cluster, workflow_id, "item_completed")
    assert sorted(entry.index for entry in recorded) == items
    assert ledger.count("note") == 1


def test_a_kill_in_a_hand_off_doubles_no_child(cluster):
    queuety = cluster.queuety
    planner = queuety.workflow("planner").then(plan)
    planner = planner.start_workflows("topics", queuety.workflow("researcher").then(research), "ids")
    workflow_id = planner.wait_for_workflows("ids", result_key="found").then(note).dispatch()
    ledger.wait_for("plan")

    # With the links locked, the hand-off stops inside its transaction, after it has inserted the children.
    with cluster.mysql.connect(cluster.database, autocommit=False) as blocker, blocker.cursor() as cursor:
        cursor.execute("SELECT 1 FROM queuety_links FOR UPDATE")
        ledger.open_gate("plan")
        wait_until(lambda: len(uncommitted_children(cluster, workflow_id)) == 5, "the children's rows")
        [(session,)] = wait_until(lambda: cluster.sql(WAITING_FOR_LINKS), "the hand-off to wait")
        cluster.processes[-1].kill()
        # Its COMMIT has been sent already, and could land before the server notices the death.
        cluster.sql("KILL %s", [session])
        wait_until(lambda: not uncommitted_children(cluster, workflow_id), "the rollback")
    assert queuety.list_workflows(parent=workflow_id) == []
    cluster.start_worker()

    [state] = cluster.results([workflow_id])
    assert sorted(child.workflow_id for child in queuety.list_workflows(parent=workflow_id)) == state["ids"]
    assert [state["found"][str(child)]["finding"] for child in state["ids"]] == [0, 10, 20, 30, 40]
    assert sorted(entry.workflow_id for entry in ledger.entries("research")) == state["ids"]
    assert ledger.labels(workflow_id) == ["plan", "plan", "note"]


def uncommitted_children(cluster, workflow_id):
    dirty = "SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED"
    with cluster.mysql.connect(cluster.database, init_command=dirty) as reader, reader.cursor() as cursor:
        cursor.execute("SELECT id FROM queuety_workflows WHERE parent_id = %s", [workflow_id])
        return cursor.fetchall()


def test_a_kill_in_a_stream_leaves_its_live_readers_no_gap_and_no_repeat(cluster):
    recital = cluster.queuety.workflow("recital").then(Recite)
    resumed, restarted = (recital.dispatch({"start_over": again}) for again in (False, True))
    heard = {resumed: [], restarted: []}

    def listen(workflow_id):
        for chunk in cluster.queuety.stream(workflow_id):
            heard[workflow_id].append(chunk)

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(listen, workflow_id) for workflow_id in heard]
        try:
            ledger.wait_for("stalled", times=2)
            wait_until(lambda: all(len(chunks) == 3 for chunks in heard.values()), "three live chunks each")
            replace_worker(cluster)
            assert [state["words"] for state in cluster.results(heard)] == [WORDS, WORDS]
        except BaseException:
            for workflow_id in heard:  # Or the readers would wait for ever.
                cluster.queuety.cancel_workflow(workflow_id)
            raise
    for reader in readers:
        reader.result()

    texts = {key: ["<reset>" if each.reset else each.text for each in heard[key]] for key in heard}
    assert texts == {resumed: WORDS, restarted: [*WORDS[:3], "<reset>", *WORDS]}
    for workflow_id, chunks in heard.items():
        assert [chunk.seq for chunk in chunks] == list(range(1, len(chunks) + 1))
        assert list(cluster.queuety.stream(workflow_id)) == chunks
        assert [entry.existing for entry in ledger.entries("recite", workflow_id)] == [[], WORDS[:3]]


def test_a_kill_in_a_compensation_repeats_only_that_one(cluster):
    trip = cluster.queuety.workflow("trip").compensate_on_failure().on_failure(note)
    for name in ("flight", "hotel", "car"):
        trip = trip.then(book, name).compensate_with(unbook)
    workflow_id = trip.then(decline).dispatch()
    ledger.wait_for("stalled")

    replace_worker(cluster)

    wait_until(lambda: cluster.queuety.workflow_status(workflow_id).cleanup == "done", "the cleanup")
    with pytest.raises(WorkflowFailed, match="declined"):
        cluster.queuety.result(workflow_id)
    car, hotel, hotel_again, flight = ledger.entries("unbook")
    assert [run.booked[-1] for run in (car, hotel, hotel_again, flight)] == [
        "car",
        "hotel",
        "hotel",
        "flight",
    ]
    assert car.key != hotel.key == hotel_again.key != flight.key
    undone = history.entries(cluster, workflow_id, "compensated")
    assert [entry.step for entry in undone] == ["car", "hotel", "flight"]
    assert history.events(cluster, workflow_id)[-2:] == ["compensated", "hook_completed"]
    assert ledger.count() == 6  # Those four, the stall and the hook.
