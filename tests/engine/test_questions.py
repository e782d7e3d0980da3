"""An answer belongs to one question, by whichever way it could reach another."""

import asyncio
from datetime import UTC, datetime

import pytest
from celery import Celery

from queuety_celery import IdempotencyConflict, InvalidArgument, InvalidTransition, step
from tests.support import ledger

CALLS = ["ls", "drop database", "exit"]
WAITS = {
    "approved": ("wait_for_approval", "approve_workflow", "already approved at"),
    "rejected": ("wait_for_decision", "reject_workflow", "already rejected at"),
    "input": ("wait_for_input", "submit_workflow_input", "already answered at"),
}
mysql_only = pytest.mark.parametrize("backend", ["mysql"], indirect=True)


@step
def propose(state):
    return {"call": CALLS[state.get("calls", 0)], "calls": state.get("calls", 0) + 1}


@step
def execute(state):
    ledger.record(state["call"])


@pytest.fixture
def flow(queuety):
    return queuety.workflow("agent")


@pytest.fixture
def agent(flow):
    """An agent that asks before each tool call."""

    def agent(wait="wait_for_approval", *arguments, **options):
        asking = getattr(flow.then(propose), wait)(*arguments, name="ask", **options)
        return asking.then(execute).repeat_until("propose", "call", "exit")

    return agent


@pytest.fixture
def settle(queuety):
    def settle(workflow_id):
        queuety.run_until_idle()
        return queuety.workflow_status(workflow_id)

    return settle


def refusal(call, *arguments, **options):
    with pytest.raises(InvalidTransition) as raised:
        call(*arguments, **options)
    return str(raised.value)


@pytest.mark.parametrize("named", [{"step": "ask"}, {}])
def test_a_second_approval_of_ls_does_not_approve_drop_database(queuety, agent, run, settle, named):
    workflow_id = run(agent()).workflow_id
    queuety.approve_workflow(workflow_id, **named)
    assert settle(workflow_id).state["call"] == "drop database"

    why = refusal(queuety.approve_workflow, workflow_id, **named)

    assert settle(workflow_id).question in why
    assert "question=" in why
    assert ledger.labels() == ["ls"]


@pytest.mark.parametrize(("wait", "call", "already"), WAITS.values())
def test_each_pass_has_its_own_question_and_a_stale_answer_is_told_so(
    queuety, agent, run, settle, wait, call, already
):
    status, answer, asked = run(agent(wait)), getattr(queuety, call), []
    while question := status.question:
        asked.append(question)
        answer(status.workflow_id, question=question)
        assert queuety.workflow_status(status.workflow_id).question is None
        assert already in refusal(answer, status.workflow_id, question=question)
        status = settle(status.workflow_id)
        assert already in refusal(answer, status.workflow_id, question=question)
        assert ledger.labels() == CALLS[: len(asked)]

    assert (status.status, len(set(asked))) == ("completed", 3)
    answers = [each for each in queuety.workflow_timeline(status.workflow_id) if each.event == "signal"]
    assert [(each.step, each.details["question"]) for each in answers] == [("ask", each) for each in asked]


def test_a_stale_answer_is_told_what_was_answered_and_when(queuety, agent, run, advance):
    status = run(agent("wait_for_decision"))
    workflow_id, first = status.workflow_id, status.question
    queuety.reject_workflow(workflow_id, question=first)
    advance(days=1)
    second = queuety.workflow_status(workflow_id).question
    queuety.approve_workflow(workflow_id, question=second)
    advance(days=1)

    sent = [each.at for each in queuety.workflow_timeline(workflow_id) if each.event == "signal"]
    for question, outcome, at in zip((first, second), ("rejected", "approved"), sent, strict=True):
        why = refusal(queuety.approve_workflow, workflow_id, question=question)
        assert f"already {outcome} at {at:%Y-%m-%d %H:%M:%S} UTC" in why


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(("call", "outcome"), [("approve", "approved"), ("reject", "rejected")])
def test_a_second_click_after_the_end_is_told_so_too(queuety, flow, settle, early, call, outcome):
    workflow_id = flow.wait_for_approval().dispatch()
    if not early:
        settle(workflow_id)
    getattr(queuety, f"{call}_workflow")(workflow_id)
    assert settle(workflow_id).settled

    why = refusal(queuety.approve_workflow, workflow_id)
    assert f"already {outcome} at {datetime.now(UTC):%Y}-" in why


@pytest.mark.parametrize("early", [False, True])
def test_the_second_of_two_waits_in_a_row_must_be_named(queuety, flow, settle, early):
    workflow_id = flow.wait_for_approval("a").wait_for_approval("b", name="legal").dispatch()
    if not early:
        settle(workflow_id)
    queuety.approve_workflow(workflow_id)
    question = settle(workflow_id).question

    assert question in refusal(queuety.approve_workflow, workflow_id)
    queuety.approve_workflow(workflow_id, step="legal")
    assert settle(workflow_id).status == "completed"


