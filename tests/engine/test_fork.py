"""Forks: new workflows that go on from a step of another."""

import pytest

from queuety_celery import END, InvalidArgument, QueuetyError
from tests.engine.history_steps import broken, count, flaky, jump, undo
from tests.support import ledger


@pytest.fixture
def fork(make_queuety):
    """From a client that has never seen the definition, as the command line has not."""

    def fork(original, at_step, **options):
        other = make_queuety()
        workflow_id = other.fork_workflow(original.workflow_id, at_step, **options)
        other.run_until_idle()
        return other.workflow_status(workflow_id)

    return fork


def test_it_goes_on_with_new_keys_and_leaves_the_original_alone(queuety, run, fork):
    original = run(queuety.workflow("w").then(count, "a").then(count, "b").idempotency_key("k"), {"x": 1})
    before = queuety.export_workflow(original.workflow_id)

    forked = fork(original, "a", state={"n": 10})

    assert (forked.status, forked.state) == ("completed", {"x": 1, "n": 11, "enough": True})
    assert (forked.forked_from, forked.idempotency_key) == (original.workflow_id, None)
    assert forked.definition_hash == original.definition_hash
    assert len({entry.key for entry in ledger.entries()}) == ledger.count() == 3
    assert queuety.export_workflow(original.workflow_id) == before
    assert fork(forked, "b").state == forked.state


def test_it_compensates_only_its_own_steps(queuety, run, fork):
    builder = queuety.workflow("w").compensate_on_failure()
    original = run(
        builder.then(count, "a").compensate_with(undo).then(count).compensate_with(undo).then(broken)
    )

    forked = fork(original, "a", state={"n": 10})

    assert forked.cleanup == "done"
    assert [entry.seen for entry in ledger.entries("undo", forked.workflow_id)] == [11]


@pytest.mark.parametrize("target", ["flaky", END])
def test_it_follows_the_jump_that_the_step_made(queuety, run, fork, target):
    original = run(queuety.workflow("w").then(jump).then(broken).then(flaky), {"to": target})
    forked = fork(original, "jump")
    assert (forked.status, forked.state) == ("completed", original.state)


def test_it_keeps_groups_literal_ids_and_child_definitions(queuety, run, fork):
    child = queuety.workflow("child").then(count)
    other = run(child).workflow_id
    builder = queuety.workflow("w").start_workflows("items", child, name="start", group_key="g")
    builder = (
        builder.wait_for_workflow_group("g", result_key="all").wait_for_workflow(other).run_workflow(child)
    )
    original = run(builder, {"items": [1, 2]})

    forked = fork(original, "start")

    assert (forked.status, forked.state) == ("completed", original.state)


def test_a_fork_of_a_child_has_no_parent(queuety, run, fork):
    parent = run(queuety.workflow("w").run_workflow(queuety.workflow("child").then(count).then(flaky)))
    forked = fork(queuety.list_workflows(parent=parent.workflow_id)[0], "count")
    assert (forked.status, forked.parent_workflow_id) == ("completed", None)


def test_pruning_keeps_the_payload_and_the_changes(queuety, run, fork):
    original = run(queuety.workflow("w").prune_state_after(1).then(count).then(flaky), {"x": 1})
    assert fork(original, "count", state={"y": 2}).state == {"x": 1, "y": 2, "mended": True}


def test_a_bad_fork_starts_nothing(queuety, run, fork):
    original = run(queuety.workflow("w").then(count).then(broken))
    with pytest.raises(InvalidArgument, match="has not completed"):
        fork(original, "broken")
    for state in ({"_next_step": "count"}, {"x": object()}, [1]):
        with pytest.raises(QueuetyError, match="state"):
            fork(original, "count", state=state)
    assert len(queuety.list_workflows()) == 1
