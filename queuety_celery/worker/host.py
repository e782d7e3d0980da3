"""What a runner needs to know of the process around it."""


class Host:
    """A plain process. `broker` has the one for a Celery worker."""

    def stopping(self) -> bool:
        return False

    def interrupted(self, error: BaseException) -> bool:
        """Whether `error` is aimed at the process, as opposed to being the handler's own failure."""
        return isinstance(error, KeyboardInterrupt)
