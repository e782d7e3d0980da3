"""The tab over HTTP: who may use it, its size, its metrics, and what it must not do to Flower."""

import html
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pymysql
import pytest
from prometheus_client.parser import text_string_to_metric_families

from queuety_celery import Queuety, step
from tests.flower.server import BASIC_AUTH, Flower
from tests.support.servers import HOST
from tests.support.values import EVERYDAY, Card
from tests.support.waiting import wait_until

OWN_APP = """
from celery import Celery
from queuety_celery import Queuety

app = Celery("shop")
Queuety(app)
"""
ANOTHER_NAVIGATION_BAR = """
import pathlib, shutil
from flower.urls import settings
from queuety_celery import app

settings["template_path"] = shutil.copytree(settings["template_path"], pathlib.Path("templates").absolute())
pathlib.Path("templates/navbar.html").write_text("<nav>Redesigned</nav>")
"""


@step
def nothing(state):
    pass


@pytest.fixture(scope="module")
def shop(make_module_cluster):
    """No worker runs. `shop.engine` does the work, in this process."""
    cluster = make_module_cluster(imports=[])
    (cluster.directory / "own_app.py").write_text(OWN_APP)
    (cluster.directory / "redesigned.py").write_text(ANOTHER_NAVIGATION_BAR)
    cluster.guarded = Flower(cluster, BASIC_AUTH)
    cluster.shut = Flower(cluster, env={"FLOWER_UNAUTHENTICATED_API": ""})
    cluster.read_only = Flower(cluster, "--read-only", app="own_app", env={"FLOWER_UNAUTHENTICATED_API": "1"})
    cluster.misfit = Flower(cluster, BASIC_AUTH, app="redesigned")
    cluster.engine = Queuety(**cluster.settings)
    cluster.callback(cluster.engine.close)
    for flower in cluster.guarded, cluster.shut, cluster.read_only, cluster.misfit:
        flower.ready()
    return cluster


@pytest.fixture
def waiting(shop):
    """The path of a workflow that waits for an approval. It must still do so when the test ends."""
    workflow_id = shop.engine.workflow("order").wait_for_approval().dispatch({"card": "4111-1111"})
    shop.engine.run_until_idle()
    yield f"/workflows/{workflow_id}"
    shop.engine.run_until_idle()
    assert shop.engine.workflow_status(workflow_id).status == "waiting_for_signal"


