"""The pytest process: the one loop in which it waits, for any number of jobs at once.

Threads will not do in a process that forks, and asyncio would leave a running loop in each fork,
where a test may want its own. So this is a small loop for plain coroutines. All that they await
comes down to ``wait``. To cancel one is to raise KeyboardInterrupt in it, as Ctrl-C would.
"""

import math
import select
import time
import types
from collections.abc import Callable, Coroutine, Generator, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

_T = TypeVar("_T")
_LONGEST = 3600.0  # that poll is asked to wait


class _Wait(NamedTuple):
    """What a coroutine is waiting for. The first of these to happen wakes it."""

    deadline: float = -math.inf
    readable: Sequence[int] = ()
    writable: Sequence[int] = ()
    condition: Callable[[], object] = bool


class Task(Generic[_T]):
    """A coroutine that the loop runs."""

    def __init__(self, coroutine: Coroutine[Any, None, _T]) -> None:
        self.coroutine = coroutine
        self.wait = _Wait()
        self.is_done = False
        self.value: _T | None = None
        self.error: BaseException | None = None

    def result(self) -> _T:
        if self.error is not None:
            raise self.error
        return self.value  # type: ignore[return-value]


@types.coroutine
def wait(
    seconds: float = math.inf,
    readable: Sequence[int] = (),
    writable: Sequence[int] = (),
    until: Callable[[], object] = bool,
) -> Generator[_Wait, None, None]:
    """Wait that long, for a descriptor, or until another task has made the condition true."""
    yield _Wait(time.monotonic() + seconds, readable, writable, until)


class Loop:
    """Its tasks make progress only during a call of ``run`` or ``cancel``."""

    def __init__(self) -> None:
        self._tasks: list[Task[Any]] = []

    def start(self, coroutine: Coroutine[Any, None, _T]) -> Task[_T]:
        self._tasks.append(task := Task(coroutine))
        return task

    async def gather(self, coroutines: Iterable[Coroutine[Any, None, _T]]) -> list[_T]:
        """Run them side by side. An error is raised once all have ended."""
        tasks = [*map(self.start, coroutines)]
        await wait(until=lambda: all(task.is_done for task in tasks))
        return [task.result() for task in tasks]

    def run(self, coroutine: Coroutine[Any, None, _T]) -> _T:
        """Ctrl-C, wherever it lands, cancels every task."""
        task = self.start(coroutine)
        try:
            while not task.is_done:
                for ready in self._ready():
                    self._step(ready)
                    if isinstance(ready.error, KeyboardInterrupt):
                        raise ready.error
        except BaseException:
            self.cancel()
            raise
        return task.result()

    def cancel(self) -> None:
        """Return once every task has cleaned up. Another Ctrl-C cuts that short."""
        while self._tasks:
            cancellation = KeyboardInterrupt()
            try:
                for task in [*self._tasks]:
                    self._step(task, cancellation)
                while self._tasks:
                    for ready in self._ready():
                        self._step(ready)
                        error = ready.error
                        if isinstance(error, KeyboardInterrupt) and error is not cancellation:
                            raise error
            except KeyboardInterrupt:
                continue

    def _ready(self) -> list[Task[Any]]:
        waits = [task.wait for task in self._tasks]
        first = min(-math.inf if wait.condition() else wait.deadline for wait in waits)
        poller, masks = select.poll(), dict[int, int]()
        for wait in waits:
            for descriptors, mask in (
                (wait.readable, select.POLLIN),
                (wait.writable, select.POLLOUT),
            ):
                for descriptor in descriptors:
                    masks[descriptor] = masks.get(descriptor, 0) | mask
                    poller.register(descriptor, masks[descriptor])
        active = dict(poller.poll(1000 * min(max(first - time.monotonic(), 0), _LONGEST)))
        now = time.monotonic()
        return [
            task
            for task, wait in zip(self._tasks, waits, strict=True)
            if wait.deadline <= now
            or any(active.get(descriptor, 0) & ~select.POLLOUT for descriptor in wait.readable)
            or any(active.get(descriptor, 0) & ~select.POLLIN for descriptor in wait.writable)
            or wait.condition()
        ]

    def _step(self, task: Task[Any], error: BaseException | None = None) -> None:
        try:
            task.wait = task.coroutine.throw(error) if error else task.coroutine.send(None)
            return
        except StopIteration as stop:
            task.value = stop.value
        except BaseException as raised:
            task.error = raised
        task.is_done = True
        self._tasks.remove(task)
