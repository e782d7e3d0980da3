"""The fixture `queuety_test`, in a user's own project and pytest process."""

import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "testing.md"

TESTS = """
import asyncio
import pytest
from queuety_celery import WorkflowFailed, queuety as ready_made

seen = []

@step(backoff=3600)
def flaky(state):
    seen.append("flaky")
    raise ConnectionError("gateway down")

@step
async def note(state):
    seen.append(state["label"])

@pytest.fixture(autouse=True)
def _forget():
    seen.clear()

def test_backoff_is_skipped_and_any_connection_accepted(queuety_test):
    assert queuety.list_workflows() == []
    with pytest.raises(WorkflowFailed, match="gateway down"):
        queuety.result(queuety.workflow("w").then(flaky).dispatch(connection=object()))
    assert seen == ["flaky"] * 3

def test_timers_fire_in_order_and_never_early(queuety_test):
    queuety.workflow("w").delay(days=3).then(note).dispatch({"label": "late"})
    queuety.workflow("w").delay(days=1).then(note).delay(days=1).then(note).dispatch({"label": "early"})
    queuety_test.advance(hours=23)
    assert seen == []
    queuety_test.advance(days=2, hours=1)
    assert seen == ["early", "early", "late"]

def test_result_says_what_is_awaited(queuety_test):
    workflow_id = queuety.workflow("w").delay(days=1).wait_for_signal("paid", timeout=60).dispatch()
    with pytest.raises(TimeoutError, match="delay.*until"):
        queuety.result(workflow_id)
    queuety_test.advance(days=1)
    with pytest.raises(TimeoutError, match="paid"):
        asyncio.run(queuety.aio.result(workflow_id))
    queuety_test.advance(minutes=1)
    assert queuety.workflow_status(workflow_id).status == "failed"

def test_the_ready_made_client_needs_no_database_url(queuety_test):
    assert ready_made.result(ready_made.workflow("w").then(note).dispatch({"label": "x"})) == {"label": "x"}

def test_without_the_fixture_the_real_settings_are_back():
    assert queuety.settings.database_url.startswith("mysql")
"""


def test_a_users_tests_pass_with_no_servers(tmp_path):
    documented = "".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    (tmp_path / "test_trial.py").write_text(documented + TESTS)
    (tmp_path / "celeryconfig.py").write_text("broker_url = 'memory://'")
    command = [sys.executable, "-m", "pytest", "--durations=0", "--durations-min=0.01"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    print(done.stdout, done.stderr)

    assert (done.returncode, "6 passed" in done.stdout) == (0, True)
