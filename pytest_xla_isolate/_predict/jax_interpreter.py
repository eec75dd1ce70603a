"""A test's process: runs kernels in JAX's TPU interpreter, and explains its failures.

The interpreter finds some of a kernel's faults, but it also fails on what it has not implemented.
A report must keep the two apart, because only the first kind would fail on a TPU.
"""

import contextlib
import functools
import importlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import dispatch
from jax._src.core import ShapedArray
from jax._src.state.types import AbstractRef

from . import jax_refusals
from .prediction import Prediction

_PACKAGE = "jax._src.pallas.mosaic.interpret"
_NEVER_SIGNALLED = "The kernel waits for a semaphore that nothing will signal"
_LEFT_SIGNALLED = "The kernel ends with a semaphore that is not zero"
_FAULT = re.compile(
    rf"^\w+Error: ((Out-of-bounds|Revisited block|{_NEVER_SIGNALLED}|{_LEFT_SIGNALLED}).*)",
    re.MULTILINE,
)


class Interpreter:
    """Runs the kernels that the prediction interprets, not those with a user's ``interpret=``."""

    def __init__(self, counts: Prediction) -> None:
        self._counts = counts
        self._one_at_a_time = threading.Lock()
        self._tokens = dispatch.runtime_tokens
        self._semaphores: list[Any] = []  # of the kernel that holds the lock
        self._watch_semaphores_once = functools.cache(self._watch_semaphores)
        self._ran: dict[str, None] = {}
        self._failures: dict[str, None] = {}

    def begin_test(self) -> None:
        self._ran.clear()
        self._failures.clear()

    def explain(self, error: BaseException | None) -> list[str]:
        # A kernel that ran inside its program has raised straight into the test.
        if self._ran and not self._failures and error and _PACKAGE.replace(".", "/") in str(error):
            self._note_failure(error, list(self._ran))
        if self._ran and not self._failures:
            return [jax_refusals.ran_in_the_interpreter(list(self._ran))]
        return list(self._failures)

    def run_alone(self, name: str, kernel: Any, arrays: Any, checks_semaphores: bool) -> Any:
        with self._one_at_a_time, self.answering_for(name):
            self._watch_semaphores_once()
            self._ran[name] = None
            try:
                results = jax.block_until_ready(kernel(*arrays))
                if checks_semaphores and any(s.count_by_core.any() for s in self._semaphores):
                    raise RuntimeError(_LEFT_SIGNALLED)  # the interpreter only prints it
            except Exception:
                # Or every later kernel would fail with this one's error.
                pallas_tpu().reset_tpu_interpret_mode_state()
                self._tokens.clear()
                raise
            finally:
                self._semaphores.clear()
            return results

    def noting_each_run(self, name: str) -> Any:
        """Return settings that have the interpreter record each run of a kernel in its program."""

        def note(*arguments: Any) -> Any:
            self._ran[name] = None
            return arguments[0] if len(arguments) == 3 else ()  # since 0.10, a token comes first

        return pallas_tpu().InterpretParams(grid_point_recorder=note)

    @contextlib.contextmanager
    def answering_for(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._note_failure(error, [name])
            raise

    def _note_failure(self, error: BaseException, kernels: list[str]) -> None:
        if fault := _FAULT.search(f"{type(error).__name__}: {error}"):
            self._failures[jax_refusals.fault_in_a_kernel(fault[1], kernels)] = None
        else:
            self._counts.unchecked["runs of kernels that JAX's TPU interpreter cannot do"] += 1
            self._failures[jax_refusals.beyond_the_interpreter(error, kernels)] = None

    def _watch_semaphores(self) -> None:
        """Patch the interpreter's semaphores, to catch an endless wait or a leftover signal.

        If JAX lacks these private names, kernels still run, and the timeout ends a deadlock.
        """
        with contextlib.suppress(ImportError, AttributeError):
            kind = importlib.import_module(f"{_PACKAGE}.shared_memory").Semaphore
            initialize = kind.__init__

            def watched(semaphore: Any, *arguments: Any, **options: Any) -> None:
                initialize(semaphore, *arguments, **options)
                counts = getattr(semaphore, "count_by_core", ())
                if self._one_at_a_time.locked() and len(counts):
                    self._semaphores.append(semaphore)
                    if len(counts) == 1:
                        semaphore.cv = _OnTheOnlyCore()

            kind.__init__ = watched


class _OnTheOnlyCore(threading.Condition):
    """A condition that raises instead of waiting, for a kernel on one core.

    A core waits when it has no copy left to finish, so only another core could wake it.
    """

    def wait(self, timeout: float | None = None) -> bool:
        raise RuntimeError(_NEVER_SIGNALLED)


def with_scalars_in_memory(body: Any) -> Any:
    """Rewrite a kernel's body to read the scalars that it closes over from memory.

    Otherwise the interpreter would pass the number of each scalar's buffer, and not its value.
    """
    inputs, readers = list(body.invars), []
    for index, variable in enumerate(body.invars):
        if isinstance(variable.aval, ShapedArray):
            in_memory = AbstractRef(ShapedArray((), variable.aval.dtype), pallas_tpu().HBM)
            # JAX caches a trace by its function, and each scalar needs variables of its own.
            reader = jax.make_jaxpr(functools.partial(_read))(in_memory).jaxpr
            [inputs[index]], [equation] = reader.invars, reader.eqns
            readers.append(equation.replace(outvars=[variable]))
    return body.replace(invars=inputs, eqns=[*readers, *body.eqns]) if readers else body


def _read(source: Any) -> Any:
    def through(buffer: Any) -> Any:
        pallas_tpu().sync_copy(source, buffer)
        return buffer[...]

    pallas = importlib.import_module("jax.experimental.pallas")
    return pallas.run_scoped(through, pallas_tpu().SMEM((), source.dtype))


def pallas_tpu() -> Any:
    """Import Pallas's TPU module on first use: it is slow, and most processes have no kernel."""
    return importlib.import_module("jax.experimental.pallas.tpu")
