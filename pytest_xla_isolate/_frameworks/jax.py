"""Any process: JAX."""

import atexit
import importlib
import os
import sys
from typing import Any

from .._model.costs import UNKNOWN, Costs
from .base import Framework, Spend, Work


class Jax(Framework):
    """No range of releases is claimed: there is one every month, and we ask little of it."""

    module = "jax"
    packages = ("jax",)
    read_at_import = ("JAX_", "XLA_", "TF_")
    waits_for_peers_in = "jax/_src/distributed"

    def __init__(self) -> None:
        self._compiled = False
        self._readings = 0
        self._compiles: int | None = None  # until we listen
        self._spend: Spend | None = None

    def runtime_started(self) -> bool:
        ask = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
        return ask is not None and ask() is True

    def backend(self) -> str | None:
        return str(sys.modules[self.module].default_backend()).upper()

    def attach(self) -> None:
        jax, started = sys.modules[self.module], self.runtime_started()
        self._compiled = started  # what was compiled at import, we have missed
        if not started and (count := os.environ.get("JAX_NUM_CPU_DEVICES", "")).isdigit():
            jax.config.update("jax_num_cpu_devices", int(count))  # a fork server read it too early
        self._listen()

    def _listen(self) -> None:
        if self._compiles is None:
            self._compiles = 0
            monitoring = sys.modules[self.module].monitoring
            monitoring.register_event_duration_secs_listener(self._note_event)

    def _note_event(self, event: str, *_: object, fun_name: str = "", **__: object) -> None:
        if "backend_compile" in event:
            self._compiled, self._compiles = True, (self._compiles or 0) + 1
            if self._spend:
                self._spend("compiles", 1, fun_name)

    def costs(self) -> Costs:
        self._listen()
        return UNKNOWN._replace(compiles=self._compiles)

    def finish_tracing(self) -> None:
        """JAX leaves nothing traced behind."""

    def watch_costs(self, spend: Spend) -> None:
        self._spend = spend

    def work(self) -> Work:
        """JAX tells of compiling, but not of running. What was compiled may always have run."""
        self._readings += self._compiled
        return Work(self._readings)

    def cpu_variables(self, devices: int | None) -> dict[str, str]:
        return {"JAX_PLATFORMS": "cpu"} | ({"JAX_NUM_CPU_DEVICES": str(devices)} if devices else {})

    def prepare_fork_server(self, for_ranks: bool) -> None:
        # It waits for effects, such as jax.debug.print, that are still on their way.
        if handler := getattr(sys.modules.get("jax._src.dispatch"), "wait_for_tokens", None):
            atexit.unregister(handler)
            atexit.register(handler)

    def device(self) -> Any:
        return importlib.import_module(self.module).local_devices()[0]
