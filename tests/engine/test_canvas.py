"""from_canvas, feature by feature."""

from datetime import UTC, datetime

import pytest
from celery import Celery, chain, chord, group
from celery.exceptions import Ignore

from queuety_celery import DefinitionError, Queuety
from tests.support import ledger

app = Celery(set_as_current=False, broker="memory://")


class Declined(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")


@app.task
def add(x, y):
    ledger.record("add")
    return x + y


@app.task
def echo(*args, **kwargs):
    return [*args, kwargs] if kwargs else list(args)


@app.task
def same(value):
    return value


@app.task
def decline(*args):
    if not ledger.count("repaired"):
        raise Declined(51, "no funds")
    return "paid"


@app.task
def ignore(*args):
    raise Ignore


@app.task
def note(*args):
    ledger.record("note", args=args)


@app.task
def report(request, exc, traceback):
    ledger.record("report", seen=[request.task, isinstance(exc, Declined), str(exc), "no funds" in traceback])


@app.task
def report_id(task_id):
    ledger.record("report_id", id=task_id)


@pytest.fixture
def queuety(make_queuety):
    """Its app has this module's tasks, which Celery shares among apps."""
    return make_queuety(Celery(set_as_current=False, broker="memory://"))


@pytest.fixture
def play(queuety, run):
    return lambda canvas, payload=None: run(queuety.from_canvas(canvas), payload)


def notes():
    return sorted(entry.args for entry in ledger.entries("note"))


RESULTS = {
    "a task": (add.s(1, y=2), 3),
    "a chain": (add.s(1, 2) | add.s(10) | echo.s("x", k=1), [13, "x", {"k": 1}]),
    "immutable": (add.s(1, 2) | echo.si("alone"), ["alone"]),
    "None is passed on": (same.s(None) | echo.s(), [None]),
    "a dict is just a value": (same.s({"_next_step": "x"}) | echo.s(), [{"_next_step": "x"}]),
    "a group": (group(add.s(n, n) for n in range(3)), [0, 2, 4]),
    "an empty group": (group([]), []),
    "a group of one": (group([add.s(1, 1)]), [2]),
    "a group in a group": (group(group(same.s(1), same.s(2)), same.s(3)), [1, 2, 3]),
    "a group in a header": (chord([same.s(1), group(same.s(2), same.s(3))], same.s()), [1, 3, 2]),
    "a group of one list": (group([same.s(1) | group(add.s(1), add.s(2))]), [2, 3]),
    "a group in a chain": (chain(same.s(1), group(add.s(1), add.s(2)), echo.s()), [[2, 3]]),
    "a group of one in a chain": (chain(same.s(1), group([add.s(1)]), echo.s()), [2]),
    "chains in a group": (group(same.s(1) | add.s(1), same.s(5)), [2, 5]),
    "a chord": (chord([same.s(1), same.s(2)], echo.s("x")), [[1, 2], "x"]),
    "an empty chord": (chord([], echo.s()), [[]]),
    "a chord in a chord": (chord([chord([same.s(1)], same.s()), same.s(2)], same.s()), [[1], 2]),
    "a serialized canvas": (dict(same.s(1) | add.s(1)), 2),
}


@pytest.mark.parametrize(("canvas", "result"), RESULTS.values(), ids=RESULTS)
def test_the_result_is_what_get_would_return(play, canvas, result):
    status = play(canvas)
    assert (status.status, status.state) == ("completed", {"result": result})


def test_a_result_in_the_payload_is_the_first_argument(play):
    assert play(add.s(1) | add.s(2), {"result": 10}).state == {"result": 13}


def test_more_steps_can_follow(queuety, run):
    builder = queuety.from_canvas(add.s(1, 2), "sum").wait_for_approval()
    status = run(builder)
    assert (status.name, status.status, status.state) == ("sum", "waiting_for_signal", {"result": 3})


def test_arguments_are_outside_the_hash_and_the_canvas_is_left_alone(play):
    canvas = chain(same.s(1), group(add.s(1), add.s(2) | add.s(3)))
    before = repr(canvas)
    first, second = play(canvas), play(chain(same.s(2), group(add.s(4), add.s(5) | add.s(6))))
    assert (first.state["result"], second.state["result"]) == ([2, 6], [6, 13])
    assert first.definition_hash == second.definition_hash
    assert repr(canvas) == before


def test_a_callback_gets_the_result_and_cannot_change_or_fail_it(play):
    status = play(add.s(1, 2).set(link=[note.s("x"), decline.s()]) | add.s(1))
    assert (status.status, status.state["result"], notes()) == ("completed", 4, [[3, "x"]])


def test_errbacks_are_called_as_celery_calls_them(queuety, play):
    failing = decline.s().set(link=note.si("callback"), link_error=[report_id.s(), note.si("si"), report.s()])
    status = play(same.s(1) | failing | note.si("next").on_error(note.si("not mine")))
    assert (status.status, status.error.cause.type, notes()) == ("failed", "Declined", [["si"]])
    assert [entry.seen for entry in ledger.entries("report")] == [["decline", True, "51: no funds", True]]
    assert queuety.workflow_status(ledger.entries("report_id")[0].id).error.type == "Declined"


@pytest.mark.parametrize(
    "canvas",
    [
        (same.s(1) | decline.s() | note.si("next")).on_error(report.s()),
        chord([decline.s(), same.s(1), decline.s()], note.s().on_error(report.s())),
        chord([same.s(1)], decline.s().on_error(report.s())),
    ],
    ids=["chain", "header", "body"],
)
def test_the_errback_of_a_chain_or_a_chord_runs_once(play, canvas):
    assert (play(canvas).status, ledger.count("report"), notes()) == ("failed", 1, [])


def test_a_group_finishes_before_it_fails_and_a_retry_runs_only_the_rest(queuety, play):
    status = play(chord([decline.s(), add.s(1, 1), add.s(1, 1) | add.s(1) | decline.s()], same.s()))
    assert (status.error.type, status.error.index, ledger.count("add")) == ("Declined", 0, 3)
    ledger.note("repaired")
    queuety.retry_workflow(status.workflow_id)
    queuety.run_until_idle()
    assert (queuety.result(status.workflow_id, 0), ledger.count("add")) == (
        {"result": ["paid", 2, "paid"]},
        3,
    )


def test_ignore_ends_a_chain_and_fails_a_group(play):
    assert play(same.s(1) | ignore.s() | note.s()).status == "completed"
    assert "Ignore" in play(chord([same.s(1) | ignore.s(), same.s(2)], note.s())).error.message
    assert notes() == []


@pytest.mark.parametrize(
    "canvas",
    [
        same.s(1) | add.s(1).set(countdown=3600),
        (add.s(1, 1) | same.s()).set(countdown=3600),
        group(add.s(1, 1), add.s(2, 2).set(countdown=7200)).set(countdown=3600),
        chord([add.s(1, 1)], same.s()).set(countdown=3600),
    ],
    ids=["task", "chain", "group", "chord"],
)
def test_a_countdown_is_a_delay(queuety, play, advance, canvas):
    status = play(canvas)
    advance(minutes=59)
    assert (status.wait_type, ledger.count("add")) == ("delay", 0)
    advance(minutes=1)
    assert queuety.workflow_status(status.workflow_id).status == "completed"


def test_a_queue_reaches_the_tasks_that_celery_would_send_there(queuety):
    canvas = chord([same.s(1), same.s(2) | same.s()], same.s()).set(queue="slow")
    header, body = queuety.from_canvas(canvas).definition.steps
    task, child = header.branches
    refs = [task, *(step.handler for step in child.steps), body.handler]
    assert [ref.options.queue for ref in refs] == ["slow", "slow", None, "slow"]


def nested(depth):
    return chord([nested(depth - 1), same.s(1)], same.s()) if depth else same.s(1)


REFUSALS = {
    "'eta'": add.s(1, 1).set(eta=datetime(2030, 1, 1, tzinfo=UTC)),
    "'expires'": same.s(1) | add.s(1).set(expires=5),
    "'task_id'": group(add.s(1, 1).set(task_id="mine"), add.s(2, 2)),
    "'priority' on a group": group(add.s(1, 1), add.s(2, 2)).set(priority=3),
    "celery.starmap": add.starmap([(1, 2)]),
    "celery.chunks": add.chunks([(1, 2)], 1),
    "a chord with no body": chord([add.s(1, 1)]),
    "arguments on a chord": chord([add.s(1)], same.s(), args=(1,)),
    "a chain as an errback": add.s(1, 1).on_error(note.si() | note.si()),
    "countdown on the errback": add.s(1, 1).on_error(note.si().set(countdown=1)),
    "options on a group inside a group": group(group(same.s(1), same.s(2)).set(countdown=1), same.s(3)),
    "nested over 32 deep": nested(40),
    "made of signatures": add,
    "countdown": add.s(1, 1).set(countdown=-1),
    "object": same.s(object()),
}


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_honoured_is_refused_by_name(queuety, words):
    with pytest.raises(DefinitionError, match=words):
        queuety.from_canvas(REFUSALS[words])


def test_a_canvas_needs_an_app():
    with pytest.raises(DefinitionError, match=r"Queuety\(app\)"):
        Queuety().from_canvas(add.s(1, 1))
