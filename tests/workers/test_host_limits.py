"""Every limit that the host sets on a task holds for a task that is a step, wherever it is set.

One cluster has a prefork worker for each place where limits can be set, on a queue of that name.
"""

import contextlib
import ctypes
import os
import signal
import time

import pytest
from celery import Celery, shared_task
from celery.exceptions import SoftTimeLimitExceeded
from celery.worker.control import inspect_command

import queuety_celery
from queuety_celery import WorkflowFailed, current_step, step
from tests.support import ledger
from tests.support.history import entries
from tests.support.waiting import wait_until

SOFT, HARD = 0.4, 0.8
PAST_THE_LIMITS = 1.5
GRACE = 3  # From the hard limit to the end of a pool child that ignores it.
RATE = 4  # A second.
MEMORY_KB = 200_000

WORKERS = {
    "settings": {
        "celery": {
            "task_soft_time_limit": SOFT,
            "task_time_limit": HARD,
            "task_default_rate_limit": f"{RATE}/s",
        }
    },
    "annotations": {
        "celery": {
            "task_annotations": {
                "*": {"soft_time_limit": SOFT, "time_limit": HARD},
                "limits.quick": {"rate_limit": f"{RATE}/s"},
            }
        }
    },
    "flags": {"arguments": [f"--soft-time-limit={SOFT}", f"--time-limit={HARD}"]},
    # Its bursts are long, so that none ends by chance just where a limit should have ended it.
    "plain": {"celery": {"worker_max_memory_per_child": MEMORY_KB}, "concurrency": 5, "burst_seconds": 10},
}
WITH_TIME_LIMITS = ["settings", "annotations", "flags"]

ballast = []


def dawdle(heeds_soft_limit):
    try:
        time.sleep(3)
    except SoftTimeLimitExceeded:
        if heeds_soft_limit:
            return {"ended": "at the soft limit"}
        time.sleep(3)
    return {"ended": "in its own time"}


def note_the_start():
    ledger.record("start")


def get_stuck(how):
    ledger.record("stuck")
    if how == "native":
        # PyDLL keeps the GIL during a call, and no signal ends a wait for a mutex.
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_mutex_init(mutex, None)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)
    while True:
        with contextlib.suppress(BaseException):
            time.sleep(60)


shared_task(name="limits.slow")(dawdle)
shared_task(name="limits.slow_decorated", soft_time_limit=SOFT, time_limit=HARD)(dawdle)
shared_task(name="limits.slow_controlled")(dawdle)
shared_task(name="limits.quick")(note_the_start)
shared_task(name="limits.quick_decorated", rate_limit=f"{RATE}/s")(note_the_start)
shared_task(name="limits.quick_controlled")(note_the_start)
shared_task(name="limits.stuck")(get_stuck)
shared_task(name="limits.stuck_decorated", time_limit=HARD)(get_stuck)


@shared_task(name="limits.grow")
def grow(greedy):
    ledger.record("grow")
    if greedy and current_step().name == "second":
        ballast.append(b"x" * MEMORY_KB * 1024)
        ledger.record("grown")


@step(timeout=HARD, backoff=0)
def stuck_step(state):
    if current_step().attempt == 1:
        get_stuck(state["how"])


@step(max_attempts=1)
def slow_step(state):
    time.sleep(PAST_THE_LIMITS)
    return {"slept": True}


@step
def quick_step(state):
    ledger.record()


@inspect_command()
def count_timers(state):
    return len(state.consumer.hub.timer)


if "CELERY_CONFIG_MODULE" in os.environ:  # In a worker.
    queuety_celery.queuety.register(
        queuety_celery.queuety.workflow("registered").on_queue("plain").then(quick_step)
    )


