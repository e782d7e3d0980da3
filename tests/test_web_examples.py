"""The Django and FastAPI examples, each started as its docstring says and used over HTTP."""

import contextlib
import itertools
import json
import re
import subprocess
import sys
from decimal import Decimal

import httpx
import pytest

from tests.support.cluster import ROOT
from tests.support.processes import Process
from tests.support.servers import HOST, free_port
from tests.support.waiting import wait_until

DRAFT = "Here is all that you need to know about heat\n\npumps."


class Site:
    """An example's processes, which learn of the servers through the example's own settings alone."""

    def __init__(self, cluster, name, database_url):
        self.cluster = cluster
        self.port = free_port()
        self.http = cluster.enter_context(
            httpx.Client(base_url=f"http://{HOST}:{self.port}", timeout=30, trust_env=False)
        )
        # So slow a reconciler cannot make up for a hint that was never sent.
        env = cluster.environment(reconcile_seconds=300, lease_seconds=30)
        del env["CELERY_CONFIG_MODULE"], env["QUEUETY_DATABASE_URL"]
        env.pop("DJANGO_SETTINGS_MODULE", None)
        env |= {"DATABASE_URL": database_url, "REDIS_URL": cluster.config["broker_url"]}
        self._options = {"cwd": ROOT / "examples" / name, "env": env}

    def run(self, command):
        subprocess.run([sys.executable, *command.split()], check=True, **self._options)

    def start(self, celery_app, server_command):
        worker = f"-m celery -A {celery_app} worker -c 1 -l INFO --without-mingle --without-gossip"
        self.worker = self._spawn("worker", worker)
        self._spawn("server", server_command).wait_until_ready(self._answers)
        self.worker.wait_until_ready(lambda: " ready." in self.worker.log)

    def _spawn(self, name, command):
        log_path = self.cluster.directory / f"{name}.log"
        return self.cluster.adopt(Process([sys.executable, *command.split()], log_path, **self._options))

    def _answers(self):
        with contextlib.suppress(httpx.ConnectError):
            return self.http.get("/")


@pytest.fixture(scope="module")
def shop(make_module_cluster):
    cluster = make_module_cluster()
    site = Site(cluster, "django_shop", cluster.settings["database_url"])
    site.run("manage.py migrate --run-syncdb")
    site.run("manage.py loaddata products")
    site.start("shop", f"manage.py runserver --noreload {HOST}:{site.port}")
    return site


@pytest.fixture(scope="module")
def review(make_module_cluster):
    """Its database user has only the grants that docs/deploying.md asks for."""
    cluster = make_module_cluster()
    [grants] = re.findall(r"^GRANT (.+) ON ", (ROOT / "docs/deploying.md").read_text(), re.MULTILINE)
    cluster.sql("CREATE USER review IDENTIFIED BY 'secret'")
    cluster.sql(f"GRANT {grants} ON {cluster.database}.* TO review")
    site = Site(
        cluster, "fastapi_review", cluster.settings["database_url"].replace("root@", "review:secret@")
    )
    site.start("workflows", f"-m uvicorn api:api --host {HOST} --port {site.port}")
    return site


def test_a_committed_order_is_charged_and_shipped(shop):
    response = shop.http.post("/orders", data={"product": "kettle", "quantity": 2})

    assert response.status_code == 201
    placed = response.json()
    assert shop.cluster.queuety.result(placed["workflow_id"], timeout=30)["charged"] == Decimal("90.00")
    status = shop.cluster.sql("SELECT status FROM shop_order WHERE id = %s", [placed["order_id"]])
    assert status == [("shipped",)]


def test_a_rolled_back_order_leaves_nothing(shop):
    def place(quantity):
        return shop.http.post("/orders", data={"product": "kettle", "quantity": quantity})

    def rows():
        tables = ["shop_order", "shop_product", "queuety_workflows", "queuety_jobs", "queuety_history"]
        return {table: shop.cluster.sql(f"SELECT * FROM {table}") for table in tables}

    earlier = place(1).json()["workflow_id"]
    shop.cluster.results([earlier])
    before = rows()

    assert place(100).status_code == 409

    assert rows() == before
    later = place(1).json()["workflow_id"]
    assert later > earlier + 1, "The refused order had taken an id, so it got as far as dispatching"
    shop.cluster.results([later])


def start_article(review):
    return review.http.post("/articles", json={"topic": "heat\n\npumps"}).raise_for_status().json()["id"]


def events(response):
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = json.loads(value) if name == "data" else value
        else:
            yield fields
            fields = {}


def test_a_draft_streams_live_and_resumes_from_the_last_event(review):
    # This waits for the tables. A worker frozen while it creates them would keep the server waiting.
    assert review.http.get("/articles/999/draft").status_code == 404
    review.worker.freeze()  # The reader is there before the first word.
    url = f"/articles/{start_article(review)}/draft"
    with review.http.stream("GET", url) as response:
        review.worker.thaw()
        assert response.headers["content-type"].startswith("text/event-stream")
        first = list(itertools.islice(events(response), 3))

    with review.http.stream("GET", url, headers={"Last-Event-ID": first[-1]["id"]}) as response:
        *rest, end = events(response)

    assert "".join(event["data"] for event in first + rest) == f"{DRAFT} "
    assert end == {"event": "end", "data": "complete"}


def test_an_approval_publishes_the_draft_and_counts_once(review):
    workflow_id = start_article(review)
    url = f"/articles/{workflow_id}"
    answer = {"question": wait_until(lambda: review.http.get(url).json()["question"]), "note": "Good"}

    clicks = [review.http.post(f"{url}/approval", json=answer).status_code for _ in range(2)]

    assert clicks == [204, 409]
    assert review.cluster.queuety.result(workflow_id, timeout=30)["approval"] == {"note": "Good"}
    assert review.http.get(url).json() == {"status": "completed", "question": None, "published": DRAFT}


def test_the_stream_of_a_cancelled_article_ends(review):
    review.worker.freeze()
    workflow_id = start_article(review)
    review.cluster.queuety.cancel_workflow(workflow_id)
    review.worker.thaw()

    with review.http.stream("GET", f"/articles/{workflow_id}/draft") as response:
        assert list(events(response)) == [{"event": "end", "data": "abandoned"}]


def test_an_unknown_article_is_not_found(review):
    assert review.http.get("/articles/999/draft").status_code == 404
