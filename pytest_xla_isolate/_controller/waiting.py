"""The pytest process: tells ranks that wait for a failed peer from ranks that hang by themselves.

After an expected failure, the first are stopped and the second fail the test. Our own collectives
need none of this: they raise once a peer has left. A library's rendezvous shows in the stack. A
TPU's collective shows nowhere, so there it takes a long standstill.
"""

import enum

from .. import _frameworks
from .._diagnostics import stacks
from .._model.attempt import Dump
from .._process.snapshot import Glimpse

_IN_A_LIBRARY = 0.5  # seconds without a change
_SPINNING = 5.0
_ON_A_TPU = 30.0
_IDLE = 0.1  # of a core


class Standstill(enum.Enum):
    """What ranks whose stacks do not change are waiting for."""

    FOR_A_PEER = enum.auto()
    UNEXPLAINED = enum.auto()


class WaitDetector:
    """Compares each look at the ranks with the one since which their stacks have been the same."""

    def __init__(self, on_a_tpu: bool) -> None:
        self._on_a_tpu = on_a_tpu
        self._since: tuple[float, list[Glimpse]] = (0.0, [])

    def standstill(self, glimpses: list[Glimpse], now: float) -> Standstill | None:
        began, first = self._since
        if not glimpses or [glimpse.stacks for glimpse in glimpses] != [
            glimpse.stacks for glimpse in first
        ]:
            self._since = now, glimpses
            return None
        still = now - began
        idle = all(b.cpu - a.cpu < _IDLE * still for a, b in zip(first, glimpses, strict=True))
        if still < (_ON_A_TPU if self._on_a_tpu else _IN_A_LIBRARY if idle else _SPINNING):
            return None
        is_a_wait = idle and (self._on_a_tpu or all(map(_is_in_a_rendezvous, glimpses)))
        return Standstill.FOR_A_PEER if is_a_wait else Standstill.UNEXPLAINED


def _is_in_a_rendezvous(glimpse: Glimpse) -> bool:
    innermost = [frames[0].file for frames in stacks.distinct(Dump(stacks=glimpse.stacks))]
    return any(
        framework.waits_for_peers_in in file for framework in _frameworks.ALL for file in innermost
    )
