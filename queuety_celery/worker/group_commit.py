"""One commit for the threads or greenlets of a process whose attempts end at about the same time."""

import threading

from .boundary import Boundary, Change

_MAX_CHANGES = 200


class GroupCommit:
    """Nobody waits for company: whoever arrives during a commit is part of the next."""

    def __init__(self, boundary: Boundary) -> None:
        self._boundary = boundary
        self._changed = threading.Condition()
        self._queued: list[list[Change]] = []
        self._committing: list[list[Change]] = []

    def commit(self, changes: list[Change]) -> None:
        """`Boundary.commit_shared`, for these changes and those of other threads."""
        with self._changed:
            self._queued.append(changes)
            while self._committing and (changes in self._queued or changes in self._committing):
                self._changed.wait()
            if changes not in self._queued:
                return
            self._queued.remove(changes)
            self._committing, group = [changes], list(changes)
            while self._queued and len(group) + len(self._queued[0]) <= _MAX_CHANGES:
                self._committing.append(self._queued.pop(0))
                group += self._committing[-1]
        try:
            self._boundary.commit_shared(group)
        finally:
            with self._changed:
                self._committing = []
                self._changed.notify_all()
