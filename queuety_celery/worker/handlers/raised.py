"""What a handler's exception asks for, whether it comes alone or in an exception group."""

from msgspec.structs import replace

from ...errors import Failure, PermanentError, RetryLater, UnstorableValue, leaves


def permanent(error: BaseException) -> BaseException | None:
    """The first that no retry can mend. It outranks whatever is beside it, since it would come again."""
    return next((each for each in leaves(error) if isinstance(each, PermanentError | UnstorableValue)), None)


def only_postpones(error: BaseException) -> bool:
    """An error beside a `RetryLater` spends the attempt, or it could be repeated past `max_attempts`."""
    return all(isinstance(each, RetryLater) for each in leaves(error))


def delay(error: BaseException) -> float:
    """The longest wait that a `RetryLater` asks for."""
    return max((each.seconds for each in leaves(error) if isinstance(each, RetryLater)), default=0)


def failure(error: BaseException) -> Failure:
    """A group goes by the name of its permanent error, and its traceback shows the rest."""
    whole, cause = Failure.of(error), permanent(error)
    return whole if cause is None else replace(Failure.of(cause), traceback=whole.traceback)
