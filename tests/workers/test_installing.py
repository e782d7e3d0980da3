"""The package, installed into a new environment, runs a workflow away from the checkout."""

import subprocess
import sys
import venv

import pytest

from tests.support.cluster import ROOT
from tests.support.processes import Process

STEPS = """
from queuety_celery import step

@step
def fetch(state):
    return {"name": f"user-{state['user_id']}"}

@step
async def greet(state):
    return {"greeting": f"Hello, {state['name']}"}
"""
MAIN = """
import importlib.resources, sys

from queuety_celery import queuety
from steps import fetch, greet

marker = importlib.resources.files("queuety_celery") / "py.typed"
assert marker.is_file() and marker.is_relative_to(sys.prefix), marker

workflow_id = queuety.workflow("report").then(fetch).then(greet).dispatch({"user_id": 42})
print(queuety.result(workflow_id, timeout=60)["greeting"])
"""


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    [built] = folder.glob("*.whl")
    return built


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.timeout(300)
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_package_runs_a_workflow(cluster, tmp_path, source):
    venv.create(tmp_path / "venv", symlinks=True)
    programs = tmp_path / "venv" / "bin"
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", source(tmp_path)], check=True)
    (tmp_path / "steps.py").write_text(STEPS)
    (tmp_path / "main.py").write_text(MAIN)
    database_url = cluster.settings["database_url"].replace("+mysqldb", "")  # Only PyMySQL comes with it.
    (tmp_path / "celeryconfig.py").write_text(
        f"broker_url = {cluster.config['broker_url']!r}\n"
        f"queuety_database_url = {database_url!r}\n"
        "imports = ['steps']\n"
    )

    command = [programs / "celery", "-A", "queuety_celery", "worker", "--concurrency=1"]
    cluster.adopt(Process(command, tmp_path / "worker.log", cwd=tmp_path))

    assert subprocess.check_output([programs / "python", "main.py"], cwd=tmp_path) == b"Hello, user-42\n"
