"""What `@step` accepts, the names that it registers, and what a handler knows about its attempt."""

import asyncio
import subprocess
import sys
import textwrap

import pytest

from queuety_celery import DefinitionError, Queuety, QueuetyError, current_step, step
from tests.support import ledger


@step
def plain(state):
    """Doubles n."""
    return {"n": state["n"] * 2}


@step
async def coroutine(state):
    await asyncio.sleep(0)
    return {"n": state["n"] * 2}


@step
class Class:
    def handle(self, state):
        return {"n": state["n"] * 2}


@step
class AsyncClass:
    async def handle(self, state):
        await asyncio.sleep(0)
        return {"n": state["n"] * 2}


@step(name="billing.charge", aliases=["billing.take_money"])
def charge(state):
    return {"charged": True}


@step(backoff=0)
def second_time_lucky(state):
    ledger.record()
    if current_step().attempt == 1:
        raise ConnectionError("try again")


@step
async def introspect(state):
    await asyncio.sleep(0)
    running = current_step()
    return {name: getattr(running, name) for name in ("workflow_id", "name", "attempt", "index", "cancelled")}


@pytest.mark.parametrize("handler", [plain, coroutine, Class, AsyncClass])
def test_functions_coroutines_and_classes_are_steps(queuety, run, handler):
    assert run(queuety.workflow("w").then(handler), {"n": 21}).state == {"n": 42}


def test_a_decorated_handler_can_still_be_called_directly():
    assert plain({"n": 1}) == asyncio.run(coroutine({"n": 1})) == Class().handle({"n": 1}) == {"n": 2}
    assert (plain.__name__, plain.__doc__) == ("plain", "Doubles n.")


def test_a_class_without_handle_is_refused():
    with pytest.raises(DefinitionError, match="handle"):

        @step
        class Empty:
            pass


def test_a_handler_can_be_given_by_its_registered_name(queuety, run):
    status = run(queuety.workflow("w").then(f"{__name__}.plain").then("billing.charge"), {"n": 1})

    assert status.state == {"n": 2, "charged": True}


def test_an_alias_keeps_an_old_name_alive(queuety, run):
    assert run(queuety.workflow("w").then("billing.take_money")).state == {"charged": True}


def test_a_name_is_never_imported(queuety, run, tmp_path, monkeypatch):
    (tmp_path / "unlisted_steps.py").write_text("def go(state): return {'ran': True}")
    monkeypatch.syspath_prepend(tmp_path)

    status = run(queuety.workflow("w").then("unlisted_steps.go"))

    assert (status.status, status.wait_type, status.state) == ("running", "handler", {})
    assert "unlisted_steps" not in sys.modules


def test_an_unknown_handler_is_logged_and_holds_up_no_other_workflow(queuety, run, caplog):
    queuety.workflow("w").then("not.deployed_yet").dispatch()

    assert run(queuety.workflow("w").then(plain), {"n": 1}).status == "completed"
    assert "not.deployed_yet" in caplog.text


@pytest.mark.parametrize("how", [["shop_script.py"], ["-m", "shop_script"]], ids=["path", "module"])
def test_a_script_registers_the_names_that_a_worker_importing_it_would(tmp_path, how):
    script = """
        from queuety_celery import Queuety, step

        @step
        def pack(state):
            return {"packed": True}

        queuety = Queuety(database_url="sqlite:///flows.db")
        workflow_id = queuety.workflow("w").then("shop_script.pack").dispatch()
        queuety.run_until_idle()
        print(queuety.result(workflow_id, timeout=0))
    """
    (tmp_path / "shop_script.py").write_text(textwrap.dedent(script))

    assert subprocess.check_output([sys.executable, *how], cwd=tmp_path, text=True) == "{'packed': True}\n"


def test_current_step_describes_the_attempt(queuety, run):
    status = run(queuety.workflow("w").then(introspect, name="look"))

    expected = {"name": "look", "attempt": 1, "index": None, "cancelled": False}
    assert status.state == {"workflow_id": status.workflow_id, **expected}


def test_current_step_outside_a_handler_is_an_error(queuety, run):
    run(queuety.workflow("w").then(plain), {"n": 1})

    with pytest.raises(QueuetyError, match="current_step"):
        current_step()


def test_the_key_is_the_same_on_every_attempt_and_differs_between_steps_and_workflows(queuety, run):
    twice = queuety.workflow("w").then(second_time_lucky).then(second_time_lucky)
    run(twice)
    run(twice)

    entries = ledger.entries()
    assert [entry.attempt for entry in entries] == [1, 2] * 4
    assert [entry.key for entry in entries[0::2]] == [entry.key for entry in entries[1::2]]
    assert len({entry.key for entry in entries}) == 4


def test_progress_shows_in_the_status_while_the_step_runs(queuety, run):
    @step
    def export(state):
        current_step().progress(done=3, total=10)
        return {"seen": queuety.workflow_status(current_step().workflow_id).progress}

    assert run(queuety.workflow("w").then(export)).state == {"seen": {"done": 3, "total": 10}}


def test_a_coroutine_step_runs_when_the_caller_is_in_an_event_loop(queuety, run):
    async def main():
        return run(queuety.workflow("w").then(coroutine), {"n": 1})

    assert asyncio.run(main()).state == {"n": 2}


def make_charge(amount):
    @step
    def charge(state):
        return {"charged": amount}

    return charge


def test_a_step_that_its_factory_has_replaced_is_refused():
    first, _ = make_charge(1), make_charge(2)
    with pytest.raises(DefinitionError, match="name of its own"):
        Queuety().workflow("w").then(first)


def test_a_workflow_cannot_have_two_nameless_steps_from_one_factory():
    with pytest.raises(DefinitionError, match="name of its own"):
        Queuety().workflow("w").then(make_charge(1)).then(make_charge(2))


def test_a_workflow_whose_step_was_replaced_afterwards_is_not_dispatched(queuety, run):
    small, large = (queuety.register(queuety.workflow(f"w{n}").then(make_charge(n))) for n in (1, 100))

    assert run(large).state == {"charged": 100}
    with pytest.raises(DefinitionError, match="name of its own"):
        small.dispatch()