@pytest.fixture(scope="module")
def shared(make_module_cluster):
    cluster = make_module_cluster()
    for name, given in WORKERS.items():
        options = {"concurrency": 1, **given}
        arguments = [*options.pop("arguments", []), f"--hostname={name}@test"]
        cluster.start_worker(*arguments, queues=[name], wait=False, **options)
    for worker in cluster.processes:
        worker.wait_until_ready(lambda worker=worker: " ready." in worker.log)
    return cluster


@pytest.fixture(scope="module")
def caller(shared):
    """An app that has only Celery. One that knew our tasks might put their options in its messages."""
    with Celery(broker=shared.config["broker_url"], set_as_current=False) as app:
        yield app


def on(cluster, worker):
    return cluster.queuety.workflow("w").on_queue(worker)


def ending(cluster, workflow_id):
    """The final state, or the type of the error."""
    try:
        return cluster.queuety.result(workflow_id, timeout=20)
    except WorkflowFailed as failed:
        return failed.error.type


def timers(cluster):
    """How many the plain worker's parent process has, the cancelled ones included."""
    [reply] = cluster.app.control.broadcast(
        "count_timers", destination=["plain@test"], reply=True, timeout=20
    )
    return reply["plain@test"]


@pytest.fixture(params=["decorator", *WITH_TIME_LIMITS, "control"])
def time_limited(request, shared):
    """A workflow whose step is a slow task, with both time limits set in one of the possible places."""
    if request.param == "decorator":
        return on(shared, "plain").then("limits.slow_decorated")
    if request.param == "control":
        [reply] = shared.app.control.time_limit(
            "limits.slow_controlled", soft=SOFT, hard=HARD, destination=["plain@test"], reply=True, timeout=20
        )
        assert "ok" in reply["plain@test"]
        return on(shared, "plain").then("limits.slow_controlled")
    return on(shared, request.param).then("limits.slow")


def test_the_soft_time_limit_reaches_the_task(shared, time_limited):
    state = ending(shared, time_limited.dispatch({"heeds_soft_limit": True}))

    assert state == {"heeds_soft_limit": True, "ended": "at the soft limit"}


def test_the_hard_time_limit_fails_the_step(shared, time_limited):
    assert ending(shared, time_limited.dispatch({"heeds_soft_limit": False})) == "StepTimeout"


@pytest.fixture(params=["decorator", "settings", "annotations", "control"])
def rate_limited(request, shared):
    if request.param == "decorator":
        return on(shared, "plain").then("limits.quick_decorated")
    if request.param == "control":
        [reply] = shared.app.control.rate_limit(
            "limits.quick_controlled", f"{RATE}/s", destination=["plain@test"], reply=True, timeout=20
        )
        assert "ok" in reply["plain@test"]
        return on(shared, "plain").then("limits.quick_controlled")
    return on(shared, request.param).then("limits.quick")


def test_the_rate_limit_holds(shared, rate_limited):
    shared.results(rate_limited.dispatch_many([{}] * (RATE + 1)))

    starts = [entry.time for entry in ledger.entries("start")]
    assert len(starts) == RATE + 1
    assert max(starts) - min(starts) > 0.6  # A second, less what the first may have lost on its way.


def test_a_child_that_outgrows_the_memory_limit_runs_no_further_step(shared):
    builder = on(shared, "plain")
    for name in ("first", "second", "third"):
        builder = builder.then("limits.grow", name=name)
    shared.results(builder.dispatch_many([{"greedy": number == 0} for number in range(20)]))

    [grown] = ledger.entries("grown")
    assert [entry for entry in ledger.entries() if entry.pid == grown.pid][-1] == grown
    assert [entry.attempt for entry in ledger.entries("grow")] == [1] * 60


def test_no_time_limit_of_the_host_applies_to_a_step_that_is_not_a_task(shared):
    ids = {worker: on(shared, worker).then(slow_step).dispatch() for worker in WITH_TIME_LIMITS}

    endings = {worker: ending(shared, workflow_id) for worker, workflow_id in ids.items()}
    assert endings == {worker: {"slept": True} for worker in WITH_TIME_LIMITS}


