"""Run mixed workflows on real workers while processes are killed and frozen, then check every one."""

import argparse
import contextlib
import logging
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.report import figures, problems_of
from tests.chaos.run import Run, start_cluster


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="picks the mix and faults")
    parser.add_argument("--workflows", type=int, default=10_000)
    arguments = parser.parse_args()
    if arguments.workflows < 1:
        parser.error("--workflows must be at least 1")
    # A developer's own settings must never point this at a real database or broker.
    for name in list(os.environ):
        if name.startswith(("QUEUETY_", "CELERY_")) and not name.startswith("QUEUETY_TEST_"):
            del os.environ[name]

    directory, began = Path(tempfile.mkdtemp(prefix="queuety-chaos-")), time.monotonic()
    logging.basicConfig(filename=directory / "client.log")
    sys.stdout.reconfigure(line_buffering=True)
    print(f"Seed {arguments.seed}. The logs are in {directory}, and are kept if the run fails.")
    with contextlib.ExitStack() as stack:
        cluster = start_cluster(stack, directory)
        run = Run(cluster, arguments.seed, arguments.workflows)
        run.play()
        problems = problems_of(cluster, run)
        print("", *figures(cluster, run), sep="\n")
    if problems:
        sys.exit("\n".join([f"FAILED with {len(problems):,} problems:", *problems[:30]]))
    shutil.rmtree(directory)
    print(
        f"Passed in {time.monotonic() - began:.0f} s: none lost, none stuck, every final state right, "
        "every ledger row exactly once, compensations in order."
    )


if __name__ == "__main__":
    main()
