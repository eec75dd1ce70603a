"""A test's process: lowers Pallas kernels with Mosaic, and runs them in JAX's TPU interpreter.

The interpreter has one memory for the process, and keeps kernels apart with an ordered effect. To
add that effect while tracing would break what a TPU allows, such as a kernel under ``checkpoint``.
So a kernel becomes a callback that interprets it under a lock. One that talks to other devices
cannot wait for a lock, so its program is given the effect after all, just before it is lowered.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src.callback import _OrderedIOEffect
from jax._src.core import NamedAxisEffect, ShapedArray, Var, new_jaxpr_eqn
from jax._src.interpreters import mlir
from jax._src.interpreters.mlir import TokenSet, lower_fun
from jax._src.lib.mlir.dialects import hlo
from jax._src.pallas.mosaic import core as mosaic
from jax._src.pallas.mosaic.tpu_info import get_tpu_info
from jax._src.pallas.mpmd import mpmd_map_p
from jax._src.pallas.pallas_call import pallas_call_p
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxpr_as_fun

from .jax_interpreter import Interpreter, pallas_tpu, with_scalars_in_memory
from .jax_refusals import kernel_name
from .prediction import Prediction

Rules = tuple[tuple[Any, Callable[..., Any]], ...]  # each after its primitive

# JAX's name for a device of each generation, and its cores.
_DEVICES = {
    "v2": ("TPU v2", 1),
    "v3": ("TPU v3", 1),
    "v4": ("TPU v4", 2),
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5", 2),
    "v6e": ("TPU v6 lite", 1),
    "v7x": ("TPU7x", 1),
}
_with_a_token = Primitive("with_a_token")
_with_a_token.multiple_results = True


class Kernels:
    """Holds the rules that lower Pallas's primitives, first for a TPU and then for the CPU."""

    def __init__(
        self,
        generation: str,
        counts: Prediction,
        as_ours: Callable[[], AbstractContextManager[None]],
        interpreter: Interpreter,
    ) -> None:
        self._counts, self._as_ours, self._interpreter = counts, as_ours, interpreter
        self._rules = {p: mlir._lowerings[p].rule for p in (pallas_call_p, mpmd_map_p)}
        self.cpu_rules: Rules = tuple(
            (primitive, functools.partial(self._for_the_cpu, primitive))
            for primitive in self._rules
        )
        mlir.register_lowering(_with_a_token, _lower_with_a_token)
        kind, cores = _DEVICES[generation]
        self._cores = cores
        create = getattr(mosaic, "create_tensorcore_mesh", None)  # its successor reads the table
        self.wrappers = [(create, self._mesh_of_cores)] if create else []
        has_platform = "platform" in inspect.signature(jax.sharding.AbstractDevice).parameters
        device = jax.sharding.AbstractDevice(kind, cores, *["tpu"] * has_platform)  # since 0.10.1
        with jax.sharding.use_abstract_mesh(
            jax.sharding.AbstractMesh((), (), abstract_device=device)
        ):
            sizes = get_tpu_info()
        # Mosaic and pipelines look up tile sizes here, in a table, for a device that is no TPU.
        sys.modules[type(sizes).__module__].registry.setdefault("cpu", lambda: sizes)

    def _mesh_of_cores(
        self, create: Callable[..., Any], axis_name: str, devices: Any = None, num_cores: Any = None
    ) -> Any:
        """Give a mesh the TPU's number of cores. JAX would ask the device, and a CPU has none."""
        if devices is None and num_cores is None:
            num_cores = self._cores
        return create(axis_name, devices, num_cores)

    def tpu_rules(self, alone: list[bool]) -> Rules:
        """Return the rules for a TPU. They note in ``alone`` whether each kernel can run alone."""
        return tuple((p, functools.partial(self._for_a_tpu, alone, p)) for p in self._rules)

    def _for_a_tpu(
        self, alone: list[bool], primitive: Any, ctx: Any, /, *operands: Any, **params: Any
    ) -> Any:
        __tracebackhide__ = True
        if _is_for_a_gpu(params):
            self._counts.unchecked["Pallas kernels for GPUs"] += 1
        else:
            alone.append(_can_run_alone(ctx, params))
            self._counts.checked["Pallas kernels"] += 1
            params |= {"interpret": False, "debug": False}
        results = self._rules[primitive](ctx, *operands, **params)
        if ctx.tokens_out is None:  # an interpreter's effects
            ctx.set_tokens_out(ctx.tokens_in)
        return results

    def _for_the_cpu(self, primitive: Any, ctx: Any, /, *operands: Any, **params: Any) -> Any:
        is_in_its_program = params["interpret"] is _in_its_program()
        if not (
            is_in_its_program or (_needs_the_interpreter(params) and _can_run_alone(ctx, params))
        ):
            return self._rules[primitive](ctx, *operands, **params)
        name = kernel_name(_bodies(params)[0])
        ctx.avals_in = [*map(_in_plain_memory, ctx.avals_in)]
        with self._interpreter.answering_for(name), self._as_ours():
            if is_in_its_program:
                if _spans_processes(ctx):  # it would wait for the other devices for ever
                    raise NotImplementedError("The interpreter's devices must be in one process")
                params = _interpreted(params, self._interpreter.noting_each_run(name))
                return self._rules[primitive](ctx, *operands, **params)
            return lower_fun(self._as_a_callback(name, primitive, params, ctx))(ctx, *operands)

    def _as_a_callback(self, name: str, primitive: Any, params: dict[str, Any], ctx: Any) -> Any:
        checks = not getattr(params["compiler_params"], "disable_semaphore_checks", False)
        params = _interpreted(params, pallas_tpu().InterpretParams())
        kernel = jax.jit(functools.partial(primitive.bind, **params))

        def interpret(*arrays: Any) -> Any:
            with self._as_ours(), jax.disable_jit(False):
                return self._interpreter.run_alone(name, kernel, arrays, checks)

        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_out]
        return functools.partial(jax.pure_callback, interpret, shapes)


