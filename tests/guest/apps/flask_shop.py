"""Flask-SQLAlchemy, with the task class of docs/adopting.md."""

import os

from celery import Task
from flask import Flask, g
from flask_sqlalchemy import SQLAlchemy

from queuety_celery import Queuety, step
from tests.guest.shop import insert_order
from tests.guest.support import make_app
from tests.support import ledger

flask_app = Flask("shop")
url = os.environ["QUEUETY_DATABASE_URL"]
flask_app.config["SQLALCHEMY_DATABASE_URI"] = url.replace("mysql:", "mysql+pymysql:")
db = SQLAlchemy(flask_app)


class FlaskTask(Task):
    def __call__(self, *args, **kwargs):
        with flask_app.app_context():
            return self.run(*args, **kwargs)


app = make_app(flask_app.name, task_cls=FlaskTask)
queuety = Queuety(app)


@app.task(name="shop.save_order")
def save_order_task(number):
    ledger.note("order", inherited=g.get("number"))
    g.number = number
    insert_order(db.session, number)


@step(name="flask_shop.save_order")
def save_order(state):
    save_order_task.run(state["number"])
