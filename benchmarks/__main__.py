"""Time queuety_celery and its peers on throwaway servers, and print medians and ratios."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.figures import SETUPS, UNITS, tables
from benchmarks.relay import Relay, added_round_trip
from benchmarks.systems import SYSTEMS
from tests.support.servers import RedisServer

ROOT = Path(__file__).parent.parent


def main():
    options = parse_options()
    samples = {system: {} for system in options.systems}
    runs_on = {system: SYSTEMS[system].runs_on() for system in options.systems}
    for number in range(options.rounds):
        # Each round starts with another system, so that a machine that slows down favours none.
        first = number % len(options.systems)
        for system in options.systems[first:] + options.systems[:first]:
            figures = run_once(SYSTEMS[system], options)
            for figure, value in figures.items():
                samples[system].setdefault(figure, []).append(value)
            note(
                f"round {number + 1} {system:15}", *(f"{name}={value:.1f}" for name, value in figures.items())
            )
    print(f"\nMedian (range); rounds: {options.rounds}, scale: {options.scale:g}, cores: {os.cpu_count()}")
    if "remote" in options.figures:
        print(f"The relay of `remote` adds {added_round_trip() * 1000:.2f} ms to a round trip, when idle.")
    for table in tables(samples, runs_on):
        print(f"\n{table}")


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, help="default: all that are installed")
    parser.add_argument("--figures", nargs="+", choices=UNITS, default=list(UNITS), help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each system (default: 5)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the amount of work (default: 1)")
    options = parser.parse_args()
    if options.rounds < 1 or options.scale <= 0:
        parser.error("--rounds and --scale must be greater than 0")
    for name, system in SYSTEMS.items():
        if not system.installed and options.systems is None:
            note(f"Leaving out {name}: it needs {system.needs}.")
        elif not system.installed and name in options.systems:
            parser.error(f"{name} needs {system.needs}")
    options.systems = options.systems or [name for name, system in SYSTEMS.items() if system.installed]
    return options


def run_once(system, options):
    """One run on servers of its own, so that it pays for no other run's data or background work."""
    setups = {"shared": [figure for figure in options.figures if figure not in SETUPS]}
    setups |= {setup: [setup] for setup in system.setups if setup in options.figures}
    figures = {}
    if not any(setups.values()):
        return figures
    with system.server() as server:
        for setup in filter(setups.get, setups):
            with ExitStack() as running:
                database = system.new_database(server, f"bench_{setup}")
                if setup == "remote":
                    relay = running.enter_context(Relay(server.port))
                    database = database.replace(f":{server.port}/", f":{relay.port}/")
                figures |= run_client(system, database, setup, setups[setup], options.scale)
    return figures


def run_client(system, database, setup, figures, scale):
    with tempfile.TemporaryDirectory() as folder, RedisServer() as redis:
        environment = {
            # Celery lets these variables override an app's own broker and backend.
            **{name: value for name, value in os.environ.items() if not name.startswith("CELERY_")},
            "BENCH_REDIS": redis.url,
            "BENCH_DATABASE": database,
            "BENCH_FOLDER": folder,
            "BENCH_SETUP": setup,
            "BENCH_FIGURES": ",".join(figures),
            "BENCH_SCALE": str(scale),
            "BENCH_TUNED": "1" if system.tuned else "",
        }
        log_path = Path(folder, "output.log")
        with log_path.open("ab") as log:
            command = [sys.executable, "-m", system.module]
            client = subprocess.run(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        if client.returncode:
            sys.exit(f"{log_path.read_text()}\n{system.module} failed at {', '.join(figures)}. See above.")
        return json.loads(Path(folder, "figures.json").read_text())


def note(*words):
    print(*words, file=sys.stderr)


if __name__ == "__main__":
    main()
