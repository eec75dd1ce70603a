"""Any process: JAX."""

import atexit
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from .._errors import Unsupported
from .._model.costs import UNKNOWN, Costs
from .base import Framework, RankRuntime, Spend, Work, World

if TYPE_CHECKING:
    from .._model.job import Placement
    from .jax_platform import Platform
    from .jax_traces import TraceCounter
    from .jax_work import WorkCounter

# Settings that would forbid a computation of ours, or have it print something.
_IN_THE_WAY = ("disable_jit", "no_tracing", "no_execution", "log_compiles", "explain_cache_misses")


class Jax(Framework):
    """JAX. It has no ``tested`` range, since it is released monthly and we need little of it."""

    module = "jax"
    packages = ("jax",)
    read_at_import = ("JAX_", "XLA_", "TF_")
    rank_is_a_process = True
    lost_a_peer = (
        "JAX distributed service detected fatal errors",
        "CoordinationServiceAgent::SetError",  # in the stack that follows those words
        "Gloo .* failed.*(Connection (closed|reset|refused)|Broken pipe|GetKeyValue|UNAVAILABLE)",
    )
    waits_for_peers_in = "/jax/"

    def __init__(self) -> None:
        super().__init__()
        self._counter: WorkCounter | None = None
        self._compiles: int | None = None  # until we listen
        self._spend: Spend | None = None
        self._traces: TraceCounter | None = None
        self._platform: Platform | None = None

    def runtime_started(self) -> bool:
        ask = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
        return ask is not None and ask() is True

    def runtime_starters(self) -> tuple[object, list[str]]:
        return sys.modules.get("jax._src.xla_bridge"), ["backends"]

    def backend(self) -> str | None:
        return str(sys.modules[self.module].default_backend()).upper()

    def forget_programs(self) -> None:
        sys.modules[self.module].clear_caches()

    def attach(self) -> None:
        if self._counter is None:
            from .jax_work import WorkCounter

            self._counter = WorkCounter()
            atexit.register(self._before_the_exit)
            if "--xla_dump_to" in os.environ.get("XLA_FLAGS", ""):
                from .jax_graphs import record_into

                record_into(self.graphs)
        if self._platform:
            self._platform.apply()
        self._listen()

    def _before_the_exit(self) -> None:
        # A TPU's work shows in no thread, and its runtime may have threads that never rest.
        with contextlib.suppress(Exception):  # the test may have left anything patched
            if self.runtime_started() and self.backend() == "CPU":
                from .jax_exit import wait_for_native_threads

                wait_for_native_threads()

    def _listen(self) -> "TraceCounter":
        from .jax_traces import TraceCounter

        self._traces = self._traces or TraceCounter()
        if self._compiles is None:
            self._compiles = 0
            _hide_our_frames()
            monitoring = sys.modules[self.module].monitoring
            monitoring.register_event_duration_secs_listener(self._note_event)
        return self._traces

    def _note_event(self, event: str, seconds: float, *, fun_name: str = "", **_: object) -> None:
        if "backend_compile" in event:
            settings = sys.modules[self.module].config
            if settings.jax_enable_compilation_cache and not settings.jax_compilation_cache_dir:
                self.compiling["milliseconds"] += round(seconds * 1000)
            self._compiles = (self._compiles or 0) + 1
            if self._spend:
                self._spend("compiles", 1, fun_name)

    def costs(self) -> Costs:
        traces = self._listen().count
        listeners = sys.modules["jax._src.monitoring"].get_event_duration_listeners()
        is_heard = self._note_event in listeners  # a test can clear them
        return UNKNOWN._replace(compiles=self._compiles if is_heard else None, traces=traces)

    def rank(self) -> int | None:
        jax = sys.modules[self.module]
        return int(jax.process_index()) if jax.process_count() > 1 else None

    def watch_costs(self, spend: Spend) -> None:
        self._spend = self._listen().spend = spend

    def work(self) -> Work:
        return Work((self._compiles or 0) + (self._counter.count if self._counter else 0))

    def unseen_work(self) -> str | None:
        if not (self._counter and self._counter.is_complete):
            return f"{self.release()} does not show what it runs"
        if self.backend() == "CPU" and sys.modules[self.module].live_arrays():
            return "numpy may have read an earlier array, which JAX does not show on the CPU"
        return None

    def watched_settings(self) -> dict[str, Callable[[], Mapping[str, object]]]:
        return {self.module: lambda: sys.modules[self.module].config.values}

    def compute_something(self) -> None:
        jax, config = sys.modules[self.module], sys.modules["jax._src.config"]
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.transfer_guard("allow"))
            for name in _IN_THE_WAY:
                stack.enter_context(getattr(config, name, contextlib.nullcontext)(False))
            for device in jax.local_devices():
                given = jax.device_put(sys.modules["numpy"].int32(3), device)
                if (result := int(self._square(given))) != 9:
                    raise ArithmeticError(f"{device} says that 3 * 3 is {result}")

    @functools.cached_property
    def _square(self) -> Any:
        jax = sys.modules[self.module]

        def xla_isolate_device_check(number: Any) -> Any:
            return jax.lax.mul(number, number)

        return jax.jit(xla_isolate_device_check)

    def cpu_variables(self, devices: int | None) -> dict[str, str]:
        count = {"JAX_NUM_CPU_DEVICES": str(devices)} if devices else {}
        return {"JAX_PLATFORMS": "cpu", "JAX_PLATFORM_NAME": ""} | count

    def follow(self, variables: Mapping[str, str | None]) -> None:
        if self._platform or "JAX_PLATFORMS" in variables:
            from .jax_platform import Platform

            self._platform = self._platform or Platform()
            self._platform.plan(variables)

    def shortfall(self) -> str | None:
        return self._platform.shortfall() if self._platform else None

    def keep_on_the_cpu(self) -> None:
        super().keep_on_the_cpu()
        self.follow(self.cpu_variables(None))
        if jax := sys.modules.get(self.module):  # which has read that variable
            jax.config.update("jax_platforms", "cpu")

    def prepare_fork_server(self, for_ranks: bool) -> None:
        from . import jax_exit, jax_traces, jax_work  # noqa: F401  # so that each fork need not

        # It waits for effects, such as jax.debug.print, that are still on their way.
        if handler := getattr(sys.modules.get("jax._src.dispatch"), "wait_for_tokens", None):
            atexit.unregister(handler)
            atexit.register(handler)
        with contextlib.suppress(Exception):  # it only saves time, and JAX may not be imported
            _prepare_the_first_program()

    def device(self) -> Any:
        return importlib.import_module(self.module).local_devices()[0]

    def start_ranks(self, placement: "Placement") -> RankRuntime:
        try:
            return JaxRanks(placement)
        except (AttributeError, KeyError, TypeError) as error:
            if getattr(sys.modules.get(self.module), "__version_info__", (1,)) < (0, 4, 38):
                raise Unsupported(
                    f"ranks need jax 0.4.38 or newer, not {self.release()}"
                ) from error
            raise


