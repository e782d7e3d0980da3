"""Things that happen to a workflow at once. QUEUETY_TEST_ROUNDS sets the rounds; `-s` shows the counts."""

import collections
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from queuety_celery import END, current_step, step
from tests.support import history, ledger
from tests.support.racing import LEFT, RIGHT, run_rounds, wait_at
from tests.support.waiting import wait_until

PATIENCE = 20
# Neither a lease nor the reconciler comes round in time to make up for a lost wake-up.
NO_SAFETY_NET = {"lease_seconds": 3600, "reconcile_seconds": 3600}


@step
def left(state):
    ledger.record("left")
    wait_at(state["line"], LEFT)
    return {"left": True}


@step
def right(state):
    ledger.record("right")
    wait_at(state["line"], RIGHT)
    return {"right": True}


@step
def note(state):
    ledger.record()


@step
def undo(state):
    ledger.record(f"undo {current_step().name}")


@step
def cancelled(state):
    ledger.record("cancelled")


@step
def hold(state, item):
    ledger.record("begins")
    ledger.gate()
    time.sleep(state.get("seconds", 0))
    ledger.record("ends")
    return item


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    cluster = make_module_cluster(**NO_SAFETY_NET)
    cluster.start_worker(concurrency=3)
    return cluster


@pytest.fixture
def flow(cluster):
    return cluster.queuety.workflow("race")


@pytest.fixture
def race(cluster, tmp_path):
    """`race(play, left=, right=)`: `play(round)` says whether the left side won, and the others name that."""

    def race(play, **outcomes):
        wins = run_rounds(tmp_path, play)
        print("\n" + ", ".join(f"{outcomes[side]}: {wins[side]}" for side in (LEFT, RIGHT)))
        assert wins[LEFT], f"No round ended with: {outcomes[LEFT]}"
        assert wins[RIGHT], f"No round ended with: {outcomes[RIGHT]}"
        wait_until(lambda: not cluster.sql("SELECT 1 FROM queuety_jobs"), "the last job to go")
        runs = collections.Counter((entry.workflow_id, entry.label) for entry in ledger.entries())
        assert [run for run, times in runs.items() if times > 1] == []

    return race


def result(cluster, workflow_id):
    return cluster.queuety.result(workflow_id, timeout=PATIENCE)


def soon(condition, what):
    return wait_until(condition, what, timeout=PATIENCE, interval=0.005)


def came_first(cluster, workflow_id, event, other):
    events = history.events(cluster, workflow_id)
    return events.index(event) < events.index(other)


def test_a_dependency_finishes_as_its_waiter_registers(cluster, flow, race):
    def play(turn):
        dependency = flow.then(left).dispatch({"line": turn.line})
        waiting = flow.then(right).wait_for_workflow("dependency", "awaited").then(note)
        waiter = waiting.dispatch({"line": turn.line, "dependency": dependency})
        turn.release(LEFT, RIGHT)

        assert result(cluster, waiter)["awaited"] == {"line": turn.line, "left": True}
        assert ledger.labels(waiter) == ["right", "note"]
        return "waiting" not in history.events(cluster, waiter)

    race(play, left="the dependency had finished", right="the waiter was woken")


def test_a_signal_arrives_as_its_wait_opens(cluster, flow, race):
    def play(turn):
        workflow_id = flow.then(left).wait_for_signal("go").then(note).dispatch({"line": turn.line})
        turn.join()
        cluster.queuety.signal(workflow_id, "go", {"number": workflow_id})

        assert result(cluster, workflow_id)["go"] == {"number": workflow_id}
        assert ledger.labels(workflow_id) == ["left", "note"]
        return "waiting" in history.events(cluster, workflow_id)

    race(play, left="the wait was woken", right="the signal was there")


def test_a_signal_arrives_as_its_wait_times_out(cluster, flow, race):
    # The second wait shows that a signal which came too late for the first is still kept.
    waits = (
        flow.wait_for_signal("go", "in_time", timeout=0.05, on_timeout="late")
        .then(note, "in_time")
        .goto(END)
        .wait_for_signal("go", "too_late", name="late")
        .then(note, "too_late")
    )

    def play(turn):
        workflow_id = waits.dispatch()
        opened = soon(lambda: history.entries(cluster, workflow_id, "waiting"), "the wait to open")
        due = opened[0].details["until"].timestamp()
        time.sleep(max(due - turn.handicap - time.time(), 0))
        sent_at = time.time()
        cluster.queuety.signal(workflow_id, "go", {"number": workflow_id})

        [(outcome, data)] = result(cluster, workflow_id).items()
        assert data == {"number": workflow_id}
        assert ledger.labels(workflow_id) == [outcome]
        [stored] = history.entries(cluster, workflow_id, "signal")
        assert sent_at < due if outcome == "in_time" else stored.at.timestamp() >= due
        return outcome == "too_late"

    race(play, left="timed out", right="the signal won")


def test_the_last_two_branches_finish_together(cluster, flow, race):
    def play(turn):
        workflow_id = flow.parallel([left, right]).then(note).dispatch({"line": turn.line})
        turn.release(LEFT, RIGHT)

        assert result(cluster, workflow_id) == {"line": turn.line, "left": True, "right": True}
        assert ledger.labels(workflow_id)[2:] == ["note"]
        first, _last = history.entries(cluster, workflow_id, "item_completed")
        return first.index == 0

    race(play, left="the second branch joined", right="the first branch joined")


def wait_until_idle(cluster, workflow_id):
    busy = "SELECT 1 FROM queuety_jobs WHERE workflow_id = %s AND phase <> 'parked'"
    soon(lambda: not cluster.sql(busy, [workflow_id]), "the workflow to come to rest")