def test_no_time_limit_of_the_host_applies_to_the_dispatch_task(shared, caller):
    def dispatched():
        return {each.idempotency_key for each in shared.queuety.list_workflows(name="registered")}

    shared.queuety.migrate()
    shared.sql(
        "CREATE TRIGGER slow BEFORE INSERT ON queuety_workflows "
        f"FOR EACH ROW SET @slept = SLEEP({PAST_THE_LIMITS})"
    )
    try:
        for worker in WITH_TIME_LIMITS:
            caller.send_task("queuety.dispatch", ["registered", {}, worker], queue=worker)
        with contextlib.suppress(AssertionError):  # The comparison below says which are missing.
            wait_until(lambda: dispatched() >= set(WITH_TIME_LIMITS), timeout=10)
        assert set(WITH_TIME_LIMITS) - dispatched() == set()
    finally:
        shared.sql("DROP TRIGGER slow")
    ledger.wait_for("quick_step", len(WITH_TIME_LIMITS))


@pytest.mark.parametrize("task", ["queuety.run", "queuety.dispatch"])
def test_the_parent_process_keeps_no_timer_for_a_message(shared, caller, task):
    before = timers(shared)
    for count in range(1, 21):  # One at a time, so that no two share a message.
        if task == "queuety.run":
            on(shared, "plain").then(quick_step).dispatch()
        else:
            caller.send_task(task, ["registered"], queue="plain")
        ledger.wait_for("quick_step", count)

    assert timers(shared) - before < 10


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def seconds_until_gone(stuck, timeout):
    """For each ledger entry in `stuck`, how much longer its process lived. None if it is still there."""
    lived = dict.fromkeys(stuck)

    def all_gone():
        for case, entry in stuck.items():
            if lived[case] is None and not is_alive(entry.pid):
                lived[case] = time.time() - entry.time
        return None not in lived.values()

    with contextlib.suppress(AssertionError):
        wait_until(all_gone, timeout=timeout)
    for case, entry in stuck.items():
        if lived[case] is None:  # Or it would be missing from the pool in other tests.
            os.kill(entry.pid, signal.SIGKILL)
    return lived


def test_a_handler_that_ignores_its_time_limit_loses_its_process(shared):
    """The cases run side by side, because each takes four seconds."""
    task = on(shared, "plain").then("limits.stuck_decorated")
    plain_step = on(shared, "plain").then(stuck_step, max_attempts=1)
    ids = {
        "task in native code": task.dispatch({"how": "native"}),
        "task under a bare except": task.dispatch({"how": "except"}),
        "step in native code": plain_step.dispatch({"how": "native"}),
        "step under a bare except": plain_step.dispatch({"how": "except"}),
        "step with an attempt left": on(shared, "plain").then(stuck_step).dispatch({"how": "native"}),
        **{
            f"task limited by {worker}": on(shared, worker).then("limits.stuck").dispatch({"how": "native"})
            for worker in WITH_TIME_LIMITS
        },
    }
    stuck = {case: ledger.wait_for("stuck", workflow_id=workflow_id) for case, workflow_id in ids.items()}

    lived = seconds_until_gone(stuck, timeout=HARD + GRACE + 4)

    assert lived == dict.fromkeys(ids, pytest.approx(HARD + GRACE + 1, abs=2.5))
    endings = {case: ending(shared, workflow_id) for case, workflow_id in ids.items()}
    assert endings == dict.fromkeys(ids, "StepTimeout") | {"step with an attempt left": {"how": "native"}}
    for workflow_id in ids.values():
        failures = entries(shared, workflow_id, "attempt_failed")
        assert [entry.error.type for entry in failures] == ["StepTimeout"]
    assert ledger.count("stuck") == len(ids)
    shared.results([on(shared, worker).then(quick_step).dispatch() for worker in WORKERS])
