"""Run queuety_celery at large sizes on throwaway servers, and print each figure beside its target."""

import argparse
import os
import sys
import time

from benchmarks.figures import markdown
from benchmarks.scale import breadth, capacity, fan_outs, million, recovery, sleepers

# A scenario takes a function that scales an amount of work, opens its sites, and yields `Figure`s.
SCENARIOS = {
    "for_each": fan_outs.for_each,
    "children": fan_outs.children,
    "sleepers": sleepers.sleepers,
    "delay": sleepers.delay,
    "recovery": recovery.recovery,
    "million": million.million,
    "slots": capacity.slots,
    "database_cpu": capacity.database_cpu,
    "breadth": breadth.breadth,
}


def main():
    options = parse_options()
    # Celery lets these variables override an app's own broker and backend.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    figures = []
    for name in options.scenarios or SCENARIOS:
        start = time.monotonic()
        for figure in SCENARIOS[name](lambda count: max(1, round(count * options.scale))):
            figures.append(figure)
            print(f"{name}: {figure.name}: {figure.shown}", file=sys.stderr)
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    print(f"\nScale: {options.scale:g}, cores: {os.cpu_count()}\n")
    print(markdown(["Figure", "Measured", "Target", "Met"], [figure.row for figure in figures]))


def parse_options():
    known = ", ".join(SCENARIOS)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="scenario", help=f"any of {known} (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the amount of work (default: 1)")
    options = parser.parse_args()
    if unknown := [name for name in options.scenarios if name not in SCENARIOS]:
        parser.error(f"there is no scenario {unknown[0]!r}: choose from {known}")
    if options.scale <= 0:
        parser.error("--scale must be greater than 0")
    return options


if __name__ == "__main__":
    main()
