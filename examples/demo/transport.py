"""kombu's filesystem transport, which stands in for Redis when the demo has no broker."""

import json
from queue import Empty

from kombu.transport import filesystem


class Channel(filesystem.Channel):
    def _get(self, queue):
        try:
            return super()._get(queue)
        except json.JSONDecodeError:
            # kombu can take a message's file before it is written, which would stop the worker.
            # Losing the hint is harmless: the reconciler sends it again.
            raise Empty from None


class Transport(filesystem.Transport):
    Channel = Channel
