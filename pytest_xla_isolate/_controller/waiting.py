"""The pytest process: tells ranks that wait for a failed peer from ranks that hang by themselves.

After an expected failure, the first are stopped and the second fail the test. Our own collectives
need none of this: they raise once a peer has left. A library's rendezvous shows in the stack. A
TPU's collective shows nowhere, so there it takes a long standstill.
"""

from .. import _frameworks
from .._diagnostics import stacks
from .._model.attempt import Dump
from .._process.snapshot import Glimpse

_IN_A_LIBRARY = 0.5  # seconds without a change
_ON_A_TPU = 30.0
_IDLE = 0.1  # of a core


class WaitDetector:
    """Compares each look at the ranks with the one since which their stacks have been the same."""

    def __init__(self, on_a_tpu: bool) -> None:
        self._on_a_tpu = on_a_tpu
        self._since: tuple[float, list[Glimpse]] = (0.0, [])

    def all_wait(self, glimpses: list[Glimpse], now: float) -> bool:
        began, first = self._since
        if not glimpses or [each.stacks for each in glimpses] != [each.stacks for each in first]:
            self._since = now, glimpses
            return False
        still = now - began
        return all(
            (still >= _IN_A_LIBRARY and _is_in_a_rendezvous(last))
            or (self._on_a_tpu and still >= _ON_A_TPU and last.cpu - before.cpu < _IDLE * still)
            for before, last in zip(first, glimpses, strict=True)
        )


def _is_in_a_rendezvous(glimpse: Glimpse) -> bool:
    innermost = [frames[0].file for frames in stacks.distinct(Dump(stacks=glimpse.stacks))]
    return any(each.waits_for_peers_in in file for each in _frameworks.ALL for file in innermost)