def _prepare_the_first_program() -> None:
    """Import MLIR's dialects and compile JAX's pattern of paths, so that no fork has to."""
    dialects = sys.modules["jax._src.lib.mlir.dialects"]
    for name in ("builtin", "mhlo"):
        getattr(dialects, name)
    _hide_our_frames()
    sys.modules["jax._src.source_info_util"].is_user_filename(__file__)


@functools.cache
def _hide_our_frames() -> None:
    """We wrap JAX's insides, so its tracebacks and source lines would take us for the user."""
    for name in ("jax._src.traceback_util", "jax._src.source_info_util"):
        if exclude := getattr(sys.modules.get(name), "register_exclusion", None):
            exclude(os.path.dirname(__file__))


class JaxRanks(RankRuntime):
    """Joins the other ranks through ``jax.distributed``, and starts the runtime."""

    def __init__(self, placement: "Placement") -> None:
        super().__init__(placement)
        jax = self._jax = importlib.import_module("jax")
        # Its exit handler would wait minutes for a rank that has failed.
        atexit.unregister(sys.modules["jax._src.api"].clean_up)
        if placement.backend == "CPU":
            # Or a collective that only one rank calls would pass, if nobody read its result.
            jax.config.update("jax_cpu_enable_async_dispatch", False)
            if jax.config.values["jax_cpu_collectives_implementation"] in (None, "none"):
                jax.config.update("jax_cpu_collectives_implementation", "gloo")  # an old default
            # Left alone, gloo listens on the host's public address.
            library = sys.modules["jax._src.lib"]
            native = getattr(library, "_jax", None) or library.xla_client._xla  # before JAX 0.6.1
            gloo = functools.partial(native.make_gloo_tcp_collectives, hostname="127.0.0.1")
            native.make_gloo_tcp_collectives = gloo
        host = os.environ["MASTER_ADDR"]
        address = f"{f'[{host}]' if ':' in host else host}:{os.environ['MASTER_PORT']}"
        jax.distributed.initialize(
            coordinator_address=address,
            coordinator_bind_address=address,
            num_processes=placement.size,
            process_id=placement.ranks[0],
            cluster_detection_method="deactivate",  # which may ask a metadata server
        )
        self.ranks = (jax.process_index(),)
        os.environ["RANK"] = str(self.ranks[0])

    def world(self) -> World:
        return World(self._jax.device_count(), self._jax.default_backend().upper())

    def close(self, together: bool) -> None:
        if together:  # or a rank that outlives the first one is aborted
            self.await_work()
            self._jax.distributed.shutdown()

    def await_work(self) -> None:
        """Work on several CPU devices is never synchronous, but it does run in order."""
        devices = self._jax.local_devices()
        if len(devices) > 1 and devices[0].platform == "cpu":
            mesh, on_every_device = self._nothing
            in_our_mesh = getattr(self._jax, "set_mesh", contextlib.nullcontext)
            with in_our_mesh(mesh), self._jax.disable_jit(False):  # whatever the test has set
                self._jax.block_until_ready(on_every_device())

    @functools.cached_property
    def _nothing(self) -> tuple[Any, Any]:
        """A mesh of this process's devices, and an empty computation on it."""
        jax = self._jax
        mesh = jax.sharding.Mesh(jax.local_devices(), "all")
        whole = jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
        return mesh, jax.jit(lambda: 0, out_shardings=whole)
