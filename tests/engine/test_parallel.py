"""`parallel`: branches side by side, and one join."""

from queuety_celery import END, current_step, step
from tests.engine.flow_steps import broken, children, count, mark, mend, retry, settle
from tests.support import ledger


@step
def left(state):
    ledger.record("left", state=state)
    return {"left": 1, "side": "left"}


@step
def right(state):
    ledger.record("right", state=state)
    return {"right": 2, "side": "right"}


@step(backoff=60)
def late(state):
    ledger.record("late", state=state)
    if current_step().attempt == 1:
        raise ConnectionError("not yet")
    return {"late": 3, "side": "late"}


@step
def silent(state):
    pass


@step
def jumps(state):
    ledger.record()
    return {"_next_step": END}


def test_outputs_merge_at_the_join_before_the_next_step(queuety, run):
    run(queuety.workflow("w").parallel([left, silent, right]).then(mark), {"id": 1})

    assert [entry.state for entry in ledger.entries("mark")] == [
        {"id": 1, "left": 1, "right": 2, "side": "right"}
    ]


def test_every_branch_sees_the_state_as_the_group_began_and_merges_as_declared(queuety, run, advance):
    status = run(queuety.workflow("w").parallel([late, right]), {"id": 1})
    assert (status.status, status.state) == ("running", {"id": 1})
    advance(seconds=61)

    assert [entry.state for entry in ledger.entries()] == [{"id": 1}] * 3
    assert settle(queuety, status).state == {"id": 1, "late": 3, "right": 2, "side": "right"}


def test_each_branch_has_its_own_index_and_key(queuety, run):
    run(queuety.workflow("w").parallel([mark, mark, mark], name="group"))

    assert sorted(entry.index for entry in ledger.entries("group")) == [0, 1, 2]
    assert len({entry.key for entry in ledger.entries()}) == 3


def test_a_branch_may_be_a_builder(queuety, run):
    child = queuety.workflow("child").then(count).then(count).then(right)
    status = run(queuety.workflow("w").parallel([child, left]), {"count": 5})

    assert status.state == {"count": 7, "right": 2, "left": 1, "side": "left"}
    assert [each.name for each in children(queuety, status)] == ["child"]


def test_a_child_does_not_undo_a_sibling_with_keys_that_it_only_inherited(queuety, run):
    status = run(queuety.workflow("w").parallel([count, queuety.workflow("child").then(mark)]), {"count": 5})

    assert status.state == {"count": 6, "mark": True}


def test_a_branch_out_of_attempts_fails_the_workflow(queuety, run):
    status = run(queuety.workflow("w").parallel([left, late], name="group", max_attempts=1).then(mark))

    assert (status.status, status.state) == ("failed", {})
    assert (status.error.step, status.error.type) == ("group", "ConnectionError")
    assert (ledger.count("late"), ledger.count("mark")) == (1, 0)


def test_a_branch_cannot_jump(queuety, run):
    status = run(queuety.workflow("w").parallel([jumps]))

    assert (status.status, ledger.count()) == ("failed", 1)
    assert "_next_step" in status.error.message


def test_a_retry_keeps_finished_branches_and_runs_the_rest(queuety, run):
    failed = run(queuety.workflow("w").parallel([left, broken, right]))
    mend()

    assert retry(queuety, failed).state == {"left": 1, "repaired": True, "right": 2, "side": "right"}
    assert (ledger.count("left"), ledger.count("right")) == (1, 1)
    first, second = ledger.entries("broken")
    assert first.key == second.key


def test_a_child_that_finishes_while_its_parent_is_failed_is_kept_for_the_retry(queuety, run, advance):
    failed = run(queuety.workflow("w").parallel([broken, queuety.workflow("child").delay(60).then(count)]))
    advance(seconds=61)
    mend()

    assert retry(queuety, failed).state == {"repaired": True, "count": 1}
    assert ledger.count("count") == 1


def test_one_retry_retries_every_child_that_failed(queuety, run):
    child = queuety.workflow("child").then(broken)
    failed = run(queuety.workflow("w").parallel([child, child, child]))
    mend()

    assert retry(queuety, failed).status == "completed"
    assert len(children(queuety, failed)) == 3
