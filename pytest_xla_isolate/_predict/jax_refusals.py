"""A test's process: the text of the section "TPU lowering"."""

import linecache
import os
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from jax._src.source_info_util import is_user_filename

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def refused(error: BaseException, generation: str) -> str:
    """Call it while the test's own call is on the stack."""
    equations = list(_being_lowered(error))
    stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
    places = [
        _users_line((code.co_filename, n) for code, n in stack if code.co_name.startswith("test")),
        _users_line((code.co_filename, n) for code, n in stack),
    ]
    is_own = False
    for jaxpr, equation in equations:
        # A jitted function of JAX's remembers its first caller, who may be another test.
        about = jaxpr.debug_info
        is_own = _is_users(about.func_filename or "") or (is_own and about.traced_for != "jit")
        if is_own:
            frames = getattr(equation.source_info.traceback, "frames", ())
            places.append(_users_line((frame.file_name, frame.line_num) for frame in frames))
    what = equations[-1][1].primitive.name if equations else "this program"
    lines = "".join(dict.fromkeys(places))
    return f"JAX cannot lower {what} for a TPU {generation}:\n{lines}{_in_short(error)}"


def failed_in_the_interpreter(error: BaseException, kernel: str) -> str:
    return (
        f"The kernel {kernel} can be lowered for a TPU, but failed in JAX's TPU interpreter:\n"
        f"{_in_short(error)}"
    )


def _being_lowered(error: BaseException | None) -> Iterator[tuple[Any, Any]]:
    """Each equation with its jaxpr, outermost first, from the variables of JAX's frames."""
    while error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_name == "jaxpr_subcomp" and {"jaxpr", "eqn"} <= {*frame.f_locals}:
                yield frame.f_locals["jaxpr"], frame.f_locals["eqn"]
        error = error.__cause__


def _is_users(path: str) -> bool:
    return bool(path) and is_user_filename(path) and not path.startswith(_PACKAGE)


def _users_line(innermost_first: Iterable[tuple[str, int]]) -> str:
    for path, line in innermost_first:
        if _is_users(path):
            short = path.removeprefix(os.getcwd() + os.sep)
            return f"  {short}:{line}: {linecache.getline(path, line).strip()}\n"
    return ""


def _in_short(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    # An error in a callback comes back with its traceback as text.
    if "Traceback (most recent call last)" in lines[0]:
        return next(line for line in reversed(lines) if not line.startswith(" "))
    return f"{type(error).__name__}: {lines[0]}"
