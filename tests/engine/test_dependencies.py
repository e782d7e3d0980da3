"""Waiting for other workflows."""

import pytest

from queuety_celery import END, WaitMode, step


@step
def research(state):
    return {"notes": state["agent_task"].upper()}


@step
def note(state):
    return {"noted": True}


@pytest.fixture
def publish(queuety):
    return queuety.workflow("publish")


@pytest.fixture
def ids(queuety):
    """Three workflows, each of which completes when approved and fails when rejected."""
    review = queuety.workflow("review").wait_for_approval()
    return [review.dispatch({"n": n, f"only_{n}": True}) for n in range(3)]


@pytest.fixture
def play(queuety, ids):
    """`play("+0 -1 x2")` completes the first, fails the second and cancels the third. `r1` retries."""

    def answering(call):
        return lambda workflow_id: call(workflow_id, question=queuety.workflow_status(workflow_id).question)

    calls = {
        "+": answering(queuety.approve_workflow),
        "-": answering(queuety.reject_workflow),
        "x": queuety.cancel_workflow,
        "r": queuety.retry_workflow,
    }

    def play(moves):
        for sign, index in moves.split():
            calls[sign](ids[int(index)])
            queuety.run_until_idle()

    return play


MODES = [
    ("all", None, "+2 +0 +1", [0, 1, 2]),
    ("all", None, "+0 -1", None),
    ("all", None, "x1", None),
    ("any", None, "-0 +2", [2]),
    ("any", None, "-0 x1 -2", None),
    ("quorum", 2, "+2 -1 +0", [0, 2]),
    ("quorum", 2, "+0 -1 x2", None),
    ("quorum", 2, "-0 r0 -1 +2 +0", [0, 2]),
    ("all_settled", None, "-0 +1 x2", [1]),
    ("all_settled", None, "-0 -1 -2", []),
    ("all_settled", None, "-0 +1 r0 +2 +0", [0, 1, 2]),
]


@pytest.mark.parametrize("already_finished", [False, True])
@pytest.mark.parametrize(("mode", "quorum", "moves", "taken"), MODES)
def test_each_mode_settles_by_its_rule(
    queuety, publish, run, ids, play, mode, quorum, moves, taken, already_finished
):
    waiter = publish.wait_for_workflows(ids, mode, "got", quorum=quorum)
    if already_finished:
        play(moves)
        status = run(waiter)
    else:
        status = run(waiter)
        for move in moves.split():
            assert status.status == "waiting_for_workflows"
            play(move)
            status = queuety.workflow_status(status.workflow_id)

    if taken is None:
        assert (status.status, status.error.type) == ("failed", "DependencyFailed")
    else:
        assert status.state == {"got": {str(ids[n]): queuety.result(ids[n], timeout=0) for n in taken}}


@pytest.mark.parametrize(
    ("mode", "quorum", "outcome"),
    [
        ("all", None, "completed"),
        ("any", None, "failed"),
        ("quorum", 1, "failed"),
        ("all_settled", None, "completed"),
    ],
)
def test_an_empty_list(publish, run, mode, quorum, outcome):
    assert run(publish.wait_for_workflows("ids", mode, quorum=quorum), {"ids": []}).status == outcome


@pytest.mark.parametrize(("mode", "quorum", "taken"), [(WaitMode.ANY, None, [2]), ("quorum", 2, [0, 1, 2])])
def test_any_takes_the_first_to_complete_and_a_quorum_all_so_far(
    publish, run, ids, play, mode, quorum, taken
):
    play("+2 +0 +1")

    status = run(publish.wait_for_workflows(ids, mode, "got", quorum=quorum))

    assert list(status.state["got"]) == [str(ids[n]) for n in taken]


def test_one_workflow_is_stored_whole_and_a_list_of_one_by_id(publish, run, ids, play):
    play("+0")
    waiter = publish.wait_for_workflow(ids[0], "a").wait_for_workflow("id", "b")
    state = {"n": 0, "only_0": True, "approval": {}}

    status = run(waiter.wait_for_workflows("id", result_key="c"), {"id": str(ids[0])})

    assert status.state == {"id": str(ids[0]), "a": state, "b": state, "c": {str(ids[0]): state}}


def test_without_a_result_key_states_merge_in_the_order_listed(queuety, publish, run, ids, play):
    waiting = run(publish.wait_for_workflows([ids[2], ids[0]]))
    play("+0 +2")

    assert queuety.result(waiting.workflow_id, 0) == {"n": 0, "only_0": True, "only_2": True, "approval": {}}


