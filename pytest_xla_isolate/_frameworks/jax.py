"""Any process: JAX."""

import atexit
import os
import sys

MODULE = "jax"
TESTED = None  # it releases every month, and we ask little of it

_compiled = False
_readings = 0


def runtime_started() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")
    return hasattr(bridge, "backends_are_initialized") and bridge.backends_are_initialized() is True  # type: ignore[union-attr]


def backend() -> str | None:
    return str(sys.modules[MODULE].default_backend()).upper()


def attach() -> None:
    global _compiled
    jax = sys.modules[MODULE]
    _compiled = runtime_started()  # what was compiled at import, we have missed
    if not runtime_started() and (count := os.environ.get("JAX_NUM_CPU_DEVICES", "")).isdigit():
        jax.config.update("jax_num_cpu_devices", int(count))  # a template read it too early
    jax.monitoring.register_event_duration_secs_listener(_hear)


def _hear(event: str, *_: object, **__: object) -> None:
    global _compiled
    _compiled |= "backend_compile" in event


def work() -> int:
    """JAX tells of compiling, but not of running. What was compiled once may always have run."""
    global _readings
    _readings += _compiled
    return _readings


def cpu_variables(devices: int | None) -> dict[str, str]:
    return {"JAX_PLATFORMS": "cpu"} | ({"JAX_NUM_CPU_DEVICES": str(devices)} if devices else {})


def prepare_template(for_ranks: bool) -> None:
    # It waits for effects, such as jax.debug.print, that are still on their way.
    if handler := getattr(sys.modules.get("jax._src.dispatch"), "wait_for_tokens", None):
        atexit.register(handler)
