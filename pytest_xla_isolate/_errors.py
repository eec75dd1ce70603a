"""Any process: the failures that several parts know of."""

from collections.abc import Callable
from typing import ClassVar

NEVER_RAN = (
    "the test never ran: a pass was reported, but its body was not entered\n\n"
    "A decorator or a hook returned without calling it, or made a coroutine or a generator of it"
    " and did not run that."
)


class Unsupported(RuntimeError):
    """The plugin does not work with this release of a framework."""


class ProcessCrashed(Exception):
    """The test's process died or left early. For ``xfail(raises=ProcessCrashed)``."""

    __module__ = "pytest_xla_isolate"


class ProcessHung(Exception):
    """The test passed its deadline. For ``xfail(raises=ProcessHung)``."""

    __module__ = "pytest_xla_isolate"


class CollectiveError(RuntimeError):
    """The ranks disagree on a collective, or it was given something that it cannot take."""

    __module__ = "pytest_xla_isolate"
    observers: ClassVar[list[Callable[["CollectiveError"], None]]] = []  # told of each new one

    def __init__(self, message: str, says_where: bool = False) -> None:
        super().__init__(message)
        self.says_where = says_where  # it has the ranks' own lines, so a traceback adds nothing
        for observer in self.observers:
            observer(self)


class RankLeft(CollectiveError):
    """A rank that this collective needs has finished or died. Often a secondary failure."""

    __module__ = "pytest_xla_isolate"


class OutlivedItsTest(CollectiveError):
    """The test ended while one of its threads was in a collective."""


def names_a_collective_error(expected: object, error: CollectiveError) -> bool:
    """Whether ``expected``, from ``xfail`` or ``raises``, has a collective's class for the error.

    A wider class, such as RuntimeError, does not count.
    """
    expected = getattr(expected, "expected_exceptions", expected)  # of a pytest.RaisesExc
    return any(
        isinstance(cls, type) and issubclass(cls, CollectiveError) and isinstance(error, cls)
        for cls in (expected if isinstance(expected, tuple) else [expected])
    )
