"""Any process: gives JAX the platform and the CPU devices that were planned for it.

JAX reads its variables once, at its import. That may have been in a process of which this is a
fork, and a conftest may have changed the settings since. So they are set as the runtime starts.
"""

import functools
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from .base import when_imported

_COUNT = "jax_num_cpu_devices"
_FLAG = "--xla_force_host_platform_device_count"
_DEFAULTS = {"jax_platforms": None, "jax_platform_name": "", _COUNT: -1}


class Platform:
    """The planned settings of JAX in this process. A fork goes on with its own copy."""

    def __init__(self) -> None:
        self._planned: dict[str, Any] = {}  # by the name of the setting
        self._is_watching = False
        # Kept, since a JAX that was imported ahead is hidden for a while.
        self._config: Any = None
        self._bridge: Any = None
        self._overruled = ""  # a request for more devices

    def plan(self, variables: Mapping[str, str | None]) -> None:
        """Plan the settings that follow from ``variables``, our changes to the environment."""
        earlier, self._planned = self._planned, _settings(variables)
        if earlier != self._planned and self._is_open():
            # The import has read what was planned for another test.
            now = _DEFAULTS | _settings(os.environ)
            values = self._config.values
            self._update({name: now[name] for name in earlier if values.get(name) == earlier[name]})
        if self._planned and not self._is_watching:
            self._is_watching = True
            when_imported("jax", self._watch)

    def _is_open(self) -> bool:
        return self._bridge is not None and not self._bridge.backends_are_initialized()

    def _watch(self) -> None:
        if not (bridge := sys.modules.get("jax._src.xla_bridge")):
            return  # a suite's mock
        self._config, self._bridge = sys.modules["jax"].config, bridge
        backends = bridge.backends

        @functools.wraps(backends)
        def as_planned() -> Any:
            __tracebackhide__ = True
            if self._is_open():
                self._update({k: v for k, v in self._planned.items() if k != _COUNT})
                if self._config.values.get(_COUNT, -1) < 0:  # or the test has set its own
                    self._set_the_count()
            return backends()

        self._bridge.backends = as_planned

    def apply(self) -> None:
        """Call this before a test, to undo what the imports have set."""
        if self._is_open():
            self._update({k: v for k, v in self._planned.items() if k != _COUNT})
            self._set_the_count()

    def _update(self, settings: Mapping[str, object]) -> None:
        for name, value in settings.items():
            if self._config.values.get(name, value) != value:
                self._config.update(name, value)

    def _set_the_count(self) -> None:
        if not (count := self._planned.get(_COUNT)):
            return
        self._overruled = self._request_above(count) or self._overruled
        self._update({_COUNT: count})
        if _COUNT not in self._config.values:  # before JAX 0.5. The last flag wins
            flags, ours = os.environ.get("XLA_FLAGS", ""), f" {_FLAG}={count}"
            os.environ["XLA_FLAGS"] = flags.removesuffix(ours) + ours

    def _request_above(self, count: int) -> str:
        if (asked := self._config.values.get(_COUNT, -1)) > count:
            return f"{asked} CPU devices through {_COUNT}"
        flagged = re.findall(rf"{_FLAG}=(\d+)", os.environ.get("XLA_FLAGS", ""))
        asked = max(map(int, flagged), default=0)
        return f"{asked} CPU devices through XLA_FLAGS" if asked > count else ""

    def shortfall(self) -> str | None:
        """Why a runtime that has started has fewer devices than the suite asked for, if it has."""
        count = self._planned.get(_COUNT)
        if not (count and self._bridge) or self._bridge.local_device_count() != count:
            return None
        if not (request := self._overruled or self._request_above(count)):
            return None
        return (
            f"JAX was asked for {request}, but got {count}: devices= or the host of --xla-simulate"
            " decides that. Raise devices=, or simulate a larger host."
        )


def _settings(variables: Mapping[str, str | None]) -> dict[str, Any]:
    """The settings that JAX's import would take from the variables."""
    given = {name: variables.get(name.upper()) for name in _DEFAULTS}
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if (count := settings.pop(_COUNT, "")).isdigit():
        settings[_COUNT] = int(count)
    return settings
