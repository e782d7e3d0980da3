"""The web process of a host app: `python -m tests.guest.apps.web APP PORT` serves the app's functions."""

import importlib
import sys
from xmlrpc.server import SimpleXMLRPCServer

from tests.support.servers import HOST

if __name__ == "__main__":
    app = importlib.import_module(f"tests.guest.apps.{sys.argv[1]}")
    getattr(app, "start_web", lambda: None)()
    with SimpleXMLRPCServer((HOST, int(sys.argv[2])), allow_none=True, logRequests=False) as server:
        server.register_instance(app)
        print("Serving")
        server.serve_forever()