def test_repeated_ids_count_once(publish, run, ids, play):
    play("+0")

    status = run(
        publish.wait_for_workflows("ids", "quorum", quorum=2), {"ids": [ids[0], str(ids[0]), ids[1]]}
    )

    assert (status.status, status.waiting_for) == ("waiting_for_workflows", [str(ids[0]), str(ids[1])])


@pytest.mark.parametrize(
    ("method", "argument", "named"),
    [
        ("wait_for_workflow", 987654321, "987654321"),
        ("wait_for_workflows", "absent", "absent"),
        ("wait_for_workflows", "junk", "junk"),
        ("wait_for_workflow_group", "crew", "crew"),
    ],
)
def test_what_cannot_be_awaited_fails_by_name(publish, run, method, argument, named):
    status = run(getattr(publish, method)(argument), {"junk": [{"id": 1}]})

    assert status.status == "failed"
    assert named in status.error.message


def test_a_workflow_cannot_wait_for_itself(queuety, publish):
    workflow_id = publish.wait_for_input().wait_for_workflow("input.id").dispatch()
    queuety.submit_workflow_input(workflow_id, {"id": workflow_id})
    queuety.run_until_idle()

    assert "itself" in queuety.workflow_status(workflow_id).error.message


def test_dependencies_that_are_no_longer_needed_keep_running(queuety, publish, run, ids, play):
    run(publish.wait_for_workflows(ids, "any"))
    queuety.cancel_workflow(run(publish.wait_for_workflow(ids[2])).workflow_id, cascade=True)
    play("+0")

    assert [queuety.workflow_status(each).status for each in ids[1:]] == ["waiting_for_signal"] * 2


def test_a_failed_waiter_names_the_cause_and_can_be_retried(queuety, publish, run, ids, play):
    workflow_id = run(publish.wait_for_workflow(ids[0])).workflow_id
    play("-0")
    assert f"Workflow {ids[0]} failed" in queuety.workflow_status(workflow_id).error.message

    play("r0")
    queuety.retry_workflow(workflow_id)
    play("+0")

    assert queuety.result(workflow_id, timeout=0)["n"] == 0


@pytest.mark.parametrize(("on_timeout", "outcome"), [(None, "failed"), (END, "completed")])
def test_a_wait_times_out(queuety, publish, run, ids, advance, on_timeout, outcome):
    waiting = run(publish.wait_for_workflows(ids, timeout=60, on_timeout=on_timeout).then(note))
    advance(seconds=61)

    status = queuety.workflow_status(waiting.workflow_id)
    assert (status.status, status.state) == (outcome, {})


def test_a_dependency_takes_effect_on_resume(queuety, publish, run, ids, play, advance):
    workflow_id = run(publish.wait_for_workflow(ids[0], timeout=60)).workflow_id
    queuety.pause_workflow(workflow_id)
    play("+0")
    advance(seconds=61)
    assert queuety.workflow_status(workflow_id).state == {}

    queuety.resume_workflow(workflow_id)
    queuety.run_until_idle()

    assert queuety.result(workflow_id, timeout=0)["n"] == 0


@pytest.mark.parametrize("wait", ["wait_for_agents", "wait_for_agent_group"])
def test_agents_are_awaited_with_no_arguments(queuety, publish, run, wait):
    planner = publish.start_agents("topics", queuety.workflow("agent").then(research))

    state = run(getattr(planner, wait)(), {"topics": ["a", "b"]}).state

    assert [state["agent_results"][str(each)]["notes"] for each in state["agent_workflow_ids"]] == ["A", "B"]


def test_a_group_holds_its_own_members_whatever_is_pruned(queuety, publish, run):
    agent = queuety.workflow("agent").then(research)
    planner = publish.start_agents("ours", agent, group_key="crew").start_agents("theirs", agent).then(note)
    waiter = planner.wait_for_workflow_group("crew", result_key="got").prune_state_after(1)

    state = run(waiter, {"ours": ["a", "b"], "theirs": ["c"]}).state

    assert "agent_workflow_ids" not in state
    assert [each["notes"] for each in state["got"].values()] == ["A", "B"]


def test_an_empty_group_passes(queuety, publish, run):
    planner = publish.start_agents("topics", queuety.workflow("agent").then(research)).wait_for_agent_group()

    assert run(planner, {"topics": []}).state["agent_results"] == {}