def metrics(flower):
    families = text_string_to_metric_families(flower.http.get("/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_it_is_shut_when_flower_has_no_login(shop, waiting):
    answers = [shop.shut.http.get(path) for path in ("/workflows", waiting, f"{waiting}/export")]
    for answer in *answers, shop.shut.post(f"{waiting}/approve"):
        assert answer.status_code == 401
        assert "FLOWER_UNAUTHENTICATED_API" in answer.text
        assert "4111-1111" not in answer.text
    assert shop.shut.http.get("/tasks").status_code == 200


@pytest.mark.parametrize("login", [None, ("operator", "wrong")])
def test_it_stands_behind_flowers_login(shop, waiting, login):
    http = shop.guarded.http
    for path in "/workflows", waiting, f"{waiting}/export":
        assert http.get(path).status_code == 200
        assert http.get(path, auth=login).status_code == 401
    assert (
        http.post(f"{waiting}/approve", data={"_xsrf": http.cookies["_xsrf"]}, auth=login).status_code == 401
    )


@pytest.mark.parametrize("fields", [{}, {"_xsrf": "0" * 32}])
def test_a_post_without_the_token_is_refused(shop, waiting, fields):
    shop.guarded.http.get(waiting)
    assert shop.guarded.http.post(f"{waiting}/approve", data=fields).status_code == 403


def test_read_only_offers_and_accepts_no_action(shop, waiting):
    assert 'method="post"' in shop.guarded.http.get(waiting).text
    shown = shop.read_only.http.get(waiting, auth=None)
    assert "4111-1111" in shown.text
    assert 'method="post"' not in shown.text
    assert "Access-Control-Allow-Origin" not in shown.headers
    refusal = shop.read_only.post(f"{waiting}/approve")
    assert refusal.status_code == 403
    assert "--read-only" in refusal.text


def test_mistakes_are_explained(shop, waiting):
    flower = shop.guarded
    for answer, status, words in [
        (flower.http.get("/workflows/987654"), 404, "987654"),
        (flower.http.get("/workflows/latest"), 404, "latest"),
        (flower.http.get("/workflows?status=stuck"), 400, "waiting_for_signal"),
        (flower.post(f"{waiting}/retry"), 409, "waiting_for_signal"),
        (flower.post(f"{waiting}/approve", step="elsewhere"), 409, "elsewhere"),
        (flower.post(f"{waiting}/signal"), 400, "name"),
        (flower.post(f"{waiting}/purge"), 404, "not found"),
    ]:
        assert (answer.status_code, words in answer.text) == (status, True), answer.url
    assert "Traceback" not in flower.process.log


def hidden_fields(text):
    return dict(re.findall(r'<input type="hidden" name="([a-z]+)" value="([^"]*)"', text))


def test_a_page_left_open_cannot_approve_the_next_pass(shop):
    flow = shop.engine.workflow("agent").wait_for_approval(name="ask").repeat_until("ask", "approval", "done")
    path = f"/workflows/{flow.dispatch()}"
    shop.engine.run_until_idle()
    fields = hidden_fields(shop.guarded.http.get(path).text)
    assert shop.guarded.post(f"{path}/approve", **fields).status_code == 303
    shop.engine.run_until_idle()

    refusal = shop.guarded.post(f"{path}/approve", **fields)

    assert (refusal.status_code, "already approved at" in refusal.text) == (409, True)


@pytest.mark.parametrize("action, outcome", [("approve", "approved"), ("reject", "rejected")])
def test_answers_carry_their_data(shop, action, outcome):
    workflow_id = shop.engine.workflow("review").wait_for_decision().wait_for_input().dispatch()
    for each in action, "input":
        shop.engine.run_until_idle()
        shown = shop.guarded.http.get(f"/workflows/{workflow_id}").text
        assert f'/{workflow_id}/{each}"' in shown
        fields = hidden_fields(shown) | {"data": '{"a": "<é>"}'}
        assert shop.guarded.post(f"/workflows/{workflow_id}/{each}", **fields).status_code == 303
    shop.engine.run_until_idle()
    state = shop.guarded.http.get(f"/workflows/{workflow_id}/export").json()["state"]
    assert state["decision"]["outcome"] == outcome
    assert state["decision"]["data"] == state["input"] == {"a": "<é>"}


def test_every_type_is_shown_and_one_that_flower_does_not_know_has_a_placeholder(shop):
    keys = {(1, "a"): 1, 7: 2, "7": 3}
    payload = {"card": Card("4111"), "keys": keys, **EVERYDAY}
    path = f"/workflows/{shop.engine.workflow('typed').wait_for_signal('go').dispatch(payload)}"

    shown = html.unescape(shop.guarded.http.get(path).raise_for_status().text)
    assert "<unreadable: tests.card>" in shown
    assert "<unreadable: tests.support.values.Status.PAID>" in shown
    for words in ("09:00:00-05:00[America/New_York]", '"7 (2)": 3', "/srv/a b.pdf", "-1 day, 0:00:00.000001"):
        assert words in shown
    assert shop.guarded.post(f"{path}/cancel").status_code == 303


def test_very_deep_json_is_explained(shop, waiting):
    answer = shop.guarded.post(f"{waiting}/signal", name="go", data="[" * 20_000 + "]" * 20_000)

    assert (answer.status_code, "more than 100 deep" in answer.text) == (400, True)


def follow_older(flower, path, row):
    """The ids of the rows on a page and on all that follow it."""
    text = flower.http.get(path).text
    older = re.search(r'href="([^"#]+)[^"]*">Older', text)
    ids = [int(each) for each in re.findall(rf'id="{row}-(\d+)"', text)]
    return ids + (follow_older(flower, older[1].replace("&amp;", "&"), row) if older else [])


def test_a_large_workflow_has_a_small_page_and_the_rest_is_paged(shop):
    flow = shop.engine.workflow("large")
    for _ in range(40):
        flow = flow.then(nothing)
    flow = flow.for_each("items", shop.engine.workflow("part").wait_for_signal("go"))
    for _ in range(159):
        flow = flow.then(nothing)
    payload = {"items": list(range(60)), "odd": "\ud800"} | {f"key{n}": "x" * 3_000 for n in range(100)}
    workflow_id = flow.dispatch(payload)
    shop.engine.run_until_idle()

    text = shop.guarded.http.get(path := f"/workflows/{workflow_id}").text
    assert len(text) < 200_000
    for words in "41 of 200", "all of 60 workflows", "and 30 more", "This is a part of the state", r"\ud800":
        assert words in " ".join(text.split())
    entries = shop.engine.workflow_timeline(workflow_id, newest_first=True)
    assert follow_older(shop.guarded, path, "entry") == [entry.id for entry in entries]
    children = [child.workflow_id for child in shop.engine.list_workflows(parent=workflow_id, limit=100)]
    assert follow_older(shop.guarded, f"/workflows?parent={workflow_id}", "workflow") == children


def test_metrics_gain_workflows_backlogs_and_the_reconciler(shop):
    shop.queuety.workflow("mail").then(nothing, queue="mail").dispatch_many([{}, {}, {}])
    shop.app.tasks["queuety.reconcile"]()

    def current():
        found = metrics(shop.guarded)
        expected = found.get(("queuety_due_jobs", "mail")) == found.get(("queuety_workflows", "running")) == 3
        return expected and found

    found = wait_until(current, "three due jobs in the metrics")
    assert 0 < found["queuety_oldest_due_job_age_seconds", "mail"] < 60
    assert 0 < found["queuety_reconciler_age_seconds",] < 60
    assert found["queuety_failed_cleanups",] == 0
    assert "# HELP flower_events_total" in shop.guarded.http.get("/metrics").text


def test_a_slow_database_freezes_no_other_page(shop, waiting):
    http = shop.guarded.http
    blocked = "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE() AND state LIKE '%lock'"
    with ThreadPoolExecutor(40) as visitors:
        with pymysql.connect(host=HOST, port=shop.mysql.port, user="root", database=shop.database) as locker:
            locker.query("LOCK TABLES queuety_workflows WRITE, queuety_jobs WRITE")
            visits = [visitors.submit(http.get, path) for path in ["/workflows", waiting] * 20]
            wait_until(lambda: len(shop.sql(blocked)) >= 4, "the tab's queries to be stuck")
            for path in "/workers", "/tasks", "/broker", "/api/tasks", "/healthcheck":
                assert http.get(path).status_code == 200
            wait_until(lambda: metrics(shop.guarded)["queuety_metrics_age_seconds",] > 0.4, "stale metrics")
            assert not any(visit.done() for visit in visits)
        assert {visit.result().status_code for visit in visits} == {200}


def test_a_flower_that_it_does_not_fit_works_without_it(shop):
    assert "Redesigned" in shop.misfit.http.get("/tasks").text
    assert shop.misfit.http.get("/metrics").status_code == 200
    assert shop.misfit.http.get("/workflows").status_code == 404
    assert shop.misfit.process.log.count("without the Workflows tab") == 1
    assert "Traceback" not in shop.misfit.process.log


def test_an_application_imports_neither_flower_nor_tornado():
    check = "import sys; assert not {'flower', 'tornado', 'prometheus_client'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", OWN_APP + check], check=True)


def test_a_workflow_without_its_definition_is_shown_and_can_be_cancelled(shop):
    workflow = shop.engine.workflow("orphan").wait_for_signal("never")
    workflow_id = workflow.dispatch({"card": "4111"})
    shop.sql(f"DELETE FROM queuety_definitions WHERE hash = '{workflow.definition.stored.hash}'")

    assert "Definition unreadable" in shop.guarded.http.get("/workflows").text
    page = shop.guarded.http.get(f"/workflows/{workflow_id}").text
    assert "is missing from the database" in page
    assert "4111" in page
    assert shop.guarded.post(f"/workflows/{workflow_id}/cancel").is_redirect
    assert shop.engine.workflow_status(workflow_id).status == "cancelled"
    shop.sql(f"DELETE FROM queuety_workflows WHERE id = {workflow_id}")  # Its cleanup counts as failed.