def has_a_kernel_to_interpret(program: Any) -> bool:
    return _with_the_effect(program) is not program


def in_order(program: Any) -> Any:
    """Return a program with the same signature, which interprets its kernels one after another."""
    body = _with_the_effect(program)
    if _OrderedIOEffect in program.effects:
        return body
    results = [Var(aval) for aval in program.out_avals]
    call = new_jaxpr_eqn(
        program.jaxpr.invars, results, _with_a_token, {"body": body}, program.effects
    )
    return ClosedJaxpr(program.jaxpr.replace(eqns=[call], outvars=results), program.consts)


def _lower_with_a_token(ctx: Any, *operands: Any, body: Any) -> Any:
    given = dict(ctx.tokens_in.items())
    inner = ctx.replace(tokens_in=TokenSet({**given, _OrderedIOEffect: hlo.create_token()}))
    results = lower_fun(jaxpr_as_fun(body))(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out.subset(list(given)))
    return results


def _with_the_effect(value: Any) -> Any:
    """Add the ordered effect around each kernel to interpret, in a jaxpr or another parameter.

    A value with no such kernel is returned as the same object.
    """
    if isinstance(value, Jaxpr):
        equations = list(map(_equation_with_the_effect, value.eqns))
        if _differ(equations, value.eqns):
            return value.replace(eqns=equations, effects={*value.effects, _OrderedIOEffect})
    elif isinstance(value, ClosedJaxpr):
        if (inner := _with_the_effect(value.jaxpr)) is not value.jaxpr:
            return value.replace(jaxpr=inner)
    elif type(value) is tuple and _differ(items := tuple(map(_with_the_effect, value)), value):
        return items
    return value


def _equation_with_the_effect(equation: Any) -> Any:
    if _needs_the_interpreter(equation.params):
        params = {**equation.params, "interpret": _in_its_program()}
    else:
        params = {name: _with_the_effect(value) for name, value in equation.params.items()}
    if not _differ(params.values(), equation.params.values()):
        return equation
    return equation.replace(params=params, effects={*equation.effects, _OrderedIOEffect})


def _differ(these: Any, those: Any) -> bool:
    return any(this is not that for this, that in zip(these, those, strict=True))


def _needs_the_interpreter(params: dict[str, Any]) -> bool:
    is_a_kernel = {"interpret", "compiler_params"} <= params.keys()
    return is_a_kernel and not params["interpret"] and not _is_for_a_gpu(params)


@functools.cache
def _in_its_program() -> Any:
    """Return the settings whose identity marks a kernel that ``in_order`` has rewritten."""
    return pallas_tpu().InterpretParams()


def _interpreted(params: dict[str, Any], settings: Any) -> dict[str, Any]:
    if "jaxprs" in params:
        params = {**params, "jaxprs": tuple(map(with_scalars_in_memory, params["jaxprs"]))}
    return {**params, "interpret": settings}


def _in_plain_memory(aval: Any) -> Any:
    """Untie an array's type from a TPU's memory, which callbacks and the interpreter refuse."""
    if isinstance(aval, ShapedArray) and not isinstance(aval.memory_space, jax.memory.Space):
        return ShapedArray.update(aval, memory_space=jax.memory.Space.Device)
    return aval


def _spans_processes(ctx: Any) -> bool:
    mesh = getattr(ctx.module_context.axis_context, "mesh", None)
    if isinstance(mesh, jax.sharding.Mesh):
        return bool(mesh.is_multi_process)
    return mesh is not None and mesh.size > jax.local_device_count()


def _can_run_alone(ctx: Any, params: dict[str, Any]) -> bool:
    """Whether a kernel can run in a callback, outside its program.

    A callback has no mesh, takes no key or semaphore, and cannot wait for another interpreter.
    """
    effects = [effect for body in _bodies(params) for effect in body.effects]
    return not (
        any(isinstance(e, NamedAxisEffect) or "Comms" in type(e).__name__ for e in effects)
        or any(
            not isinstance(aval, ShapedArray)
            or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
            for aval in (*ctx.avals_in, *ctx.avals_out)
        )
        or isinstance(params["interpret"], pallas_tpu().InterpretParams)
    )


def _bodies(params: dict[str, Any]) -> Any:
    return params.get("jaxprs") or [params["jaxpr"]]


def _is_for_a_gpu(params: dict[str, Any]) -> bool:
    return (
        not isinstance(params["compiler_params"], pallas_tpu().CompilerParams | None)
        or "GPU" in type(params["interpret"]).__name__
    )
