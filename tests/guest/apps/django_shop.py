"""A Django project with django-structlog. Celery's own Django support closes its connections."""

import asyncio
import functools
import os

import django
import structlog
from asgiref.sync import sync_to_async
from django.db import connection, models
from django.http import JsonResponse
from django.test import Client
from django.urls import path
from django_structlog.celery.steps import DjangoStructLogInitStep

from queuety_celery import Queuety, step
from tests.guest import journey, shop  # noqa: F401 (registers the steps)
from tests.guest.support import make_app
from tests.support import ledger

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.guest.apps.django_settings"

app = make_app("shop")
app.steps["worker"].add(DjangoStructLogInitStep)
queuety = Queuety(app)
log = structlog.get_logger("shop")

flow = journey.define(app, queuety, lambda stop: log.info("visit", stop=stop))


@app.task(name="shop.price")
def use_connection_task(number):
    with connection.cursor() as cursor:
        cursor.execute("SELECT @customer")
        ledger.note("connection", inherited=cursor.fetchone()[0])
        cursor.execute("SET @customer = %s", [number])


@step(name="django_shop.use_connection")
def use_connection(state):
    use_connection_task.run(state["number"])


@functools.cache
def sessions():
    """A model can be defined only once Django is set up."""

    class Session(models.Model):
        id = models.BigIntegerField(primary_key=True)

        class Meta:
            app_label = "shop"
            db_table = "own_session"

    return Session.objects


@step(name="django_shop.query_async", max_attempts=1)
async def query_async(state):
    ways = {
        "orm": sessions().aget,
        "to_thread": lambda: asyncio.to_thread(sessions().get),
        "any_thread": sync_to_async(sessions().get, thread_sensitive=False),
    }
    session = await ways[state["way"]]()
    ledger.note("session", id=session.id)
    if state.get("hold"):
        await sync_to_async(ledger.gate)()


left_tasks = []


@step(name="django_shop.query_afterwards")
async def query_afterwards(state):
    async def linger():
        await asyncio.sleep(0.05)
        ledger.note("session", id=(await sessions().aget()).id)

    left_tasks.append(asyncio.create_task(linger()))


ACTIONS = {
    "journey": lambda: flow.dispatch(),
    "approve": lambda workflow_id: queuety.approve_workflow(workflow_id),
    "dispatch": lambda handler: queuety.workflow("order").then(handler).dispatch(),
    "ordinary": lambda: app.send_task("host.task").id,
}


def view(request, action):
    result = ACTIONS[action](**request.POST.dict())
    return JsonResponse([result, structlog.contextvars.get_contextvars()["request_id"]], safe=False)


urlpatterns = [path("<action>", view)]


def start_web():
    django.setup()


def post(action, data=None):
    """Make a request, and return the action's result and the request's id."""
    return Client().post(f"/{action}", data).json()


def dispatch_journey():
    return post("journey")


def approve(workflow_id):
    return post("approve", {"workflow_id": workflow_id})[1]
