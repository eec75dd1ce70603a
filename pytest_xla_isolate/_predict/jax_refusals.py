"""A test's process: the text of the section "TPU lowering"."""

import linecache
import os
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from jax._src.source_info_util import is_user_filename

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def refused(error: BaseException, generation: str) -> str:
    """Describe a refused program. Call this while the test's own call is on the stack."""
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
            places.append(_line_of(equation))
    what = equations[-1][1].primitive.name if equations else "this program"
    lines = "".join(dict.fromkeys(places))
    return f"JAX cannot lower {what} for a TPU {generation}:\n{lines}{_in_short(error)}"


def kernel_name(body: Any) -> str:
    """Name a kernel by its function, or by its first line if JAX has wrapped that function."""
    if not _is_users(body.debug_info.func_filename or ""):
        for equation in body.eqns:
            if line := _line_of(equation):
                return line.strip()
    return str(body.debug_info.func_src_info).replace(os.getcwd() + os.sep, "")


def fault_in_a_kernel(fault: str, kernels: list[str]) -> str:
    return f"JAX's TPU interpreter found a fault in {_named(kernels)}{fault}"


def beyond_the_interpreter(error: BaseException, kernels: list[str]) -> str:
    return (
        f"JAX's TPU interpreter cannot run {_named(kernels)}{_in_short(error)}\n"
        "This is a limit of the interpreter. The test may well pass on a TPU."
    )


def ran_in_the_interpreter(kernels: list[str]) -> str:
    return (
        f"JAX's TPU interpreter ran {_named(kernels)}"
        "Its results can differ from a TPU's: it rounds as the CPU does, its random bits are all\n"
        "zero, and memory that was never written holds NaN or the largest integer."
    )


def _named(kernels: list[str]) -> str:
    lines = "".join(f"  {kernel}\n" for kernel in kernels)
    return f"{'this kernel' if len(kernels) == 1 else 'these kernels'}:\n{lines}"


def _being_lowered(error: BaseException | None) -> Iterator[tuple[Any, Any]]:
    """Yield each jaxpr and equation that JAX was lowering when it raised, outermost first."""
    while error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_name == "jaxpr_subcomp" and {"jaxpr", "eqn"} <= {*frame.f_locals}:
                yield frame.f_locals["jaxpr"], frame.f_locals["eqn"]
        error = error.__cause__


def _is_users(path: str) -> bool:
    return bool(path) and is_user_filename(path) and not path.startswith(_PACKAGE)


def _line_of(equation: Any) -> str:
    frames = getattr(equation.source_info.traceback, "frames", ())
    return _users_line((frame.file_name, frame.line_num) for frame in frames)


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