def test_a_question_that_timed_out_counts(queuety, agent, run, advance, settle):
    first = run(agent(timeout=60, on_timeout="propose"))
    advance(seconds=61)

    assert "2 questions" in refusal(queuety.approve_workflow, first.workflow_id, step="ask")
    assert "timed out at" in refusal(queuety.approve_workflow, first.workflow_id, question=first.question)
    assert (settle(first.workflow_id).state["call"], ledger.labels()) == ("drop database", [])


def test_an_answer_that_missed_its_question_is_not_an_early_one_for_the_next(queuety, flow, run, advance):
    escalating = flow.wait_for_approval("a", timeout=60, on_timeout="pause").delay(600, name="pause")
    workflow_id = run(escalating.wait_for_approval("b")).workflow_id
    advance(seconds=61)

    assert "timed out at" in refusal(queuety.approve_workflow, workflow_id)


@pytest.mark.parametrize("fate", ["already rejected at", "timed out at"])
def test_a_retry_asks_a_new_question(queuety, flow, run, advance, settle, fate):
    first = run(flow.wait_for_approval(name="ask", timeout=60))
    workflow_id = first.workflow_id
    if "rejected" in fate:
        queuety.reject_workflow(workflow_id)
    advance(seconds=61)
    assert settle(workflow_id).question is None
    queuety.retry_workflow(workflow_id)

    assert "2 questions" in refusal(queuety.approve_workflow, workflow_id, step="ask")
    assert fate in refusal(queuety.approve_workflow, workflow_id, question=first.question)
    queuety.approve_workflow(workflow_id, question=settle(workflow_id).question)
    assert settle(workflow_id).status == "completed"


def test_an_answer_to_a_question_that_then_failed_does_not_answer_the_retry(
    queuety, flow, run, advance, settle
):
    workflow_id = run(flow.wait_for_approval().must_complete_within(60)).workflow_id
    queuety.pause_workflow(workflow_id)
    queuety.approve_workflow(workflow_id)
    advance(seconds=61)
    assert settle(workflow_id).status == "failed"

    queuety.retry_workflow(workflow_id)

    assert settle(workflow_id).status == "waiting_for_signal"


@pytest.mark.parametrize(("early", "named"), [(False, {}), (True, {}), (True, {"step": "ask"})])
def test_an_answer_to_a_question_that_then_timed_out_does_not_answer_the_next(
    queuety, agent, advance, settle, early, named
):
    both = agent("wait_for_signals", ["approved", "paid"], timeout=60, on_timeout="propose")
    workflow_id = both.dispatch()
    if not early:
        settle(workflow_id)
    queuety.approve_workflow(workflow_id, **named)
    assert settle(workflow_id).wait_details["matched"] == ["approved"]
    advance(seconds=61)
    queuety.signal(workflow_id, "paid")

    assert (settle(workflow_id).wait_details["remaining"], ledger.labels()) == (["approved"], [])


def test_a_question_that_was_cancelled_says_so(queuety, agent, run):
    status = run(agent())
    queuety.cancel_workflow(status.workflow_id)

    assert queuety.workflow_status(status.workflow_id).question is None
    why = refusal(queuety.approve_workflow, status.workflow_id, question=status.question)
    assert "when the workflow was cancelled" in why


def test_an_early_answer_waits_for_the_first_question_that_takes_it(queuety, flow, settle):
    workflow_id = flow.wait_for_input().wait_for_approval("a").wait_for_approval("b").dispatch()
    queuety.approve_workflow(workflow_id, "early")
    queuety.submit_workflow_input(workflow_id, "text", question=settle(workflow_id).question)

    assert settle(workflow_id).state == {"input": "text", "a": "early"}


def test_the_question_of_another_workflow_or_of_a_forks_original_is_refused(queuety, agent, run, settle):
    original, twin = run(agent()), run(agent())
    fork = settle(queuety.fork_workflow(original.workflow_id, "propose"))

    for other in twin, fork:
        why = refusal(queuety.approve_workflow, other.workflow_id, question=original.question)
        assert f"not asking the question {original.question!r}" in why
    queuety.approve_workflow(fork.workflow_id)
    assert (settle(original.workflow_id).question, ledger.labels()) == (original.question, ["ls"])


