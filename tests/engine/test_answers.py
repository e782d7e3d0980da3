"""Approvals, decisions and input."""

import pytest

from queuety_celery import InvalidTransition, WorkflowFailed, step


@step
def draft(state):
    return {"drafts": state.get("drafts", 0) + 1}


@pytest.fixture
def article(queuety):
    return queuety.workflow("article").then(draft)


@pytest.fixture
def result(queuety):
    def result(workflow_id):
        queuety.run_until_idle()
        return queuety.result(workflow_id, timeout=0)

    return result


@pytest.fixture
def question(queuety):
    """The id of the question at which the workflow comes to rest."""

    def question(workflow_id):
        queuety.run_until_idle()
        return queuety.workflow_status(workflow_id).question

    return question


@pytest.mark.parametrize(
    ("call", "name"),
    [("approve_workflow", "approved"), ("reject_workflow", "rejected"), ("submit_workflow_input", "input")],
)
def test_each_answer_is_a_signal(queuety, article, run, result, call, name):
    workflow_id = run(article.wait_for_signal(name)).workflow_id
    getattr(queuety, call)(workflow_id, {"by": 7})

    assert result(workflow_id)[name] == {"by": 7}


def test_an_approval_and_an_input_store_their_data(queuety, article, run, result, question):
    workflow_id = run(article.wait_for_approval().wait_for_input()).workflow_id
    queuety.approve_workflow(workflow_id, {"by": 7})
    queuety.submit_workflow_input(workflow_id, {"title": "T"}, question=question(workflow_id))

    assert result(workflow_id) == {"drafts": 1, "approval": {"by": 7}, "input": {"title": "T"}}


@pytest.mark.parametrize(
    ("call", "outcome"), [("approve_workflow", "approved"), ("reject_workflow", "rejected")]
)
def test_a_decision_stores_its_outcome(queuety, article, run, result, call, outcome):
    workflow_id = run(article.wait_for_decision()).workflow_id
    getattr(queuety, call)(workflow_id, {"by": 7})

    assert result(workflow_id)["decision"] == {"outcome": outcome, "signal": outcome, "data": {"by": 7}}


def test_a_rejection_fails_an_approval_and_a_retry_asks_again(queuety, article, run, result, question):
    workflow_id = run(article.wait_for_approval()).workflow_id
    queuety.reject_workflow(workflow_id, {"why": "too long"})
    with pytest.raises(WorkflowFailed, match="too long"):
        result(workflow_id)
    with pytest.raises(InvalidTransition, match="failed"):
        queuety.approve_workflow(workflow_id)

    queuety.retry_workflow(workflow_id)
    queuety.approve_workflow(workflow_id, question=question(workflow_id))

    assert result(workflow_id)["approval"] == {}


def test_a_decision_in_a_loop_needs_an_answer_on_each_pass(queuety, article, run, result, question):
    loop = article.wait_for_decision().repeat_until("draft", "decision.outcome", "approved")
    workflow_id = run(loop).workflow_id
    for _ in range(2):
        queuety.reject_workflow(workflow_id, question=question(workflow_id))
    queuety.approve_workflow(workflow_id, question=question(workflow_id))

    assert result(workflow_id)["drafts"] == 3


@pytest.mark.parametrize("second", ["approve_workflow", "reject_workflow"])
def test_a_double_click_answers_once(queuety, article, run, second):
    workflow_id = run(article.wait_for_decision("a").wait_for_decision("b")).workflow_id
    queuety.approve_workflow(workflow_id)

    with pytest.raises(InvalidTransition, match="already"):
        getattr(queuety, second)(workflow_id)
    queuety.run_until_idle()
    assert queuety.workflow_status(workflow_id).current_step == 2


def test_a_late_second_click_cannot_approve_a_draft_that_nobody_has_seen(queuety, article, run):
    workflow_id = run(article.wait_for_approval("a").delay(60).wait_for_approval("b", name="b")).workflow_id
    queuety.approve_workflow(workflow_id)
    queuety.run_until_idle()

    with pytest.raises(InvalidTransition, match="already approved at"):
        queuety.approve_workflow(workflow_id)
    with pytest.raises(InvalidTransition, match="not reached"):
        queuety.approve_workflow(workflow_id, step="b")


def test_only_the_first_answer_may_come_early(queuety, article, result):
    workflow_id = article.wait_for_approval().dispatch()
    queuety.approve_workflow(workflow_id, {"click": 1})

    with pytest.raises(InvalidTransition):
        queuety.approve_workflow(workflow_id, {"click": 2})
    assert result(workflow_id)["approval"] == {"click": 1}


def test_an_answer_goes_only_to_the_step_that_it_names(queuety, article, run, result):
    two = article.wait_for_approval("a", name="editor").wait_for_approval("b", name="legal")
    workflow_id = run(two).workflow_id
    queuety.approve_workflow(workflow_id, {"by": "legal"}, step="legal")
    queuety.run_until_idle()
    assert queuety.workflow_status(workflow_id).current_step_name == "editor"

    queuety.approve_workflow(workflow_id, {"by": "editor"}, step="editor")

    assert result(workflow_id) == {"drafts": 1, "a": {"by": "editor"}, "b": {"by": "legal"}}


@pytest.mark.parametrize("named", ["editor", "draft", "nowhere"])
def test_an_answer_for_a_step_that_is_not_asking_is_refused(queuety, article, run, named):
    workflow_id = run(article.wait_for_approval("a", name="editor").wait_for_approval("b")).workflow_id
    queuety.approve_workflow(workflow_id)
    queuety.run_until_idle()

    with pytest.raises(InvalidTransition, match=named):
        queuety.approve_workflow(workflow_id, step=named)


def test_an_answer_that_no_step_asks_for_is_refused(queuety, article, run):
    with pytest.raises(InvalidTransition, match="waiting_for_signal"):
        queuety.approve_workflow(run(article.wait_for_input()).workflow_id)


def test_an_answer_after_the_time_out_is_refused(queuety, article, run, advance):
    workflow_id = run(article.wait_for_approval(timeout=60)).workflow_id
    queuety.pause_workflow(workflow_id)
    advance(seconds=61)

    with pytest.raises(InvalidTransition, match="timed out"):
        queuety.approve_workflow(workflow_id)


def test_an_answer_repeated_with_its_key_does_nothing(queuety, article, run):
    workflow_id = run(article.wait_for_approval("a").wait_for_approval("b")).workflow_id
    for _ in range(2):
        queuety.approve_workflow(workflow_id, idempotency_key="click")
        queuety.run_until_idle()

    assert queuety.workflow_status(workflow_id).state == {"drafts": 1, "a": {}}
