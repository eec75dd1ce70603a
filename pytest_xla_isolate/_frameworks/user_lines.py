"""Any process: finds the user's own line in a stack, below the frames of the frameworks."""

import linecache
import os
import sys
import traceback
from types import FrameType

_START = os.path.join(os.getcwd(), "")
_LIBRARIES = {"torch", "torch_xla", "jax", "contextlib", "pytest_xla_isolate"}


def user_line(innermost: FrameType | None) -> str | None:
    """Such as ``test_it.py:7: print(loss.item())``."""
    for frame, line in traceback.walk_stack(innermost) if innermost else ():
        package, file = _module(frame).partition(".")[0], frame.f_code.co_filename
        # Graphs that torch.compile generated have names in angle brackets, and no source.
        if package not in _LIBRARIES and not file.startswith("<eval_with_key>"):
            return f"{file.removeprefix(_START)}:{line}: {linecache.getline(file, line).strip()}"
    return None


def call_site() -> str:
    """The calling thread's line, or else where it entered torch_xla."""
    if line := user_line(sys._getframe()):
        return line
    # Autograd runs hooks in a thread of its own, whose stack has nothing of the user's.
    entry = "torch"
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _module(frame).startswith("torch_xla."):
            entry = f"{_module(frame)}.{frame.f_code.co_name}"
    return f"{entry}, in a backward pass or another thread of torch's"


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
