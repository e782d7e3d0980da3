"""Letting two sides go at nearly the same instant, round after round, from any process."""

import collections
import contextlib
import fcntl
import os
import random
import time
from pathlib import Path

from tests.support.waiting import wait_until

ROUNDS = int(os.environ.get("QUEUETY_TEST_ROUNDS", "25"))
LEFT, RIGHT = "left", "right"

_JITTER = 0.002
_FIRST_STRIDE, _LONGEST_STRIDE = 0.0005, 0.05


def wait_at(line, side):
    """Stand at a `Round`'s line until it is released, and then for this side's handicap."""
    with Path(line).open() as file:
        Path(f"{line}.{side}").touch()
        fcntl.flock(file, fcntl.LOCK_SH)  # The kernel wakes every side at once, which polling would not.
        handicap = float(file.read())
    time.sleep(max(handicap if side == LEFT else -handicap, 0))


class Round:
    """`handicap` is how many seconds the left side starts after the right. It may be negative."""

    def __init__(self, file, handicap):
        self.line = file.name
        self.handicap = handicap
        self._file = file
        fcntl.flock(file, fcntl.LOCK_EX)
        print(handicap, file=file, flush=True)

    def wait_for(self, *sides):
        for side in sides:
            wait_until(Path(f"{self.line}.{side}").exists, f"the {side} side", interval=0.002)

    def release(self, *sides):
        """Let go, once these sides are at the line."""
        self.wait_for(*sides)
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def join(self):
        """Be the right side, against a left one that runs elsewhere."""
        self.release(LEFT)
        wait_at(self.line, RIGHT)


def run_rounds(directory, play):
    """Count the winners of `play(round)`, which checks one round and says whether the left side won it.

    The winner starts later in the next round, and the more so the longer its streak. So the rounds gather
    where the two sides collide, whatever the speed of the machine.
    """
    jitter, wins = random.Random(0), collections.Counter()
    centre, stride, last = 0.0, _FIRST_STRIDE, None
    for number in range(ROUNDS):
        with contextlib.closing((directory / f"line-{number}").open("w")) as file:
            winner = LEFT if play(Round(file, centre + jitter.uniform(-_JITTER, _JITTER))) else RIGHT
        wins[winner] += 1
        stride = min(2 * stride, _LONGEST_STRIDE) if winner == last else max(stride / 4, _FIRST_STRIDE)
        centre, last = centre + (stride if winner == LEFT else -stride), winner
    return wins
