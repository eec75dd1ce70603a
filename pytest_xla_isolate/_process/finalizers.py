"""A fork, at its exit: finds the objects whose finalizers leave a file as it should be.

Python finalizes most objects as it shuts down. That completes an archive which was left open, and
removes a temporary file. A fork skips the shutdown, so it has to find these objects itself.
"""

import gc
import io
import sys
import traceback
import types
from typing import Any

_SHARED = (type, types.ModuleType, types.FunctionType)  # which lead to nearly every object


def due(objects: list[Any]) -> list[Any]:
    """Those of these objects that are to be finalized, each before those that it writes to."""
    kinds = {id(type(value)): type(value) for value in objects}
    wanted = {key for key, kind in kinds.items() if _finishes_a_file(kind)}
    left = {id(value): value for value in objects}
    # Python finalizes nothing that a daemon thread holds. Closing it could wait for a read.
    here = sys._getframe()  # gevent replaces ``get_ident``
    stacks = [top for top in sys._current_frames().values() if top is not here]
    frames = [frame for top in stacks for frame, _ in traceback.walk_stack(top)]
    _take([value for frame in frames for value in [*frame.f_locals.values()]], left)
    found = _take([value for value in objects if id(type(value)) in wanted], left)
    return [value for value in found if id(type(value)) in wanted]


def _finishes_a_file(kind: type) -> bool:
    def has(name: str) -> bool:
        return any(name in vars(base) for base in kind.__mro__)

    if kind is io.FileIO or kind is io.BufferedRWPair:  # a socket's, which a thread may be reading
        return False
    return has("__del__") and (has("write") or kind.__module__ == "tempfile")


def _take(holders: list[Any], left: dict[int, Any]) -> list[Any]:
    """Take these out of ``left``, with all that they hold. Each comes before what it holds."""
    taken, stack = [], [(holder, False) for holder in holders[::-1]]
    while stack:
        value, is_done = stack.pop()
        if is_done:
            taken.append(value)
        elif left.pop(id(value), None) is not None and not issubclass(type(value), _SHARED):
            stack += [(value, True), *((held, False) for held in gc.get_referents(value))]
    return taken[::-1]