def test_an_answer_must_suit_the_question_that_it_names(queuety, flow, run):
    status = run(flow.wait_for_input().wait_for_approval(name="legal"))
    workflow_id, question = status.workflow_id, status.question

    assert "does not wait for that" in refusal(queuety.approve_workflow, workflow_id, question=question)
    assert "'legal'" in refusal(queuety.submit_workflow_input, workflow_id, question=question, step="legal")
    assert "not asking" in refusal(queuety.submit_workflow_input, workflow_id, question="é%'\"")
    for bad in "", 1:
        with pytest.raises(InvalidArgument, match="question"):
            queuety.submit_workflow_input(workflow_id, question=bad)


def test_a_key_cannot_pass_for_the_answer_to_the_next_question(queuety, agent, run, settle):
    first = run(agent())
    for _ in range(2):
        queuety.approve_workflow(first.workflow_id, question=first.question, idempotency_key="click")
        second = settle(first.workflow_id)

    with pytest.raises(IdempotencyConflict):
        queuety.approve_workflow(first.workflow_id, question=second.question, idempotency_key="click")
    assert ledger.labels() == ["ls"]


@pytest.mark.parametrize("name", WAITS)
def test_a_plain_signal_with_an_answers_name_is_an_answer(queuety, agent, run, settle, name):
    wait, _, already = WAITS[name]
    workflow_id = run(agent(wait)).workflow_id
    queuety.signal(workflow_id, name)
    assert already in refusal(queuety.signal, workflow_id, name)
    question = settle(workflow_id).question
    assert question in refusal(queuety.signal, workflow_id, name)
    assert ledger.labels() == ["ls"]

    queuety.signal(workflow_id, name, question=question)
    assert settle(workflow_id).state["call"] == "exit"


@pytest.mark.parametrize("name", WAITS)
def test_signals_of_those_names_still_queue_up_for_wait_for_signal(queuety, agent, settle, name):
    workflow_id = agent("wait_for_signal", name).dispatch()
    for _ in CALLS:
        queuety.signal(workflow_id, name)

    assert settle(workflow_id).status == "completed"


def test_an_answer_may_share_the_transaction_of_the_dispatch(queuety, agent, sql_engine, settle):
    queuety.migrate()
    with sql_engine.begin() as connection:
        workflow_id = agent().dispatch(connection=connection)
        queuety.signal(workflow_id, "approved", connection=connection)
        assert "not reached" in refusal(queuety.signal, workflow_id, "approved", connection=connection)

    assert (settle(workflow_id).state["call"], ledger.labels()) == ("drop database", ["ls"])


@mysql_only
@pytest.mark.parametrize("early", [False, True])
def test_an_answer_that_commits_after_its_question_has_closed_reaches_no_other(
    queuety, agent, sql_engine, settle, early
):
    workflow_id = agent().dispatch()
    if not early:
        settle(workflow_id)
    with sql_engine.begin() as connection:
        queuety.signal(workflow_id, "approved", connection=connection)
        queuety.approve_workflow(workflow_id)
        settle(workflow_id)

    assert (settle(workflow_id).state["call"], ledger.labels()) == ("drop database", ["ls"])


def test_an_early_answer_from_a_callers_transaction_is_the_first_answer(queuety, flow, sql_engine, settle):
    workflow_id = flow.wait_for_decision().dispatch()
    with sql_engine.begin() as connection:
        queuety.signal(workflow_id, "approved", connection=connection)

    assert "not reached" in refusal(queuety.reject_workflow, workflow_id)
    assert settle(workflow_id).state["decision"]["outcome"] == "approved"


@mysql_only
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(("call", "outcome"), [("reject", "rejected"), ("approve", "approved")])
def test_an_answer_that_was_accepted_is_not_overruled_by_one_that_commits_later(
    queuety, flow, sql_engine, settle, early, call, outcome
):
    workflow_id = flow.wait_for_decision().dispatch()
    if not early:
        settle(workflow_id)
    with sql_engine.begin() as connection:
        queuety.signal(workflow_id, "approved", "late", connection=connection)
        getattr(queuety, f"{call}_workflow")(workflow_id, "in time")

    assert settle(workflow_id).state["decision"] == {"outcome": outcome, "signal": outcome, "data": "in time"}


def test_a_signal_that_only_an_approval_could_still_take_is_not_lost_in_silence(queuety, flow, settle):
    workflow_id = flow.wait_for_signal("approved").delay(600).wait_for_approval().dispatch()
    queuety.signal(workflow_id, "approved")
    settle(workflow_id)

    assert "already approved at" in refusal(queuety.signal, workflow_id, "approved")


def test_aio_and_the_signal_task_take_the_question(make_queuety, agent, run, settle):
    web = make_queuety(Celery(broker="memory://", set_as_current=False))
    status = run(agent())
    asyncio.run(web.aio.approve_workflow(status.workflow_id, question=status.question))
    web.app.tasks["queuety.signal"](
        status.workflow_id, "approved", question=settle(status.workflow_id).question
    )

    assert settle(status.workflow_id).state["call"] == "exit"
