"""The pytest process: ends what is left of an attempt.

Stopping escalates. A process is asked to tear down; if it does not react, or its teardown
takes too long, it gets SIGTERM; and then SIGKILL. Every wait here has a limit.
"""

import signal
from collections.abc import Callable
from time import monotonic

from .. import _events
from .._process import tree
from .._process.traces import STOP_SIGNAL
from .listener import Listener

_TO_REACT = 0.8
_TO_TEAR_DOWN = 3.0
_TO_TERMINATE = 0.3
_TO_ANSWER = 3.0  # for the template, once there is nothing left to wait for


def interrupt(listener: Listener, done: Callable[[], bool]) -> None:
    """Only ask, and wait for as long as ``stop`` would."""
    _ask(listener)
    listener.wait(_TO_REACT, lambda: not _not_reacting(listener))
    if not _not_reacting(listener):
        listener.wait(_TO_TEAR_DOWN - _TO_REACT, done)


def stop(listener: Listener) -> None:
    """Return once the group is gone."""
    group = listener.group
    if listener.has_heard(_events.OverLimit):
        tree.send(group.processes(), signal.SIGKILL)  # they may still be growing
    _ask(listener)
    _escalate(listener, lambda: _not_reacting(listener), _TO_REACT)
    _escalate(listener, listener.running, _TO_TEAR_DOWN - _TO_REACT)
    limit = monotonic() + tree.KILL_LIMIT
    while not group.gone and monotonic() < limit:
        dying = bool(listener.running()) and any(map(tree.is_alive, group.processes()))
        listener.wait(_TO_ANSWER)
        if not dying:
            break
    if not group.gone:
        for index, news in group.abandon("it outlasted SIGKILL, or the template froze"):
            listener.note(index, news)


def _ask(listener: Listener) -> None:
    for index in listener.running():
        listener.note(index, _events.Stopped())
    listener.group.signal(listener.running(), STOP_SIGNAL)


def _not_reacting(listener: Listener) -> list[int]:
    return [index for index in listener.running() if listener.phases[index] != "teardown"]


def _escalate(listener: Listener, late: Callable[[], list[int]], patience: float) -> None:
    for seconds, number in ((patience, signal.SIGTERM), (_TO_TERMINATE, signal.SIGKILL)):
        listener.wait(seconds, lambda: not late())
        listener.group.signal(late(), number)
