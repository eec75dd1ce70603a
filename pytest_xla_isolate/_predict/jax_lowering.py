"""A test's process: lowers each of JAX's programs for a TPU before it is lowered for the CPU.

The rules that refuse a program are JAX's own, and all are Python, so this needs no TPU. They are
given the CPU's backend, because a rule that is given none asks JAX for a TPU's, which loads libtpu.
JAX keeps no program whose lowering raised, so a refused program is refused every time.
"""

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import callback, config, core, monitoring, util
from jax._src.export._export import call_exported_p
from jax._src.interpreters import mlir
from jax._src.lib import xla_client

from .._devices import discovery
from . import jax_refusals
from .jax_interpreter import Interpreter
from .jax_kernels import Kernels, Rules, has_a_kernel_to_interpret, in_order
from .prediction import Prediction

DEFAULT_GENERATION = "v6e"
_BUILT_IN_TARGETS = {"dce_sink"}  # a TPU's runtime registers these itself
_OPTIONS = {"platforms", "backend", "lowering_parameters", "donated_args", "arg_shardings"}


class _Thread(threading.local):
    lowers_for_a_tpu = False
    is_ours = False  # what it does is no part of the test's program
    is_in_a_cpu_branch = False
    refused: BaseException | None = None


class JaxLowering(Prediction):
    """Raises what JAX would raise on a TPU, and runs kernels that are written for one."""

    title = "TPU lowering"

    def __init__(self) -> None:
        super().__init__()
        if not jax.config.jax_platforms:  # or JAX would try libtpu, where that is installed
            jax.config.update("jax_platforms", "cpu")
        simulated = discovery.host().generation
        self._generation = simulated.name if simulated else DEFAULT_GENERATION
        self._thread = _Thread()
        self._findings: dict[str, None] = {}
        self._interpreter = Interpreter(self)
        self._kernels = Kernels(self._generation, self, self._as_ours, self._interpreter)
        if missing := _OPTIONS - set(inspect.signature(mlir.lower_jaxpr_to_module).parameters):
            raise TypeError(f"lower_jaxpr_to_module takes no {', '.join(sorted(missing))}")
        _with_rules(mlir.LoweringParameters(), ())
        self._exported_rule = mlir._lowerings[call_exported_p].rule
        self._asks_for_a_backend = mlir.ModuleContext.get_backend.__code__
        self._ffi_targets = xla_client.custom_call_targets
        self._waiting_ffi_targets = xla_client._custom_callback
        self._compute_type = config.compute_on_context_manager
        self._is_eager = core.trace_state_clean
        wrappers: list[tuple[Any, Callable[..., Any]]] = [
            (mlir.lower_jaxpr_to_module, self._lower),
            (mlir.custom_call, self._custom_call),
            (callback.emit_python_callback, self._callback),
            (jax.lax.platform_dependent, self._platform_dependent),
            (util.test_event, self._event),
            (monitoring.record_event_duration_secs, self._event),
            *self._kernels.wrappers,
        ]
        for original, wrapper in wrappers:
            _wrap(original, wrapper)

    def begin_test(self) -> None:
        self._findings.clear()
        self._interpreter.begin_test()

    def explain(self, error: BaseException | None) -> str | None:
        return "\n\n".join(self._findings or self._interpreter.explain(error)) or None

    def _lower(self, lower: Callable[..., Any], name: str, program: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        platforms, parameters = tuple(options["platforms"]), options["lowering_parameters"]
        if self._thread.is_ours or platforms == ("tpu",):
            return lower(name, program, **options)
        if parameters.for_export or platforms != ("cpu",) or options["backend"] is None:
            what = "exported programs" if parameters.for_export else "programs for other platforms"
            self.unchecked[what] += 1
            return lower(name, program, **options)
        alone: list[bool] = []
        tpu_rules = (*self._kernels.tpu_rules(alone), (call_exported_p, self._call_exported))
        on_a_tpu = options | {
            "platforms": ("tpu",),
            "lowering_parameters": _with_rules(parameters, tpu_rules),
            "donated_args": [False] * len(options["donated_args"]),  # or JAX warns of them twice
        }
        options["lowering_parameters"] = _with_rules(parameters, self._kernels.cpu_rules)
        try:
            with self._as_ours(lowers_for_a_tpu=True):
                lower(name, program, **on_a_tpu)
        except Exception as error:
            to_interpret = has_a_kernel_to_interpret(program)
            if why := self._doubt(error, options, is_for_a_tpu=to_interpret or bool(alone)):
                self.unchecked[why] += 1
                alone.append(not to_interpret)  # the lowering may not have reached them all
            elif not _raises_the_same(functools.partial(lower, name, program, **options), error):
                self.checked["programs"] += 1
                self._note_refusal(error)
                raise
        else:
            self.checked["programs"] += 1
        return lower(name, program if all(alone) else in_order(program), **options)

    def _note_refusal(self, error: Exception) -> None:
        text = jax_refusals.refused(error, self._generation)
        self._findings[text] = None
        self._thread.refused = error
        if "PYTEST_CURRENT_TEST" not in os.environ:  # an import that fails gets no section
            vars(error).setdefault("__notes__", []).append(f"{self.title}: {text}")

    def _doubt(self, error: Exception, options: dict[str, Any], is_for_a_tpu: bool) -> str | None:
        """Say why a machine with a TPU might not have raised this error, if there is a reason."""
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        # The second is what a kernel for a SparseCore says.
        if innermost.f_code is self._asks_for_a_backend or "current device is cpu" in str(error):
            return "programs that need a TPU's runtime to be lowered"
        if is_for_a_tpu and not self._thread.is_in_a_cpu_branch:
            return None
        # Here, jax.devices()[0] and jax.devices("cpu")[0] are the same object.
        shardings = [*(options["arg_shardings"] or ()), *(options.get("result_shardings") or ())]
        if jax.config.jax_default_device is not None or any(
            isinstance(sharding, jax.sharding.SingleDeviceSharding) for sharding in shardings
        ):
            return "programs that a TPU refuses, on a device that may be meant as the CPU"
        return None

    @contextlib.contextmanager
    def _as_ours(self, lowers_for_a_tpu: bool = False) -> Iterator[None]:
        thread = self._thread
        before = thread.is_ours, thread.lowers_for_a_tpu
        thread.is_ours, thread.lowers_for_a_tpu = True, lowers_for_a_tpu
        try:
            yield
        finally:
            thread.is_ours, thread.lowers_for_a_tpu = before

    def _event(self, announce: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Pass on a monitoring event, unless our own work caused it: a budget would count that."""
        if not self._thread.is_ours:
            announce(*arguments, **options)

    def _custom_call(self, emit: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Refuse an FFI target that only the CPU has, as a TPU's compiler would."""
        __tracebackhide__ = True
        if self._thread.lowers_for_a_tpu and self._compute_type.value != "device_host":
            target = arguments[0] if arguments else options["call_target_name"]
            waiting = self._waiting_ffi_targets  # for a backend that has not started
            on_a_tpu = {name for key in ("tpu", "TPU") for name, *_ in waiting.get(key, ())}
            if target in self._ffi_targets("cpu") and target not in on_a_tpu | _BUILT_IN_TARGETS:
                raise jax.errors.JaxRuntimeError(
                    f"NOT_FOUND: the FFI target {target} is registered for the CPU, not for a TPU"
                )
        return emit(*arguments, **options)

    def _callback(self, emit: Callable[..., Any], ctx: Any, *arguments: Any, **options: Any) -> Any:
        """Lower a callback by the CPU's rule, since a TPU's rule needs a TPU's runtime.

        A partitioned callback is left to be refused, since a TPU has none.
        """
        if not self._thread.lowers_for_a_tpu or options.get("partitioned"):
            return emit(ctx, *arguments, **options)
        with self._as_ours():
            return emit(_on_the_cpu(ctx), *arguments, **options)

    def _call_exported(self, ctx: Any, *operands: Any, exported: Any) -> Any:
        """Accept a program exported for the CPU: on a TPU, it might be exported for a TPU."""
        if "tpu" in exported.platforms:
            return self._exported_rule(ctx, *operands, exported=exported)
        self.unchecked["calls of exported programs"] += 1
        inner = _on_the_cpu(ctx)
        results = self._exported_rule(inner, *operands, exported=exported)
        ctx.tokens_out = inner.tokens_out
        return results

    def _platform_dependent(self, choose: Callable[..., Any], *args: Any, **branches: Any) -> Any:
        """Excuse a refusal in the CPU's branch, which JAX simply calls when outside ``jit``."""
        __tracebackhide__ = True
        default = branches.get("default")
        if branches.get("cpu", default) == (for_a_tpu := branches.get("tpu", default)):
            return choose(*args, **branches)
        findings = dict(self._findings)
        if self._is_eager():
            self.unchecked["TPU branches of platform_dependent outside jit"] += 1
        try:
            return choose(*args, **branches)
        except Exception as error:
            if error is not self._thread.refused or for_a_tpu is None:
                raise
        self._findings.clear()
        self._findings.update(findings)
        before, self._thread.is_in_a_cpu_branch = self._thread.is_in_a_cpu_branch, True
        try:
            with jax.default_device(jax.local_devices()[0]):  # which JAX's caches keep apart
                return choose(*args, **branches)
        finally:
            self._thread.is_in_a_cpu_branch = before


def _raises_the_same(lower: Callable[[], object], error: Exception) -> bool:
    try:
        lower()
    except Exception as other:
        return type(other) is type(error) and str(other) == str(error)
    return False


def _on_the_cpu(ctx: Any) -> Any:
    return ctx.replace(module_context=ctx.module_context.replace(platforms=("cpu",)))


def _with_rules(parameters: Any, rules: Rules) -> Any:
    theirs = parameters.override_lowering_rules or ()
    return dataclasses.replace(parameters, override_lowering_rules=(*theirs, *rules))


def _wrap(original: Any, wrapper: Callable[..., Any]) -> None:
    """Replace a function in every module that has it. ``wrapper`` gets the original first."""
    wrapped = functools.wraps(original)(functools.partial(wrapper, original))
    for module in list(sys.modules.values()):
        if isinstance(module, type(sys)):
            names = object.__getattribute__(module, "__dict__")  # wakes no lazy module
            if names.get(original.__name__) is original:
                names[original.__name__] = wrapped
