"""An app's own Celery tasks as steps."""

import functools
import json
import time
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from celery import Celery, Task, chain, current_task, signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded

from queuety_celery import DefinitionError, PermanentError, current_step, step

pytestmark = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


@pytest.fixture
def app():
    with Celery("shop", broker="memory://", set_as_current=False) as app:
        yield app


@pytest.fixture
def task(app):
    def task(function=None, **options):
        if function is None:
            return lambda function: task(function, **options)
        return app.task(function, name=f"shop.{function.__name__}", shared=False, lazy=False, **options)

    return task


@pytest.fixture
def queuety(make_queuety, app):
    return make_queuety(app)


@pytest.fixture
def flow(queuety):
    return queuety.workflow("order")


@pytest.fixture
def send(task):
    @task
    def send(to, amount, copy=False):
        return [to, amount, copy]

    return send


@step
def plain(state):
    return {"plain": True}


def test_parameters_are_filled_by_name_and_the_required_ones_positionally(flow, run, task):
    @task(bind=True)
    def send(self, to, amount, copy=False, note="none", *, urgent, **rest):
        return {"args": self.request.args, "kwargs": self.request.kwargs}

    state = run(flow.then(send), {"amount": 3, "to": "a", "copy": True, "urgent": 1, "other": 0}).state
    assert (state["args"], state["kwargs"]) == (("a", 3), {"copy": True, "urgent": 1})


@pytest.mark.parametrize(
    ("handler", "options", "expected"),
    [
        (lambda send: "shop.send", {}, ["a", 3, False]),
        (lambda send: send, {"kwargs_from": {"to": "user.email"}}, ["b", 3, False]),
        (lambda send: send.s(copy=True), {}, ["a", 3, True]),
        (lambda send: send.s("c"), {}, ["c", 3, False]),
        (lambda send: send.s(to="c"), {}, ["c", 3, False]),
        (lambda send: send.s(amount=Decimal("1.10")), {}, ["a", Decimal("1.10"), False]),
    ],
)
def test_names_signatures_and_renaming(flow, run, send, handler, options, expected):
    payload = {"to": "a", "amount": 3, "user": {"email": "b"}}
    assert run(flow.then(handler(send), **options), payload).state == payload | {"send": expected}


def test_an_immutable_signature_takes_nothing_from_the_state(flow, run, send):
    assert run(flow.then(send.si("c", 1)), {"copy": True}).state["send"] == ["c", 1, False]


def test_a_missing_parameter_fails_by_name_without_retries(flow, run, send):
    error = run(flow.then(send, max_attempts=3), {"to": "a"}).error
    assert "no 'amount'" in error.message
    assert error.attempts == 1


def test_signature_arguments_stay_with_their_own_workflow_and_out_of_the_hash(queuety, flow, run, send):
    first, second = (run(flow.then(send.s(to, 1))) for to in "ab")
    assert first.definition_hash == second.definition_hash
    assert [first.state["send"][0], second.state["send"][0]] == ["a", "b"]
    children = [queuety.workflow("child").then(send.s(to, 1)) for to in "ab"]
    state = run(
        flow.run_workflow(children[0], result_key="x").run_workflow(children[1], result_key="y")
    ).state
    assert [state["x"]["send"][0], state["y"]["send"][0]] == ["a", "b"]


@pytest.mark.parametrize(
    ("value", "options", "state"),
    [
        ({"a": 1}, {}, {"a": 1}),
        (None, {}, {}),
        (0, {}, {"echo": 0}),
        (7, {"name": "total"}, {"total": 7}),
        (7, {"result_key": "k"}, {"k": 7}),
        ({"a": 1}, {"result_key": "k"}, {"k": {"a": 1}}),
    ],
)
def test_where_the_result_goes(flow, run, task, value, options, state):
    @task
    def echo():
        return value

    status = run(flow.then(echo, **options))
    assert (status.status, status.state) == ("completed", state)


