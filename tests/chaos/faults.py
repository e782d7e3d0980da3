"""The processes under test, and what is done to them. Each fault returns once its victim is back."""

import contextlib
import os
import signal
import time

from tests.support.waiting import wait_until

LEASE_SECONDS = 2


class Deployment:
    def __init__(self, cluster, random):
        self.cluster = cluster
        self.random = random
        self._killed = []
        self.beat = cluster.start_beat()
        self.workers = [cluster.start_worker(), cluster.start_worker()]

    def kill_pool_child(self):
        os.kill(self._pool_child(), signal.SIGKILL)

    def freeze_pool_child(self):
        pid = self._pool_child()
        os.kill(pid, signal.SIGSTOP)
        self._outlast_a_lease()
        with contextlib.suppress(ProcessLookupError):  # Celery kills a child that was frozen as it started.
            os.kill(pid, signal.SIGCONT)

    def kill_worker(self):
        self._kill_process(self.workers.pop(self.random.randrange(len(self.workers))))
        self.workers.append(self.cluster.start_worker())

    def freeze_worker(self):
        self._freeze(self.random.choice(self.workers))

    def kill_beat(self):
        self._kill_process(self.beat)
        self.beat = self.cluster.start_beat()

    def freeze_beat(self):
        self._freeze(self.beat)

    def kill_redis(self):
        self._kill(self.cluster.redis)

    def freeze_redis(self):
        self._freeze(self.cluster.redis)

    def kill_database(self):
        self._kill(self.cluster.mysql)

    def freeze_database(self):
        self._freeze(self.cluster.mysql)

    def exited(self):
        """The processes that ended although no fault was aimed at them."""
        return [each for each in self.cluster.processes if not each.running and each not in self._killed]

    def _kill_process(self, process):
        if process.running:
            self._killed.append(process)
        process.kill()

    def _kill(self, server):
        server.kill()
        time.sleep(self.random.uniform(0, 1))
        server.start()

    def _freeze(self, victim):
        victim.freeze()
        self._outlast_a_lease()
        victim.thaw()

    def _outlast_a_lease(self):
        time.sleep(LEASE_SECONDS * self.random.uniform(1.2, 2))

    def _pool_child(self):
        worker = self.random.choice(self.workers)

        def children():
            found = []
            for path in sorted(self.cluster.directory.glob(f"child-{worker.pid}-*.pid")):
                with contextlib.suppress(ValueError, ProcessLookupError):  # Being written, or replaced.
                    if os.getpgid(pid := int(path.read_text())) == worker.pid:
                        found.append(pid)
            return found

        return self.random.choice(wait_until(children, "a pool child"))


FAULTS = [name for name in vars(Deployment) if name.startswith(("kill_", "freeze_"))]
