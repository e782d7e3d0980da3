"""A deployment in miniature: a database, Redis, Celery workers and beat, and a client."""

import contextlib
import functools
import itertools
import os
import sys
from pathlib import Path
from typing import ClassVar

from celery import Celery

from queuety_celery import Queuety
from tests.support.processes import Process
from tests.support.proxy import DatabaseProxy
from tests.support.relay import Relay
from tests.support.servers import MySQLServer, RedisServer

ROOT = Path(__file__).parents[2]

# Short enough to watch a recovery, long enough that a busy machine does not pass for a dead worker.
QUICK_SETTINGS = {"lease_seconds": 2, "reconcile_seconds": 0.5}


class Cluster(contextlib.ExitStack):
    """An empty database and a Redis of its own. Nothing else runs until it is started.

    `settings` are Queuety's, and reach workers through the environment. `celery` is Celery's
    configuration, and reaches them through CELERY_CONFIG_MODULE. With no `mysql` server to share, the
    cluster starts its own.
    """

    live: ClassVar[list] = []

    def __init__(self, directory, *, mysql=None, imports=(), celery=None, **settings):
        super().__init__()
        self.directory = directory
        self.mysql = mysql or self.enter_context(MySQLServer())
        self.redis = self.enter_context(RedisServer())
        self.database = self.mysql.create_database()
        self.settings = {"database_url": self.mysql.url(self.database), **QUICK_SETTINGS, **settings}
        self.config = {"broker_url": f"{self.redis.url}/0", "imports": list(imports), **(celery or {})}
        self.processes = []
        self._numbers = itertools.count(1)
        self.live.append(self)
        self.callback(self.live.remove, self)

    @functools.cached_property
    def app(self):
        """A Celery app in this process, configured like the workers'."""
        app = Celery(set_as_current=False)
        app.conf.update(self.config)
        self.callback(app.close)
        return app

    @functools.cached_property
    def queuety(self):
        """The client, bound to `app`."""
        queuety = Queuety(self.app, **self.settings)
        self.callback(queuety.close)
        return queuety

    def start_worker(self, *arguments, pool="prefork", concurrency=2, queues=None, wait=True, **options):
        """Start `celery worker` and return its `Process`. `options` are those of `start_celery`."""
        worker = self.start_celery(
            "worker",
            f"--pool={pool}",
            f"--concurrency={concurrency}",
            f"--hostname=worker{len(self.processes)}@test",
            *([f"--queues={','.join(queues)}"] if queues else []),
            *("--loglevel=INFO", "--without-mingle", "--without-gossip"),
            *arguments,
            **options,
        )
        if wait:
            worker.wait_until_ready(lambda: " ready." in worker.log)
        return worker

    def start_beat(self, **options):
        beat = self.start_celery("beat", "--loglevel=INFO", **options)
        beat.wait_until_ready(lambda: "beat: Starting" in beat.log)
        return beat

    def start_celery(self, command, *arguments, app="queuety_celery", **options):
        """Start any `celery -A app` command. `options` are those of `environment`."""
        process = Process(
            [sys.executable, "-m", "celery", "-A", app, command, *arguments],
            self.directory / f"{command}-{next(self._numbers)}.log",
            cwd=self.directory,
            env=self.environment(**options),
        )
        return self.adopt(process)

    def adopt(self, process):
        """Show this `Process`'s log if a test fails, and kill it with the cluster."""
        self.processes.append(process)
        self.callback(process.kill)
        return process

    def environment(self, *, celery=None, env=None, **settings):
        """The environment for a process of this cluster, with overrides for that process alone."""
        module = f"celeryconfig_{next(self._numbers)}"
        config = {**self.config, **(celery or {})}
        (self.directory / f"{module}.py").write_text("".join(f"{k} = {v!r}\n" for k, v in config.items()))
        settings = {**self.settings, **settings}
        return {
            **os.environ,
            **{f"QUEUETY_{name.upper()}": str(value) for name, value in settings.items()},
            "CELERY_CONFIG_MODULE": module,
            "PYTHONPATH": os.pathsep.join([str(self.directory), str(ROOT)]),
            "PYTHONUNBUFFERED": "1",
            "C_FORCE_ROOT": "1",
            **(env or {}),
        }

    def start_relay(self, **options):
        """Pass every message through a `Relay`. Call it before starting workers."""
        self.config["broker_read_url"] = f"{self.redis.url}/1"
        return self.enter_context(Relay(self.redis.client(0), self.redis.client(1), **options))

    def start_proxy(self):
        """Reach the database through a `DatabaseProxy`. Call it before using `queuety` or workers."""
        proxy = self.enter_context(DatabaseProxy(self.mysql.port))
        self.settings["database_url"] = proxy.url(self.database)
        return proxy

    def sql(self, statement, parameters=None):
        """Run one statement on the cluster's database and return its rows."""
        return self.mysql.execute(statement, parameters, database=self.database)

    def results(self, workflow_ids, timeout=60):
        return [self.queuety.result(workflow_id, timeout=timeout) for workflow_id in workflow_ids]