def test_branches_items_reducers_and_conditions(flow, run, task, send):
    @task
    def scale(number, factor):
        return number * factor

    @task
    def total(outcome, factor):
        return sum(each["output"] for each in outcome["results"]) + factor

    @task
    def grow(factor):
        return {"factor": factor + 1}

    @task
    def enough(factor):
        return factor >= 4

    builder = (
        flow.parallel([scale.s(5), send.s("a", 1), plain])
        .for_each("numbers", scale, reducer=total, name="sum")
        .then(grow)
        .repeat_until("grow", condition=enough)
    )
    assert run(builder, {"numbers": [1, 2], "factor": 2}).state == {
        "numbers": [1, 2],
        "factor": 4,
        "plain": True,
        "scale": 10,
        "send": ["a", 1, False],
        "sum": 8,
    }


def test_compensations_and_hooks(queuety, flow, run, task):
    seen = []

    @task
    def note(what, order):
        return seen.append((what, order)) or "unused"

    @task
    def fail():
        raise ValueError

    builder = flow.then(plain).compensate_with(note.s("undo")).compensate_on_failure()
    assert run(builder.then(fail).on_failure(note.s("failed")), {"order": 1}).cleanup == "done"
    waiting = builder.wait_for_signal("x").on_cancel(note.s("cancelled"), kwargs_from={"order": "id"})
    queuety.cancel_workflow(run(waiting, {"order": 2, "id": 3}).workflow_id)
    queuety.run_until_idle()
    assert seen == [("undo", 1), ("failed", 1), ("undo", 2), ("cancelled", 3)]


@pytest.mark.parametrize(("options", "attempts"), [({}, 1), ({"max_attempts": 2, "backoff": 0}, 2)])
def test_an_exception_is_retried_only_if_an_option_says_so(flow, run, task, options, attempts):
    @task
    def fail():
        raise ValueError("no")

    error = run(flow.then(fail, **options)).error
    assert (error.type, error.attempts) == ("ValueError", attempts)


def test_the_workflows_max_attempts_is_such_an_option(flow, run, task):
    @task
    def fail():
        raise ValueError("no")

    assert run(flow.max_attempts(2).then(fail, backoff=0)).error.attempts == 2


@pytest.mark.parametrize(
    "when",
    [
        lambda: {"countdown": 60},
        lambda: {"countdown": 60, "throw": False},
        lambda: {"eta": datetime.now(UTC) + timedelta(seconds=60)},
    ],
)
def test_self_retry_waits_and_keeps_the_request_id(queuety, flow, run, advance, task, when):
    seen = []

    @task(bind=True)
    def poll(self):
        seen.append((self.request.id, self.request.retries))
        if not self.request.retries:
            self.retry(**when())

    status = run(flow.then(poll).then(poll))
    assert status.wait_type == "retry"
    advance(seconds=55)
    assert len(seen) == 1
    advance(seconds=6)
    (first, _), _, (second, _) = seen
    assert seen == [(first, 0), (first, 1), (second, 0)]
    assert uuid.UUID(first) != uuid.UUID(second)


@pytest.mark.parametrize(("options", "attempts"), [({}, 6), ({"max_attempts": 2}, 2)])
def test_max_retries_counts_unless_the_builder_sets_fewer_attempts(flow, run, task, options, attempts):
    @task(autoretry_for=(KeyError,), max_retries=5, default_retry_delay=0)
    def fail():
        raise KeyError("no")

    error = run(flow.then(fail, **options)).error
    assert (error.type, error.attempts) == ("KeyError", attempts)


def test_retry_backoff(flow, run, advance, task):
    seen = []

    @task(autoretry_for=(KeyError,), retry_backoff=100, retry_jitter=False)
    def fail():
        seen.append(current_step().attempt)
        raise KeyError

    run(flow.then(fail))
    counts = []
    for seconds in 95, 6, 195, 6:
        advance(seconds=seconds)
        counts.append(len(seen))
    assert counts == [1, 2, 2, 3]


