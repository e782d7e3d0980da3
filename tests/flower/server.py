"""A running Flower, and an HTTP client for it."""

import httpx

from tests.support.servers import HOST, free_port

LOGIN = ("operator", "secret")
BASIC_AUTH = f"--basic-auth={':'.join(LOGIN)}"


class Flower:
    """Starts `celery flower`. `ready()` waits for it, so that several can start together."""

    def __init__(self, cluster, *arguments, prefix="", **options):
        port = free_port()
        self.url = f"http://{HOST}:{port}{prefix}"
        if prefix:
            arguments += (f"--url-prefix={prefix}",)
        self.process = cluster.start_celery(
            "flower", f"--address={HOST}", f"--port={port}", *arguments, **options
        )
        self.http = httpx.Client(base_url=self.url, auth=LOGIN, trust_env=False, timeout=30)
        cluster.callback(self.http.close)

    def ready(self):
        self.process.wait_until_ready(self._answers)
        return self

    def _answers(self):
        try:
            return self.http.get("/healthcheck").is_success
        except httpx.ConnectError:
            return False

    def post(self, path, **fields):
        """As a form on one of its pages does."""
        self.http.get("/workflows")
        return self.http.post(path, data={"_xsrf": self.http.cookies["_xsrf"], **fields})
