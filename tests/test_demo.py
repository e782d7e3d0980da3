"""`make demo`, with and without servers."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

from queuety_celery import Queuety
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

DEMO = [sys.executable, Path(__file__).parent.parent / "examples/demo/run.py"]
REPORT = "Customer 42: 3 orders, 245 EUR"


def run_demo(folder, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(DEMO, cwd=folder, env=environment, capture_output=True, text=True, timeout=90)


def assert_survived_the_kill(demo):
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert re.findall(r"worker (\w) runs (\w+) \(attempt (\d)\)", demo.stdout) == [
        ("A", "fetch_orders", "1"),
        ("A", "summarize", "1"),
        ("B", "summarize", "2"),
        ("B", "format_report", "1"),
    ]
    assert f"Completed: {REPORT}" in demo.stdout
    assert "Executions: fetch_orders x1, summarize x2, format_report x1" in demo.stdout
    assert_workers_are_gone(demo.stdout, count=2)


def assert_workers_are_gone(narration, count):
    groups = set(re.findall(r"\(pid (\d+)\)", narration))
    assert len(groups) == count
    wait_until(lambda: not groups & live_process_groups(), "the demo's workers to be gone", timeout=5)


def live_process_groups():
    listing = subprocess.check_output(["ps", "-A", "-o", "pgid=", "-o", "stat="], text=True)
    return {group for group, status in map(str.split, listing.splitlines()) if not status.startswith("Z")}


def test_the_demo_needs_no_servers_and_leaves_no_files(tmp_path):
    assert_survived_the_kill(run_demo(tmp_path, TMPDIR=str(tmp_path)))
    assert list(tmp_path.iterdir()) == []


def test_the_demo_uses_the_servers_it_is_given_and_spares_their_other_work(tmp_path, mysql):
    url = mysql.url(mysql.create_database())
    with RedisServer() as redis, redis.client() as client:
        client.rpush("celery", "another app's message")

        assert_survived_the_kill(
            run_demo(tmp_path, QUEUETY_DATABASE_URL=url, CELERY_BROKER_URL=f"{redis.url}/0")
        )

        assert client.exists("_kombu.binding.queuety_demo")
        assert client.lrange("celery", 0, -1) == [b"another app's message"]
    with contextlib.closing(Queuety(database_url=url, table_prefix="queuety_demo_")) as queuety:
        [workflow] = queuety.list_workflows()
        assert queuety.result(workflow.workflow_id, timeout=0)["report"] == REPORT


def test_an_interrupted_demo_leaves_no_worker_behind(tmp_path):
    with subprocess.Popen(DEMO, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        started = next(line for line in demo.stdout if "Started Celery worker A" in line)
        demo.terminate()
        assert demo.wait(30) == 1
    assert_workers_are_gone(started, count=1)
