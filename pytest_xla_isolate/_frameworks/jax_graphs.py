"""A test's process: keeps the programs that JAX asks XLA for, so that a budget can compare them.

XLA's own dumps would not do, since it writes none for a program that comes from a cache.
"""

import contextlib
import functools
import sys
from typing import Any

from .base import Graph

_LARGEST = 2**20  # bytes. A larger program is mostly constants, which would fill the memory


def record_into(graphs: list[Graph]) -> None:
    """Call this once, after JAX's import. It does nothing if JAX lacks the function to wrap."""
    compiler: Any = sys.modules.get("jax._src.compiler")
    if (theirs := getattr(compiler, "compile_or_get_cached", None)) is None:
        return

    @functools.wraps(theirs)
    def recording(backend: Any, module: Any, *rest: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        with contextlib.suppress(Exception):
            code = sys.modules["jax._src.interpreters.mlir"].module_to_bytecode(module)
            graphs.append(functools.partial(_text, code) if len(code) < _LARGEST else str)
        return theirs(backend, module, *rest, **keywords)

    compiler.compile_or_get_cached = recording


def _text(code: bytes) -> str:
    with contextlib.suppress(Exception):
        convert = sys.modules["jax._src.lib"]._jax.mlir.mlir_module_to_xla_computation
        return str(convert(code, use_tuple_args=False).get_hlo_module().to_string())
    return ""
