"""Waiting on a condition, in place of sleeping."""

import time


def wait_until(condition, what=None, *, timeout=30.0, interval=0.02):
    """Return the first truthy value of `condition()`, or fail saying `what` never came."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout:g} s for {what or condition}")
        time.sleep(interval)
    return value
