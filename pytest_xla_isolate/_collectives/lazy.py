"""A CPU rank's process: makes each collective an operation in the graph, as it is on a TPU.

The operation is a custom call, which comes back into Python on one of XLA's threads. Four things
make that harder than it sounds:

- **Which collective is this?** A number in the graph would compile each step anew, so its serial
  number is an input, in a buffer that we lend to XLA.
- **Order.** XLA may run two independent calls in either order, so each takes a token from the one
  before. The token would keep a dropped collective in the graph. So the results alone depend on a
  second lent buffer, and a collective is skipped once XLA has given that back.
- **Repeats.** A read runs a graph without ending it, so the next read or sync runs it again. That
  happens on one rank alone whenever a failed assert prints a tensor, and waiting there would turn
  the other ranks' errors into the first cause. So a repeat gets the first run's results at once.
  The ranks compare their repeats later: at the next collective or sync, or as the phase ends.
- **Errors.** XLA passes on only their text, and from a sync not even that until the next one. So a
  sync waits for its graph, and the error is kept until it has been raised as itself.
"""

import contextlib
import ctypes
import functools
import gc
import hashlib
import itertools
import math
import re
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.dlpack
import torch_xla
from torch_xla import _XLAC

from .._errors import CollectiveError, Unsupported
from .._frameworks.torch_xla import pending
from .._frameworks.user_lines import call_site, user_line
from . import eager
from .custom_calls import API_VERSION, Registry
from .operations import Collective, Tensor, Tensors, memory_at

__tracebackhide__ = True

