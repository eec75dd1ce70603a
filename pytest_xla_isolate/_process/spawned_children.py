"""A test's process: has multiprocessing's new interpreters call a function of ours first.

A fork inherits what we have set up, but the workers of ``xmp.spawn`` start from nothing. Every
``multiprocessing.Process`` carries a copy of its parent's configuration, which is pickled to a
new interpreter. Unpickling an entry of ours there makes the call. Unlike a variable or a
``sitecustomize``, this reaches no program but multiprocessing's own.
"""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any


class _Call:
    """Calls a function when it is unpickled."""

    def __init__(
        self, function: Callable[..., None], arguments: Callable[[], tuple[Any, ...]]
    ) -> None:
        self._function = function
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _call, (self._function, self._arguments())


def _call(function: Callable[..., None], arguments: tuple[Any, ...]) -> _Call:
    function(*arguments)
    return _Call(function, lambda: arguments)  # for the child's own children


@contextlib.contextmanager
def calling(
    name: str, function: Callable[..., None], arguments: Callable[[], tuple[Any, ...]]
) -> Iterator[None]:
    """``arguments`` is asked only if such a process is started."""
    configuration = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    key = f"xla-isolate-{name}"
    configuration[key] = _Call(function, arguments)
    try:
        yield
    finally:
        configuration.pop(key, None)
