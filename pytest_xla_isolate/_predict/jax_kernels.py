"""A test's process: lowers Pallas kernels with Mosaic, and runs them in JAX's TPU interpreter.

The interpreter has one memory for the process, and keeps kernels apart with an ordered effect. To
add that effect while tracing would break what a TPU allows, such as a kernel under ``checkpoint``.
So a kernel becomes a callback that interprets it under a lock. One that talks to other devices
cannot wait for a lock, and is interpreted in its program.
"""

import functools
import importlib
import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import callback, core, dispatch
from jax._src.interpreters import mlir
from jax._src.lib.mlir.dialects import hlo
from jax._src.pallas.mosaic import tpu_info
from jax._src.pallas.mpmd import mpmd_map_p
from jax._src.pallas.pallas_call import pallas_call_p

from . import jax_refusals
from .prediction import Prediction

# JAX's name for a device of each generation, and its cores.
_DEVICES = {
    "v2": ("TPU v2", 1),
    "v3": ("TPU v3", 1),
    "v4": ("TPU v4", 2),
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5", 2),
    "v6e": ("TPU v6 lite", 1),
    "v7": ("TPU7x", 1),
}


class Kernels:
    """The lowering rules of Pallas's primitives, for both of a program's lowerings."""

    def __init__(
        self,
        generation: str,
        counts: Prediction,
        as_ours: Callable[[], AbstractContextManager[None]],
        note: Callable[[str], object],
    ) -> None:
        self._counts, self._as_ours, self._note = counts, as_ours, note
        self._one_at_a_time = threading.Lock()
        self._rules = {p: mlir._lowerings[p].rule for p in (pallas_call_p, mpmd_map_p)}
        self._ordered, self._tokens = callback._OrderedIOEffect, dispatch.runtime_tokens
        self._names_an_axis = core.NamedAxisEffect
        self.tpu_rules = tuple((p, functools.partial(self._for_a_tpu, p)) for p in self._rules)
        self.cpu_rules = ((pallas_call_p, self._for_the_cpu),)
        kind, cores = _DEVICES[generation]
        has_platform = "platform" in inspect.signature(jax.sharding.AbstractDevice).parameters
        device = jax.sharding.AbstractDevice(kind, cores, *["tpu"] * has_platform)  # since 0.10.1
        with jax.sharding.use_abstract_mesh(
            jax.sharding.AbstractMesh((), (), abstract_device=device)
        ):
            sizes = tpu_info.get_tpu_info()
        # Mosaic and pipelines look up tile sizes here, in a table, for a device that is no TPU.
        tpu_info.registry.setdefault("cpu", lambda: sizes)

    def _for_a_tpu(self, primitive: Any, ctx: Any, *operands: Any, **params: Any) -> Any:
        __tracebackhide__ = True
        if _is_for_a_gpu(params):
            self._counts.unchecked["Pallas kernels for GPUs"] += 1
        else:
            self._counts.checked["Pallas kernels"] += 1
            params |= {"interpret": False, "debug": False}
        results = self._rules[primitive](ctx, *operands, **params)
        if ctx.tokens_out is None:  # an interpreter's effects
            ctx.set_tokens_out(ctx.tokens_in)
        return results

    def _for_the_cpu(self, ctx: Any, *operands: Any, **params: Any) -> Any:
        lower = self._rules[pallas_call_p]
        if params["interpret"] or _is_for_a_gpu(params):
            return lower(ctx, *operands, **params)
        params["interpret"] = _pallas_tpu().InterpretParams()
        if self._can_run_alone(ctx, params["jaxpr"]):
            return mlir.lower_fun(self._as_a_callback(ctx.avals_out, params))(ctx, *operands)
        tokens = mlir.TokenSet({self._ordered: hlo.create_token()})
        return lower(ctx.replace(tokens_in=tokens), *operands, **params)

    def _can_run_alone(self, ctx: Any, kernel: Any) -> bool:
        return not any(
            isinstance(effect, self._names_an_axis) or "Comms" in type(effect).__name__
            for effect in kernel.effects
        ) and not any(
            jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
            for aval in (*ctx.avals_in, *ctx.avals_out)
        )

    def _as_a_callback(self, avals: Any, params: dict[str, Any]) -> Callable[..., Any]:
        kernel = jax.jit(functools.partial(pallas_call_p.bind, **params))

        def interpret(*arrays: Any) -> Any:
            with self._one_at_a_time, self._as_ours(), jax.disable_jit(False):
                try:
                    return jax.block_until_ready(kernel(*arrays))
                except Exception as error:
                    name = params["jaxpr"].debug_info.func_src_info
                    self._note(jax_refusals.failed_in_the_interpreter(error, name))
                    self._recover()
                    raise

        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        return functools.partial(jax.pure_callback, interpret, shapes)

    def _recover(self) -> None:
        """Or every later kernel would fail with this one's error."""
        _pallas_tpu().reset_tpu_interpret_mode_state()
        self._tokens.clear()


def _pallas_tpu() -> Any:
    """It is slow to import, and most processes have no kernel."""
    return importlib.import_module("jax.experimental.pallas.tpu")


def _is_for_a_gpu(params: dict[str, Any]) -> bool:
    return (
        not isinstance(params["compiler_params"], _pallas_tpu().CompilerParams | None)
        or "GPU" in type(params["interpret"]).__name__
    )
