"""The pytest process: what is to happen when, by name."""

import math
from collections.abc import Callable
from time import monotonic


class Alarms:
    def __init__(self) -> None:
        self._due: dict[str, tuple[float, Callable[[], None]]] = {}

    def set(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        """One that is already set keeps its time."""
        self._due.setdefault(name, (monotonic() + seconds, action))

    def repeat(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        def again() -> None:
            action()
            self.set(name, seconds, again)

        self.set(name, seconds, again)

    def cancel(self, *names: str) -> None:
        for name in names:
            self._due.pop(name, None)

    def first(self) -> str:
        return min(self._due, key=lambda name: self._due[name][0])

    def time_left(self, name: str) -> float:
        return max(self._due[name][0] - monotonic(), 0) if name in self._due else math.inf

    def ring(self, name: str) -> None:
        """Unless it has been cancelled."""
        if name in self._due:
            self._due.pop(name)[1]()
