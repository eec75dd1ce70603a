"""A test's process: what every prediction is asked."""

import abc
from collections import Counter


class Prediction(abc.ABC):
    """One way in which a TPU differs, modelled in one framework.

    It is made once in each process, after the framework's import and before its runtime starts. If
    a private name that it needs is missing, that raises Unsupported or any other exception.
    """

    title: str  # of its section in a failure's report
    preface = ""  # of that section, if it is about the test itself

    def __init__(self) -> None:
        # For the summary, each under a plural noun: "matrix products". Emptied after each test.
        self.checked: Counter[str] = Counter()
        self.unchecked: Counter[str] = Counter()  # the noun says why: "products in callbacks"

    @abc.abstractmethod
    def begin_test(self) -> None:
        """Forget what the test before has done."""

    @abc.abstractmethod
    def explain(self, error: BaseException | None) -> str | None:
        """Return a section for a failed test's report, if this prediction may have caused it."""