def test_a_permanent_error_passes_through_autoretry(flow, run, task):
    @task(autoretry_for=(Exception,))
    def fail():
        raise PermanentError("no")

    assert run(flow.then(fail)).error.type == "PermanentError"


def test_a_retry_with_other_arguments_is_refused(flow, run, task):
    @task(bind=True)
    def page(self, number=1):
        self.retry(kwargs={"number": 2})

    assert "other arguments" in run(flow.then(page)).error.message


def test_a_base_class_and_the_signals_see_what_celery_shows_them(flow, run, task):
    seen = []

    class Base(Task):
        def __call__(self, *args, **kwargs):
            seen.append(f"call {current_task.name}")
            return super().__call__(*args, **kwargs)

        def before_start(self, task_id, args, kwargs):
            seen.append(f"before_start {args}")

        def on_retry(self, exc, task_id, args, kwargs, einfo):
            seen.append(f"on_retry {exc!r}")

        def on_success(self, retval, task_id, args, kwargs):
            seen.append(f"on_success {retval}")

        def on_failure(self, exc, task_id, args, kwargs, einfo):
            seen.append(f"on_failure {exc!r} {'in divide' in einfo.traceback}")

        def after_return(self, status, retval, task_id, args, kwargs, einfo):
            seen.append(f"after_return {status}")

    @task(base=Base, bind=True)
    def divide(self, by):
        if not self.request.retries:
            raise self.retry(exc=KeyError(1), countdown=0)
        return 6 // by

    def receiver(signal, state=None, **_):
        seen.append(f"{signal.name} {state}")

    for name in "prerun", "retry", "success", "failure", "postrun":
        getattr(signals, f"task_{name}").connect(receiver, sender=divide)

    for by in 2, 0:
        divide.apply((by,), throw=False)
    # Celery runs an eager retry after the first execution's postrun, as a worker would.
    on_celery, seen[:] = list(seen), []
    for by in 2, 0:
        run(flow.then(divide), {"by": by})
    assert seen == on_celery
    assert {"on_success 3", "on_retry KeyError(1)", "task_postrun FAILURE"} < set(seen)


def test_update_state_sets_the_progress_and_outside_a_step_is_as_before(app, queuety, flow, run, task):
    app.conf.result_backend = "cache+memory://"

    @task(bind=True)
    def work(self, in_step):
        self.update_state(state="PROGRESS", meta={"done": 1})
        if in_step:
            return {"seen": queuety.workflow_status(current_step().workflow_id).progress}
        return self.AsyncResult(self.request.id).state

    assert run(flow.then(work.s(True))).state == {"seen": {"done": 1}}
    assert work.apply((False,)).result == "PROGRESS"


@pytest.mark.parametrize("options", [{}, {"result_key": "k"}])
def test_ignore_ends_the_workflow(flow, run, task, options):
    @task
    def skip():
        raise Ignore

    status = run(flow.then(skip, **options).then(plain))
    assert (status.status, status.state) == ("completed", {})


@pytest.mark.parametrize(("requeue", "status"), [(True, "running"), (False, "failed")])
def test_reject(flow, run, task, requeue, status):
    @task
    def refuse():
        raise Reject("busy", requeue=requeue)

    assert run(flow.then(refuse)).status == status


def test_replace_fails_by_name_and_runs_nothing(flow, run, task):
    seen = []

    @task
    def other():
        seen.append("ran")

    @task(bind=True, autoretry_for=(Exception,))
    def swap(self):
        return self.replace(other.s())

    assert "shop.swap called self.replace" in run(flow.then(swap)).error.message
    assert seen == []


