"""An exception that steers a retry does so from inside a group too, and no error's text is lost."""

import asyncio
import time

import pytest
from celery import Celery, chain
from celery.exceptions import Ignore, Reject

from queuety_celery import PermanentError, RetryLater, StreamingStep, UnstorableValue, step
from queuety_celery.errors import StepError

pytestmark = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)

to_raise = []


class CardDeclined(PermanentError):
    pass


def group(*members):
    return BaseExceptionGroup("several", members)


@pytest.fixture
def app():
    with Celery("shop", broker="memory://", set_as_current=False) as app:
        yield app


@pytest.fixture
def queuety(make_queuety, app):
    return make_queuety(app)


@pytest.fixture
def run_raising(queuety, run):
    def run_raising(error, handler=fail, **options):
        to_raise[:] = [error]
        return run(queuety.workflow("w").then(handler, **options).then(last))

    return run_raising


@pytest.fixture(params=[{}, {"autoretry_for": (Exception,)}], ids=["plain", "autoretry"])
def task(request, app):
    @app.task(name="shop.charge", shared=False, lazy=False, bind=True, **request.param)
    def charge(self):
        error = to_raise[0]
        raise error(self) if callable(error) else error

    return charge


@step(backoff=0)
def fail(state):
    raise to_raise[0]


@step(backoff=0)
async def fail_in_a_task_group(state):
    async def child():
        raise to_raise[0]

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(asyncio.sleep(60))
        tasks.create_task(child())


@step(backoff=0)
class FailInAStream(StreamingStep):
    async def stream(self, state, existing_chunks):
        yield "one"
        await fail_in_a_task_group(state)


@step
def last(state):
    return {"last": True}


def seconds_to_retry(status):
    return status.wait_details["until"].timestamp() - time.time()


@pytest.mark.parametrize("handler", [fail_in_a_task_group, FailInAStream])
@pytest.mark.parametrize("kind", [PermanentError, CardDeclined, StepError, UnstorableValue])
def test_a_permanent_error_in_a_task_group_runs_once_and_keeps_its_text(run_raising, handler, kind):
    error = run_raising(kind("No such card"), handler).error

    assert (error.type, error.message, error.attempts) == (kind.__name__, "No such card", 1)
    assert "in child" in error.traceback


@pytest.mark.parametrize("other", [OSError("Gateway down"), RetryLater(5), asyncio.CancelledError("Late")])
def test_a_permanent_error_decides_a_nested_and_mixed_group(run_raising, other):
    error = run_raising(group(other, group(group(CardDeclined("No such card"))))).error

    assert (error.type, error.message, error.attempts) == ("CardDeclined", "No such card", 1)
    assert f"{type(other).__name__}: {other}" in error.traceback


def test_other_errors_in_a_group_are_retried_and_keep_their_text(run_raising):
    error = run_raising(group(OSError("Gateway down"), group(KeyError("iban")))).error

    assert (error.type, error.attempts) == ("ExceptionGroup", 3)
    assert error.message == "several (2 sub-exceptions): OSError: Gateway down; KeyError: 'iban'"


def test_the_message_of_a_huge_group_is_bounded(run_raising):
    error = run_raising(group(*(OSError(f"Host {n} is down") for n in range(5000))), max_attempts=1).error

    assert "Host 0 is down" in error.message
    assert len(error.message) < 2100


def test_retry_later_in_a_group_spends_no_attempt_and_the_longest_wins(run_raising):
    status = run_raising(group(RetryLater(60), group(RetryLater(600))), fail_in_a_task_group, max_attempts=1)

    assert (status.status, status.wait_type) == ("running", "retry")
    assert seconds_to_retry(status) == pytest.approx(600, abs=5)


def test_retry_later_beside_an_error_sets_the_wait_and_the_error_spends_the_attempt(
    queuety, run_raising, advance
):
    status = run_raising(group(RetryLater(600), OSError("Gateway down")), max_attempts=2)
    assert seconds_to_retry(status) == pytest.approx(600, abs=5)

    advance(seconds=601)

    error = queuety.workflow_status(status.workflow_id).error
    assert error.attempts == 2
    assert "Gateway down" in error.message


def test_an_interrupt_in_a_group_hands_the_job_back(queuety, run_raising):
    with pytest.raises(KeyboardInterrupt):
        run_raising(group(OSError(), KeyboardInterrupt()), max_attempts=1)

    to_raise[:] = [CardDeclined()]
    queuety.run_until_idle()

    (workflow,) = queuety.list_workflows()
    assert queuety.workflow_status(workflow.workflow_id).error.type == "CardDeclined"


def test_a_tasks_permanent_error_in_a_group_outranks_its_retries(run_raising, task):
    error = run_raising(lambda self: group(self.retry(throw=False), CardDeclined("No such card")), task).error

    assert (error.type, error.message, error.attempts) == ("CardDeclined", "No such card", 1)


def test_a_tasks_ignore_in_a_group_ends_the_workflow(run_raising, task):
    status = run_raising(group(group(Ignore())), task)

    assert (status.status, status.state) == ("completed", {})


def test_a_tasks_ignore_hides_no_error_beside_it(run_raising, task):
    error = run_raising(group(Ignore(), OSError("Gateway down")), task, max_attempts=1).error

    assert "Gateway down" in error.message


@pytest.mark.parametrize(
    "error",
    [lambda self: group(OSError(), self.retry(countdown=600, throw=False)), group(Ignore(), RetryLater(600))],
    ids=["retry", "RetryLater"],
)
def test_a_tasks_wish_to_run_again_works_in_a_group(run_raising, task, error):
    assert seconds_to_retry(run_raising(error, task)) == pytest.approx(600, abs=5)


def test_a_tasks_reject_works_in_a_group(run_raising, task):
    assert run_raising(group(Reject("Busy", requeue=True)), task).wait_type == "retry"
    assert run_raising(group(Reject("Malformed")), task).error.type == "Reject"


def test_an_errback_gets_the_permanent_error_of_a_group(app, queuety, run, task):
    seen = []

    @app.task(name="shop.alert", shared=False, lazy=False)
    def alert(request, error, traceback):
        seen.append((type(error), str(error)))

    to_raise[:] = [group(OSError(), CardDeclined("No such card"))]
    run(queuety.from_canvas(chain(task.s()).on_error(alert.s()), name="w"))

    assert seen == [(CardDeclined, "No such card")]
