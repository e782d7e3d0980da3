"""Time queuety_celery and its peers on throwaway servers, and print medians and ratios."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.figures import UNITS, table
from benchmarks.systems import SYSTEMS
from tests.support.servers import RedisServer

ROOT = Path(__file__).parent.parent


def main():
    options = parse_options()
    samples = {system: {} for system in options.systems}
    for number in range(options.rounds):
        # Each round starts with another system, so that a machine that slows down favours none.
        first = number % len(options.systems)
        for system in options.systems[first:] + options.systems[:first]:
            figures = run_once(system, options)
            for figure, value in figures.items():
                samples[system].setdefault(figure, []).append(value)
            note(
                f"round {number + 1} {system:8}", *(f"{name}={value:.1f}" for name, value in figures.items())
            )
    print(f"\nMedian (range); rounds: {options.rounds}, scale: {options.scale:g}, cores: {os.cpu_count()}\n")
    print(table(samples))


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
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer() as redis,
        SYSTEMS[system].database() as database,
    ):
        environment = {
            # Celery lets these variables override an app's own broker and backend.
            **{name: value for name, value in os.environ.items() if not name.startswith("CELERY_")},
            "BENCH_REDIS": redis.url,
            "BENCH_DATABASE": database,
            "BENCH_FOLDER": folder,
            "BENCH_FIGURES": ",".join(options.figures),
            "BENCH_SCALE": str(options.scale),
        }
        log_path = Path(folder, "output.log")
        with log_path.open("ab") as log:
            command = [sys.executable, "-m", f"benchmarks.on_{system}"]
            client = subprocess.run(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        if client.returncode:
            sys.exit(f"{log_path.read_text()}\nThe run of {system} failed; its output is above.")
        return json.loads(Path(folder, "figures.json").read_text())


def note(*words):
    print(*words, file=sys.stderr)


if __name__ == "__main__":
    main()