def test_a_soft_limit_can_be_caught_and_the_hard_one_still_holds(flow, run, task):
    @task(soft_time_limit=0.05, time_limit=0.4)
    def slow(then):
        try:
            time.sleep(30)
        except SoftTimeLimitExceeded:
            time.sleep(then)
            return "tidied"

    assert run(flow.then(slow.s(0))).state == {"slow": "tidied"}
    began = time.monotonic()
    error = run(flow.then(slow.s(30))).error
    assert (error.type, error.attempts) == ("StepTimeout", 1)
    assert time.monotonic() - began < 20


def test_the_rate_limit_holds_jobs_back(queuety, flow, run, advance, task):
    @task(rate_limit="1/m")
    def call():
        return 1

    first, second = run(flow.then(call)), run(flow.then(call))
    assert (first.status, second.wait_type) == ("completed", "limit")
    advance(seconds=61)
    assert queuety.workflow_status(second.workflow_id).status == "completed"


def test_a_step_goes_to_its_tasks_queue(app, flow, send):
    app.conf.task_routes = {"shop.*": {"queue": (routed := f"routed-{uuid.uuid4()}")}}
    chosen = f"chosen-{uuid.uuid4()}"
    expected = {routed: flow.then(send).dispatch(), chosen: flow.then(send.s().set(queue=chosen)).dispatch()}
    with app.connection() as connection:
        for queue, workflow_id in expected.items():
            assert json.loads(connection.default_channel.basic_get(queue).body)[1]["job"][0] == workflow_id


def test_a_task_that_is_not_known_yet_is_waited_for(queuety, flow, run, advance, task):
    status = run(flow.then("shop.late"))
    assert status.wait_type == "handler"

    @task
    def late():
        return 1

    advance(seconds=60)
    assert queuety.workflow_status(status.workflow_id).state == {"late": 1}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda flow, send: flow.then("queuety.dispatch"), "is built in"),
        (lambda flow, send: flow.then("celery.starmap"), "is built in"),
        (lambda flow, send: flow.then(chain(send.s(), send.s())), "from_canvas"),
        (lambda flow, send: flow.then(send.s().set(countdown=3)), "'countdown'"),
        (lambda flow, send: flow.then(send.s(object())), "cannot be stored"),
        (lambda flow, send: flow.then(send, kwargs_from={"too": "email"}), "no parameter 'too'"),
        (lambda flow, send: flow.then(send, kwargs_from=["to"]), "must be a dict"),
        (lambda flow, send: flow.then(plain, kwargs_from={"to": "email"}), "is for Celery tasks"),
    ],
)
def test_mistakes_are_named_at_the_call(flow, send, build, message):
    with pytest.raises(DefinitionError, match=message):
        build(flow, send)


def test_a_worker_runs_no_built_in_task_even_if_a_definition_names_one(flow, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("queuety_celery.broker.tasks.adapter.RESERVED", ())
        builder = flow.then("celery.accumulate")
    assert run(builder).wait_type == "handler"


def test_a_task_that_is_also_a_step_is_refused_in_either_order(app, task, flow):
    def label(order_id):
        return {"label": f"order-{order_id}"}

    with pytest.raises(DefinitionError, match="Remove @step"):
        step(task(label))
    both = app.task(step(name="shop.both")(label), name="shop.both", shared=False, lazy=False)
    with pytest.raises(DefinitionError, match="needs no @step"):
        flow.then(both)


def test_a_misspelt_keyword_in_a_signature_is_refused_at_once(task, flow):
    @task
    def price(sku):
        return 1

    with pytest.raises(DefinitionError, match=r"no parameter 'skuu'.*only: 'sku'"):
        flow.then(price.s(skuu="a"))


@pytest.mark.parametrize("bind", [False, True])
def test_a_signature_may_pass_a_keyword_that_only_a_decorator_takes(task, flow, run, bind):
    def price(*_):
        return {"price": 1}

    @functools.wraps(price)
    def locked(*args, lock_seconds=5):
        return price(*args) | {"lock_seconds": lock_seconds}

    status = run(flow.then(task(locked, bind=bind).s(lock_seconds=3)))
    assert status.state == {"price": 1, "lock_seconds": 3}
