"""A throwaway RabbitMQ. It, Erlang's distribution and a private epmd listen on loopback only."""

import os
import socket

import amqp

from tests.support.processes import Process
from tests.support.servers import HOST, Server, find_program, free_port

# Debian's /usr/sbin/rabbitmq-server is a wrapper that switches to the system's user and folders.
DEBIAN_PROGRAMS = "/usr/lib/rabbitmq/bin"


class RabbitMQServer(Server):
    _epmd = None

    @property
    def url(self):
        return f"amqp://guest:guest@{HOST}:{self.port}//"

    def close(self):
        if self._epmd:
            self._epmd.kill()
        super().close()

    def _install(self):
        (self.directory / "rabbitmq.conf").write_text(f"listeners.tcp.1 = {HOST}:{self.port}\n")
        # Left to itself, Erlang starts an epmd that listens everywhere and outlives the server.
        self._epmd_port = free_port()
        command = [find_program("epmd"), "-address", HOST, "-port", self._epmd_port]
        self._epmd = Process(command, self.directory / "epmd.log")
        self._epmd.wait_until_ready(self._epmd_answers)

    def _epmd_answers(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self._epmd_port)) == 0

    def _command(self):
        variables = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "HOME": self.directory,
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": self._epmd_port,
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": "queuety@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CONF_ENV_FILE": self.directory / "rabbitmq-env.conf",
            "RABBITMQ_CONFIG_FILE": self.directory / "rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.directory / "advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.directory / "enabled_plugins",
            "RABBITMQ_MNESIA_BASE": self.directory / "data",
            "RABBITMQ_LOG_BASE": self.directory,
            "RABBITMQ_LOGS": "-",
        }
        program = find_program("rabbitmq-server", beside=DEBIAN_PROGRAMS)
        return ["env", "-i", *(f"{name}={value}" for name, value in variables.items()), program]

    def _answers(self):
        try:
            with amqp.Connection(f"{HOST}:{self.port}", connect_timeout=5):
                return True
        except OSError:
            return False