_RELEASES = ("2.6.", "2.7.", "2.8.", "2.9.")
# The functions that run a graph without reading it, and whether that graph is then over.
LAUNCHERS = {
    "_xla_step_marker": True,
    "_xla_sync_live_tensors": True,
    "_run_cached_graph": True,
    "_xla_sync_multi": False,
}
_NEEDED = (*LAUNCHERS, "_clear_pending_irs", "_xla_custom_call", "_from_dlpack")
_DTYPES = {
    "pred": "bool",
    "bf16": "bfloat16",
    "f8e5m2": "float8_e5m2",
    "f8e4m3fn": "float8_e4m3fn",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (64, 128)},
    **{f"s{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_SHAPE = re.compile(r"XLA Shape: (\w+)\[([\d,]*)\]")
_DEVICE_ID = 12  # its offset in DLPack's struct
_in_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

_Layout = tuple[Any, list[int]]  # a dtype and a shape


@functools.cache
def registry() -> Registry:
    """Return XLA's registry of custom calls, or raise Unsupported. This starts no runtime."""
    if not torch_xla.__version__.startswith(_RELEASES):
        raise Unsupported("that release has not been tested with them")
    if missing := [name for name in _NEEDED if not hasattr(_XLAC, name)]:
        raise Unsupported(f"it has no {missing[0]}")
    return Registry(_XLAC.__file__)


class _Lent:
    """A number in a buffer of ours. XLA holds that for as long as any graph can use it."""

    def __init__(self, value: list[int] | bool) -> None:
        # A view of an inference tensor does not hold its base, and older releases export a view.
        with torch.inference_mode(False):
            self._buffer = torch.tensor(value, device="cpu")

    def on(self, device: int) -> Tensor:
        with torch.inference_mode(False):
            capsule = torch.utils.dlpack.to_dlpack(self._buffer)
        ctypes.c_int32.from_address(_in_capsule(capsule, b"dltensor") + _DEVICE_ID).value = device
        tensor = _XLAC._from_dlpack(capsule)
        if not self.is_held():  # then its collective would be skipped
            raise Unsupported("XLA copied a buffer that it was lent. Use --xla-collectives=eager.")
        return tensor

    def is_held(self) -> bool:
        return bool(self._buffer._use_count() > 1)


@dataclass(eq=False)
class _Node:
    """A traced collective, for as long as a graph can run it."""

    serial: int
    collective: Collective
    inputs: list[_Layout]
    outputs: list[_Layout]
    by_the_graph: _Lent
    by_its_results: _Lent
    dropped: bool = False
    first_run: str | None = None  # the line, if a repeat may follow
    results: Tensors = ()  # for that repeat
    error: str | None = None


class Graphs:
    """The collectives in one device's graphs.

    The test's threads trace and launch. XLA's thread calls ``_run`` while one of them waits.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        self._serials = itertools.count()
        self._nodes: dict[int, _Node] = {}
        self._tokens: dict[_Node, Tensor] = {}  # of those that have yet to run, in order
        self._repeats: list[tuple[_Node, str]] = []  # not yet compared; each with its line
        self._failure: BaseException | None = None  # not yet raised
        self._launch: tuple[str, bool] | None = None  # its line, and whether it ends the graph
        self._thread = threading.get_ident()  # the one that is likely to read
        self._has_run = self._phase_failed = False

    def submit(self, collective: Collective, tensors: Tensors) -> Tensors:
        self._settle()
        inputs = [*map(_layout, tensors)]
        if _XLAC._get_use_eager_mode() or None in inputs:
            return eager.submit(collective, tensors)
        if user_line(sys._getframe()):
            self._thread = threading.get_ident()
        if self._has_run:
            self._forget_the_past()
        while self._tokens and not next(reversed(self._tokens)).by_its_results.is_held():
            self._tokens.popitem()
        serial = next(self._serials)
        by_the_graph, by_its_results = _Lent([serial]), _Lent(True)
        operands = [by_the_graph.on(self._device), *tensors]
        operands += itertools.islice(reversed(self._tokens.values()), 1)
        *results, token = self._trace(operands, collective, [tensor.dtype for tensor in tensors])
        layouts: list[Any] = [inputs, [*map(_layout, results)]]
        node = _Node(serial, collective, layouts[0], layouts[1], by_the_graph, by_its_results)
        self._nodes[serial], self._tokens[node] = node, token
        pending.leave_out(token)
        held = by_its_results.on(self._device)
        return [torch.where(held, result, result) for result in results]

    def _trace(self, operands: Tensors, collective: Collective, dtypes: list[Any]) -> Any:
        # Results' shapes and the arguments count in a graph's hash only through the target's name.
        shapes = collective.shapes
        digest = hashlib.sha256(repr((shapes, collective.constants)).encode()).hexdigest()[:16]
        target = f"collective_{self._device}_{digest}"
        registry().add(target, self._run)
        outputs = [*shapes, []], [*dtypes, torch.bool]  # and a token
        return _XLAC._xla_custom_call(operands, target, *outputs, True, "", API_VERSION, {})

    def launch(self, run: Callable[[], Any], ends_the_graph: bool) -> Any:
        """Call ``run``, one of the LAUNCHERS, wait for its collectives, and raise their error."""
        self._raise_failure()
        if ends_the_graph:
            self.drop_tokens()  # or they would be among its results
        self._forget_the_past()
        if not self._nodes:
            result = run()
        else:
            self._launch = call_site(), ends_the_graph
            try:
                result = run()
                self._wait()
            except RuntimeError:
                if self._failure is None:
                    raise
            finally:
                self._launch = None
        self._settle()
        return result

    def drop_tokens(self) -> None:
        self._tokens.clear()

    def end_phase(self, error: BaseException | None) -> BaseException | None:
        """See ``RankRuntime.end_phase``."""
        if error is None:
            try:
                self._settle()
            except CollectiveError as failure:
                error = failure
        elif self._failure and _stands_for(error, self._failure):
            error = self._failure.with_traceback(error.__traceback__)
        if self._failure:
            self._failure = None
            self._drain()
        self._phase_failed = error is not None
        return error

    def end_round(self) -> None:
        self._repeats.clear()
        self.drop_tokens()
        if self._phase_failed and self._nodes:
            self._drain()  # pytest may have printed a tensor of the failed graph
            gc.collect()  # an exception's frames hold results, which the next test would run
        self._phase_failed = False

    def _settle(self) -> None:
        self._raise_failure()
        repeats, self._repeats = self._repeats, []
        for node, line in sorted(repeats, key=lambda repeat: repeat[0].serial):
            node.collective.run([], [], by=(node.first_run or "", line))

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            self._drain()
            raise failure from None

    def _wait(self) -> None:
        _XLAC._xla_wait_device_ops([f"CPU:{self._device}"])

    def _drain(self) -> None:
        """Discard torch_xla's copy of the error, which the next graph would raise."""
        with contextlib.suppress(RuntimeError):
            self._wait()

    def _forget_the_past(self) -> None:
        if self._has_run and any(node.first_run for node in self._nodes.values()):
            self._wait()  # a read returns before its run has let go of the buffers
        self._has_run = False
        for node in reversed([*self._nodes.values()]):
            node.dropped = not node.by_its_results.is_held()
            if node.dropped or node.first_run or node.error:
                self._tokens.pop(node, None)
            if not node.by_the_graph.is_held():
                del self._nodes[node.serial]

    def _run(self, outputs: int, inputs: int) -> str | None:
        """Serve a custom call from XLA. Return the text of an error that is to fail the graph."""
        self._has_run, node = True, None
        try:
            serial, *_ = _tensors_at(inputs, [(torch.int64, [])])
            node = self._nodes[int(serial)]
            if node.dropped or not (self._launch or node.by_its_results.is_held()):
                return None
            if node.error:
                return node.error
            if self._phase_failed and not node.first_run:  # pytest is printing a tensor
                return "The test has failed, so this collective was not run."
            _, *operands = _tensors_at(inputs, [(torch.int64, []), *node.inputs])
            self._exchange(node, operands, _tensors_at(outputs, node.outputs))
        except BaseException as error:
            self._failure = self._failure or error.with_traceback(None)
            if node is not None:
                node.error = str(error)
            return str(error)
        return None

    def _exchange(self, node: _Node, inputs: Tensors, results: Tensors) -> None:
        line, is_the_last_run = self._launch or (self._reading_line(), False)
        if node.first_run:
            self._repeats.append((node, line))
            for result, kept in zip(results, node.results, strict=True):
                result.copy_(kept)
        else:
            node.collective.run(inputs, results, by=(line,))
            # In a loop, the next run is no repeat: it has other inputs.
            if not is_the_last_run and not node.collective.tracer:
                node.first_run, node.results = line, [result.clone() for result in results]

    def _reading_line(self) -> str:
        return user_line(sys._current_frames().get(self._thread)) or "a read"


def _stands_for(error: BaseException, failure: BaseException) -> bool:
    """Whether to report a collective's ``failure`` in place of the test's ``error``.

    A failed assert stays: its message may quote a failure that printing its tensors has caused.
    """
    is_quoted = str(failure).partition("\n")[0] in str(error)
    would_hide_it = type(error).__name__ in ("Skipped", "SkipTest", "XFailed")
    return would_hide_it or (is_quoted and not isinstance(error, AssertionError))


def _layout(tensor: Tensor) -> _Layout | None:
    """Return a tensor's dtype and shape in XLA, or None for a dynamic shape.

    XLA_USE_BF16 makes that dtype differ from torch's.
    """
    found = _SHAPE.search(_XLAC._get_xla_tensor_debug_info(tensor))
    if found is None or found[1] not in _DTYPES:
        return None
    return getattr(torch, _DTYPES[found[1]]), [int(n) for n in found[2].split(",") if n]


def _tensors_at(addresses: int, layouts: Sequence[_Layout]) -> list[Tensor]:
    tensors = []
    pointers = memory_at(addresses, 8 * len(layouts)).cast("P")
    for address, (dtype, shape) in zip(pointers, layouts, strict=True):
        if length := math.prod(shape) * dtype.itemsize:
            tensors.append(torch.frombuffer(memory_at(address, length), dtype=dtype).view(shape))
        else:
            tensors.append(torch.empty(shape, dtype=dtype, device="cpu"))
    return tensors
