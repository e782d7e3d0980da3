"""Outlines: how each step stands, and what can be done next."""

from tests.engine.history_steps import broken, count, jump, undo


def standing(queuety, workflow_id):
    outline = queuety.workflow_outline(workflow_id)
    return [step.status for step in outline.steps], set(outline.actions)


def test_a_definition_shows_its_jumps_compensations_and_children(queuety):
    builder = queuety.workflow("w").then(count).compensate_with(undo).repeat_until("count", "enough")
    outline = builder.run_workflow(queuety.workflow("child").then(count)).goto("count").outline()

    first, loop, child, goto = outline.steps
    assert (outline.name, outline.workflow, outline.actions) == ("w", None, ())
    assert (first.name, first.compensation, first.status) == ("count", "undo", "pending")
    assert [target for _, target in loop.jumps + goto.jumps] == ["count", "count"]
    assert (loop.falls_through, goto.falls_through) == (True, False)
    assert [each.name for each in child.children] == ["child"]


def test_it_follows_a_workflow_through_its_life(queuety):
    workflow_id = (
        queuety.workflow("w").then(count).compensate_with(undo).wait_for_approval().then(broken).dispatch()
    )

    def after(call):
        call(workflow_id)
        queuety.run_until_idle()
        return standing(queuety, workflow_id)

    assert standing(queuety, workflow_id) == (
        ["running", "pending", "pending"],
        {"pause", "cancel", "signal"},
    )
    assert after(queuety.pause_workflow) == (["paused", "pending", "pending"], {"resume", "cancel", "signal"})
    assert after(queuety.resume_workflow) == (
        ["done", "waiting", "pending"],
        {"pause", "cancel", "signal", "approve", "reject"},
    )
    queuety.approve_workflow(workflow_id)
    assert standing(queuety, workflow_id)[1] == {"pause", "cancel", "signal"}
    queuety.run_until_idle()
    assert standing(queuety, workflow_id) == (["done", "done", "failed"], {"retry", "cancel", "signal"})
    assert after(queuety.cancel_workflow) == (["compensated", "done", "cancelled"], set())


def test_it_counts_passes_and_marks_what_was_skipped(queuety, run):
    builder = queuety.workflow("w").then(jump).then(broken).then(count).repeat_until("count", "enough")
    steps = queuety.workflow_outline(run(builder, {"to": "count"}).workflow_id).steps
    assert [(step.status, step.passes) for step in steps] == [
        ("done", 1),
        ("skipped", 0),
        ("done", 3),
        ("done", 3),
    ]


def test_a_compensated_workflow_offers_a_retry_only_for_a_failed_cleanup(queuety, run):
    saga = queuety.workflow("w").compensate_on_failure().then(count)
    for compensation, offered in ((undo, False), (broken, True)):
        status = run(saga.compensate_with(compensation).then(broken))
        assert ("retry" in standing(queuety, status.workflow_id)[1]) == offered
