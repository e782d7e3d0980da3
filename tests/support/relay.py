"""A stop on the way from publishers to workers, where a test can watch and repeat messages."""

import json
import threading
import uuid

from kombu.transport.redis import PRIORITY_STEPS, Channel


class Relay:
    """Moves the messages of `queues` from the Redis database `source` to `target`, `copies` times each.

    `on_hint(headers)` is called before a hint is passed on, and `hints` keeps the headers of all of them.
    """

    def __init__(self, source, target, *, queues=("celery",), copies=1, on_hint=lambda headers: None):
        self.hints = []
        self._source, self._target = source, target
        self._copies, self._on_hint = copies, on_hint
        self._lists = [f"{q}{Channel.sep}{step}" if step else q for step in PRIORITY_STEPS for q in queues]
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        self._source.close()
        self._target.close()

    def _run(self):
        while not self._stopping.is_set():
            if popped := self._source.brpop(self._lists, timeout=0.1):
                self._pass_on(popped[0], json.loads(popped[1]))

    def _pass_on(self, key, message):
        if message["headers"]["task"] == "queuety.run":
            self._on_hint(message["headers"])
            self.hints.append(message["headers"])
        for _ in range(self._copies):
            # Kombu tracks a delivery by its tag. The task's id stays, as in a real redelivery.
            message["properties"]["delivery_tag"] = str(uuid.uuid4())
            self._target.lpush(key, json.dumps(message))
