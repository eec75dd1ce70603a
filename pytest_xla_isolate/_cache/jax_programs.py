"""Any process, once JAX is imported: loads a program from the store where XLA would compile it.

JAX has a cache of its own, but tests can see its settings, its warnings and its logs, and some
test it. So we leave all that alone, and wrap only the one call into XLA, below it. JAX counts
what we return as a compile. Whatever goes wrong on our side, XLA compiles as it would without us.
"""

import contextlib
import functools
import hashlib
import inspect
import io
import os
import re
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import cache_key, compilation_cache, compiler, config, lib, stages, traceback_util
from jax._src.lib.mlir import passmanager

from .. import _frameworks
from . import false_alarm
from .store import Store

HIT_EVENT = "/xla_isolate/cache_hits"  # of jax.monitoring
# The parameters of the function that we wrap, and of its caller. Newer releases drop ``devices``.
_BELOW = ["backend", "module", "executable_devices", "options", "host_callbacks"]
_ABOVE = ["backend", "computation", "compile_options", "host_callbacks", "executable_devices"]
# For these, XLA calls Python as it compiles, at an address that is written in the program.
_CALLS_PYTHON = (b"CustomSPMDPartitioning", b"InspectSharding")


class JaxPrograms:
    """Patches JAX to use the store. Make one for each process.

    Making it raises if JAX lacks a private name that the patches need.
    """

    def __init__(self, store: Callable[[], Store | None], processor: str) -> None:
        self._store = store
        self._tally: Counter[str] = _frameworks.by_module("jax").compiling
        self._compiler = f"{jax.__version__} {lib.version_str} {processor}"
        self._thread = threading.local()
        # By the id of each executable that was loaded, since it can have no weak reference.
        self._loaded: dict[int, tuple[Any, Any, Any]] = {}
        self._hash_options = cache_key._hash_serialized_compile_options
        self._hash_devices = cache_key._hash_accelerator_config
        self._why_not_for_now()
        below, above = (
            list(inspect.signature(function).parameters)
            for function in (compiler.backend_compile_and_load, compiler.compile_or_get_cached)
        )
        self._takes_devices = "devices" in above
        if below != _BELOW or [name for name in above if name != "devices"][:5] != _ABOVE:
            raise LookupError("its compiler takes other arguments")
        traceback_util.register_exclusion(__file__)
        self._wrap_compiling_ahead()
        self._wrap_the_compiler()

    def _wrap_the_compiler(self) -> None:
        theirs = compiler.backend_compile_and_load

        @functools.wraps(theirs)
        def load_or_compile(
            backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Any
        ) -> Any:
            __tracebackhide__ = True
            store, key, devices = self._store(), None, executable_devices
            if store:
                key = self._key(backend, module, devices, options, host_callbacks)
            if store and key and (loaded := self._load(store, key, backend, devices, options)):
                return loaded
            executable = theirs(backend, module, devices, options, host_callbacks)
            self._loaded.pop(id(executable), None)
            if store and key:
                self._save(store, key, backend, executable)
            return executable

        compiler.backend_compile_and_load = load_or_compile

    def _key(
        self, backend: Any, module: Any, devices: Any, options: Any, callbacks: Any
    ) -> str | None:
        """Return the program's key in the store, or None if the program must be compiled.

        JAX's own key would not do, because it includes pytest's options.
        """
        flags = _frameworks.without_graph_dumps(os.environ.get("XLA_FLAGS", ""))
        try:
            why = self._why_not_for_now() or _why_not(backend, options, callbacks, flags)
            if why is None:
                program = _without_locations(module)
                if not any(name in program for name in _CALLS_PYTHON):
                    digest = hashlib.sha256(program)
                    self._hash_options(digest, options)
                    self._hash_devices(digest, np.array(list(devices), object))
                    settings = flags.split(), os.environ.get("LIBTPU_INIT_ARGS")
                    runtime = backend.platform, backend.platform_version, backend.process_index()
                    digest.update(repr((self._compiler, runtime, settings)).encode())
                    return digest.hexdigest()
                why = "calls back into Python"
        except Exception as error:
            why = f"has no key: {_line(error)}"
        self._tally[f"left out: {why}"] += 1
        return None

    def _why_not_for_now(self) -> str | None:
        """Say which present setting or call rules the cache out, if any does."""

        if not config.enable_compilation_cache.value:
            return "jax_enable_compilation_cache is off"
        if config.compilation_cache_dir.value or compilation_cache._cache is not None:
            return "JAX's own cache is set"
        return "compiled with .compile()" if getattr(self._thread, "is_ahead", False) else None

    def _load(self, store: Store, key: str, backend: Any, devices: Any, options: Any) -> Any:
        try:
            if (data := store.get(key)) is None:
                return None
            with false_alarm.dropped(data):
                executable = backend.deserialize_executable(data, devices, options)
        except Exception:  # such as for a custom call that is not registered. XLA will say so
            return None
        self._loaded[id(executable)] = backend, devices, options
        self._tally["hits"] += 1
        jax.monitoring.record_event(HIT_EVENT)
        return executable

    def _save(self, store: Store, key: str, backend: Any, executable: Any) -> None:
        self._tally["misses"] += 1
        try:
            is_new = hasattr(executable, "serialize")  # older releases ask the backend
            store.put(
                key, executable.serialize() if is_new else backend.serialize_executable(executable)
            )
        except Exception as error:
            self._tally[f"not written: {_line(error)}"] += 1

    def _wrap_compiling_ahead(self) -> None:
        """Have ``Lowered.compile()`` bypass the cache.

        A test can inspect its result, and a cached program has the names from its first compile.
        """
        theirs = stages.Lowered.compile

        @functools.wraps(theirs)
        def compile(lowered: Any, *arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            was_ahead, self._thread.is_ahead = getattr(self._thread, "is_ahead", False), True
            try:
                compiled = theirs(lowered, *arguments, **keywords)
                self._replace_if_loaded(compiled._executable, lowered)
                return compiled
            finally:
                self._thread.is_ahead = was_ahead

        stages.Lowered.compile = compile

    def _replace_if_loaded(self, held: Any, lowered: Any) -> None:
        """Compile afresh if JAX has reused an executable that an earlier call got from the store.

        This does not count as another compile.
        """
        if found := self._loaded.get(id(getattr(held, "xla_executable", None))):
            backend, devices, options = found
            module = lowered._lowering.stablehlo()
            array = [np.array(list(devices), object)] * self._takes_devices
            executable = compiler.compile_or_get_cached(
                backend, module, *array, options, (), devices
            )
            held.xla_executable = executable
            with contextlib.suppress(AttributeError):
                held._unloaded_executable.xla_executable = executable


def _without_locations(module: Any) -> bytes:
    """Serialize a module without its source locations.

    Two tests can then share an entry, and an edit elsewhere in a file leaves it valid.
    """
    with module.context:
        copy, output = module.operation.clone(), io.BytesIO()
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(copy.operation)
        copy.operation.write_bytecode(file=output)
    return output.getvalue()


def _why_not(backend: Any, options: Any, callbacks: Any, flags: str) -> str | None:
    """Say why a program cannot be cached, if so. ``flags`` is the user's part of XLA_FLAGS."""
    if callbacks:
        return "calls back into Python"
    is_absent = isinstance(backend, lib._jax.CompileOnlyPyClient)
    if is_absent or backend.platform not in ("cpu", "tpu"):
        return "not for this host's CPU or TPU"
    folder = options.executable_build_options.debug_options.xla_dump_to
    names = " ".join([flags, *(name for name, _ in options.env_option_overrides)])
    if "xla_dump" in names or folder not in os.environ.get("XLA_FLAGS", ""):
        return "XLA is to dump it"
    return None


def _line(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return re.sub(r"\n.*", "", text, flags=re.DOTALL)[:100]
