"""A process that collects: wrappers that last only as long as collection."""

import functools
from collections.abc import Callable, Sequence
from typing import Any


class Patches:
    """Wraps functions, and puts them back. A wrapper that someone has kept then does nothing."""

    def __init__(self) -> None:
        self.active = True
        self._made: list[tuple[object, str, object, object]] = []

    def wrap(self, owners: Sequence[object], name: str, around: Callable[..., Any]) -> None:
        """``around`` gets the real function, and then the call's arguments."""
        real = getattr(owners[0], name)

        @functools.wraps(real)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return around(real, *args, **kwargs) if self.active else real(*args, **kwargs)

        for owner in owners:
            if getattr(owner, name, None) is real:
                setattr(owner, name, wrapper)
                self._made.append((owner, name, real, wrapper))

    def undo(self) -> None:
        self.active = False
        while self._made:
            owner, name, real, wrapper = self._made.pop()
            if getattr(owner, name, None) is wrapper:
                setattr(owner, name, real)