def test_a_pause_meets_a_finishing_step(cluster, flow, race):
    def play(turn):
        workflow_id = flow.then(left).then(note).wait_for_signal("end").dispatch({"line": turn.line})
        turn.join()
        cluster.queuety.pause_workflow(workflow_id)

        wait_until_idle(cluster, workflow_id)
        status = cluster.queuety.workflow_status(workflow_id)
        assert (status.status, status.state["left"]) == ("paused", True)
        finished_first = came_first(cluster, workflow_id, "step_completed", "paused")
        assert finished_first or ledger.labels(workflow_id) == ["left"]

        cluster.queuety.signal(workflow_id, "end")
        cluster.queuety.resume_workflow(workflow_id)
        result(cluster, workflow_id)
        assert ledger.labels(workflow_id) == ["left", "note"]
        return finished_first

    race(play, left="finished, then paused", right="paused, then finished")


def test_a_resume_meets_a_finishing_step(cluster, flow, race):
    def play(turn):
        workflow_id = flow.then(left).then(note).dispatch({"line": turn.line})
        turn.wait_for(LEFT)
        cluster.queuety.pause_workflow(workflow_id)
        turn.join()
        cluster.queuety.resume_workflow(workflow_id)

        assert result(cluster, workflow_id) == {"line": turn.line, "left": True}
        assert ledger.labels(workflow_id) == ["left", "note"]
        return came_first(cluster, workflow_id, "step_completed", "resumed")

    race(play, left="finished, then resumed", right="resumed, then finished")


def test_a_cancel_meets_a_finishing_step(cluster, flow, race):
    saga = flow.then(left).compensate_with(undo).then(note).compensate_with(undo)
    saga = saga.wait_for_signal("never").on_cancel(cancelled)

    def play(turn):
        workflow_id = saga.dispatch({"line": turn.line})
        turn.join()
        cluster.queuety.cancel_workflow(workflow_id)

        soon(lambda: cluster.queuety.workflow_status(workflow_id).cleanup == "done", "the cleanup")
        assert cluster.queuety.workflow_status(workflow_id).status == "cancelled"
        finished_first = came_first(cluster, workflow_id, "step_completed", "cancelled")
        allowed = [["left", "undo left", "cancelled"]]
        if finished_first:
            allowed.append(["left", "note", "undo note", "undo left", "cancelled"])
        assert ledger.labels(workflow_id) in allowed
        return finished_first

    race(play, left="finished, then cancelled", right="cancelled, then finished")


def test_two_dispatches_share_one_key(cluster, flow, race):
    def dispatch(line, side):
        builder = flow.version(side).then(note)  # The version tells whose dispatch it was.
        wait_at(line, side)
        return builder.dispatch({"line": line}, idempotency_key=line)

    def play(turn):
        with ThreadPoolExecutor() as pool:
            calls = [pool.submit(dispatch, turn.line, side) for side in (LEFT, RIGHT)]
            turn.release(LEFT, RIGHT)
        [workflow_id] = {call.result() for call in calls}

        assert result(cluster, workflow_id) == {"line": turn.line}
        assert cluster.queuety.list_workflows(limit=1)[0].workflow_id == workflow_id
        assert len(cluster.queuety.list_workflows(idempotency_key=turn.line)) == 1
        assert ledger.labels(workflow_id) == ["note"]
        return cluster.queuety.workflow_status(workflow_id).definition_version == LEFT

    race(play, left="the first caller started it", right="the second caller started it")


def with_fourteen_slots(cluster):
    """That is several windows of items, on two workers of unequal size."""
    workers = [
        cluster.start_worker(pool="threads", concurrency=12, wait=False),
        cluster.start_worker(pool="prefork", concurrency=2, wait=False),
    ]
    for worker in workers:
        worker.wait_until_ready(lambda worker=worker: " ready." in worker.log)
    return cluster


@pytest.fixture(scope="module")
def wide_cluster(make_module_cluster):
    # Under a limit there are no spare hints. Only the reconciler frees one that a full worker has prefetched.
    return with_fourteen_slots(make_module_cluster(lease_seconds=3600))


def most_at_once():
    running = peak = 0
    for label in ledger.labels():
        running += 1 if label == "begins" else -1
        peak = max(peak, running)
    return peak


def test_slow_items_fill_every_idle_slot(make_cluster):
    cluster, items = with_fourteen_slots(make_cluster(**NO_SAFETY_NET)), list(range(100))
    workflow_id = cluster.queuety.workflow("wide").for_each("items", hold).dispatch({"items": items})

    ledger.wait_for("begins", times=14, timeout=PATIENCE)
    ledger.open_gate()

    assert [each["output"] for each in result(cluster, workflow_id)["hold_results"]["results"]] == items
    assert sorted(entry.index for entry in ledger.entries("begins")) == items


@pytest.mark.parametrize("concurrency", [1, 3, 7])
def test_concurrency_is_reached_and_never_exceeded(wide_cluster, concurrency):
    items = list(range(10 * concurrency))
    limited = wide_cluster.queuety.workflow("narrow").for_each("items", hold, concurrency=concurrency)
    workflow_id = limited.dispatch({"items": items, "seconds": 0.03})

    ledger.wait_for("begins", times=concurrency, timeout=PATIENCE)
    ledger.open_gate()

    assert result(wide_cluster, workflow_id)["hold_results"]["succeeded"] == len(items)
    assert most_at_once() == concurrency
    assert sorted(entry.index for entry in ledger.entries("begins")) == items
