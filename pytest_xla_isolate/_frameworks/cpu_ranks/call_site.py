"""A rank's process: the line of the user's code that led to a collective."""

import linecache
import sys
import traceback

_LIBRARIES = {"torch", "torch_xla", "contextlib", "pytest_xla_isolate"}


def describe() -> str:
    entry = ""
    for frame, line in traceback.walk_stack(sys._getframe()):
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        package = module.partition(".")[0]
        # Graphs that torch.compile generated have names in angle brackets, and no source.
        if package not in _LIBRARIES and not code.co_filename.startswith("<eval_with_key>"):
            source = linecache.getline(code.co_filename, line).strip()
            return f"{code.co_filename}:{line}: {source}"
        if package == "torch_xla":
            entry = f"{module}.{code.co_name}"
    # Autograd runs hooks in a thread of its own, whose stack has nothing of the user's.
    return f"{entry or 'torch'}, in a backward pass or another thread of torch's"
