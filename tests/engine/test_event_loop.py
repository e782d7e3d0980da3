"""Whatever one coroutine does to the shared loop, the next attempt gets a working one."""

import asyncio
import threading
import time

import pytest
from asgiref.sync import sync_to_async

from queuety_celery import step
from tests.support import ledger, vandals
from tests.support.vandals import Bystander, HarmInAStream, connect, harm, use_the_connection
from tests.support.waiting import wait_until

pytestmark = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)

left_tasks, threads_of_tasks = [], []


@step
async def which_loop(state):
    await asyncio.sleep(state.get("seconds", 0))
    return {"loop": id(asyncio.get_running_loop())}


@step
async def block_briefly_afterwards(state):
    asyncio.get_running_loop().call_soon(time.sleep, 0.3)


@step
async def leave_a_task(state):
    async def linger():
        await asyncio.sleep(0.01)
        call = {"to_thread": asyncio.to_thread, "sync_to_async": lambda call: sync_to_async(call)()}
        threads_of_tasks.append(await call[state["way"]](threading.current_thread))

    left_tasks.append(asyncio.create_task(linger()))  # A task that is kept keeps its attempt's context.


@pytest.fixture
def run_step(queuety, run):
    return lambda handler, timeout=None, **state: run(
        queuety.workflow("w").then(handler, **({"timeout": timeout} if timeout else {})), state
    )


@pytest.fixture(autouse=True)
def release(run_step):
    """Ends what a test has left running, and waits until attempts are back on the usual loop."""
    usual = run_step(which_loop, timeout=5).state

    def release():
        ledger.open_gate("release")
        wait_until(lambda: run_step(which_loop, timeout=5).state == usual, "the usual loop")

    yield release
    release()


@pytest.mark.parametrize("how", vandals.BLOCKING)
def test_attempts_go_round_a_blocked_loop_and_come_back_to_its_clients(run_step, release, how):
    run_step(connect)
    run_step(harm, how=how.__name__)
    ledger.wait_for("holding")

    assert [run_step(Bystander).state for _ in range(3)] == 3 * [{"said": "still works"}]
    release()
    assert run_step(use_the_connection).state == {"heard": "pong"}


@pytest.mark.parametrize("how", vandals.OTHERS)
def test_the_loop_and_its_clients_outlast_any_other_harm(run_step, how):
    run_step(connect)
    run_step(harm, how=how.__name__)

    assert run_step(Bystander).state == {"said": "still works"}
    assert run_step(use_the_connection).state == {"heard": "pong"}


def test_a_stream_that_blocks_past_its_timeout_takes_none_of_the_next_attempts_time(run_step):
    assert run_step(HarmInAStream, how="block").error.type == "StepTimeout"

    assert run_step(which_loop, timeout=0.8, seconds=0.45).status == "completed"


def test_a_client_that_is_made_while_the_usual_loop_is_blocked_outlives_its_step(run_step):
    run_step(harm, how="block")
    run_step(connect)

    assert run_step(use_the_connection).state == {"heard": "pong"}


def test_an_attempt_with_no_timeout_does_not_wait_for_ever(run_step):
    run_step(harm, how="block_in_the_background")

    assert run_step(which_loop).status == "completed"


def test_a_brief_block_parts_no_attempt_from_its_client(run_step):
    run_step(connect)
    run_step(block_briefly_afterwards)

    assert run_step(use_the_connection).state == {"heard": "pong"}


@step
async def block_for_long(state):
    ledger.record("blocking")
    time.sleep(3.3)


def test_a_slow_attempt_that_blocks_parts_no_other_from_its_client(queuety, run_step):
    run_step(connect)
    queuety.workflow("slow").then(block_for_long).dispatch()
    (worker := threading.Thread(target=queuety.run_until_idle)).start()
    ledger.wait_for("blocking")

    assert run_step(use_the_connection, timeout=60).state == {"heard": "pong"}
    worker.join()


def test_a_coroutines_keyboard_interrupt_is_its_own_failure(run_step):
    assert "KeyboardInterrupt" in run_step(harm, timeout=5, how="interrupt").error.message


def test_a_coroutine_that_cancels_all_tasks_keeps_its_result(run_step):
    assert run_step(harm, timeout=5, how="cancel_all_tasks").status == "completed"


@pytest.mark.parametrize("way", ["to_thread", "sync_to_async"])
def test_tasks_that_outlive_their_attempts_do_not_keep_a_thread_each(run_step, way):
    threads_of_tasks.clear()
    for _ in range(10):
        run_step(leave_a_task, way=way)
        wait_until(left_tasks[-1].done)

    assert len(threads_of_tasks) == 10
    assert sum(thread.is_alive() for thread in set(threads_of_tasks)) < 5
