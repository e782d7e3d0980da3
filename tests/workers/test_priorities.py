"""Priority covers the engine's own jobs: an urgent workflow is not held up between its handlers."""

from queuety_celery import step
from tests.support import ledger
from tests.support.waiting import wait_until

BACKLOG = 1_500


@step
def routine(state):
    ledger.record("routine")


@step
def hold(state):
    ledger.record("hold")
    ledger.gate()


@step
def rush(state):
    ledger.record("rush", case=state["case"])


@step(priority="urgent")
def rush_by_decorator(state):
    rush(state)


def test_an_urgent_workflow_overtakes_a_backlog_wherever_it_stands(cluster):
    queuety = cluster.queuety
    plain, urgent = queuety.workflow("w"), queuety.workflow("w").with_priority("urgent")
    waiting = {
        "signal": urgent.wait_for_signal("go").then(rush),
        "delay": urgent.wait_for_signal("go").delay(0.001).then(rush),
        "option": plain.wait_for_signal("go").then(rush, priority="urgent"),
        "decorator": plain.wait_for_signal("go").delay(0.001).then(rush_by_decorator),
    }
    fresh = {
        "parallel": urgent.parallel([rush]),
        "child": urgent.run_workflow(plain.then(rush)),
        "after a child": plain.run_workflow(urgent.delay(0)).then(rush_by_decorator),
    }
    cluster.start_worker(concurrency=1)
    ids = [workflow.dispatch({"case": case}) for case, workflow in waiting.items()]
    wait_until(lambda: all(queuety.workflow_status(each).wait_type for each in ids))
    plain.then(hold).dispatch()
    ledger.wait_for("hold")
    plain.then(routine).dispatch_many([{}] * BACKLOG)

    for each in ids:
        queuety.signal(each, "go")
    ids += [workflow.dispatch({"case": case}) for case, workflow in fresh.items()]
    ledger.open_gate()

    cluster.results(ids)
    labels = ledger.labels()
    waited = {
        entry.case: labels[:place].count("routine")
        for place, entry in enumerate(ledger.entries())
        if entry.label == "rush"
    }
    assert waited.keys() == {*waiting, *fresh}
    assert max(waited.values()) <= 100, waited  # A timer may fall due during a set.
