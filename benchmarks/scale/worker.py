"""The app that a site's worker runs."""

import os

from celery import Celery

from queuety_celery import Queuety

app = Celery("scale", broker=os.environ["BENCH_BROKER"], include=["benchmarks.scale.steps"])
queuety = Queuety(app, database_url=os.environ["BENCH_DATABASE"])
