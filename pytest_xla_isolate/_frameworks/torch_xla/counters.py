"""Any process: torch_xla's counters, as totals that a test's ``met.clear_all()`` does not reset.

Each is counted as a computation is asked for, so reading them waits for nothing. The metrics of
runs are not: a run is counted once it is over, which may be in a later phase, or a later test.

Compiles are the runtime's metric. The counter ``UncachedCompile`` misses the graph that gathers a
sharded tensor for a read, and torch.compile clears it and then puts it back.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..._model.costs import Costs
from ..base import Work
from .traces import Traces

RENDEZVOUS = "CpuRankRendezvous"
_SCALAR_READ = "aten::_local_scalar_dense"  # torch_xla counts it as a fallback
_CACHED = "CachedCompile"
_COMPILES = ("CompileTime", "EagerOpCompileTime")
_TRANSFERS = "TransferFromDeviceTime"
_RUNS = ("ExecuteTime", "EagerOpExecuteTime", "ExecuteReplicatedTime")
# The last two compile under SPMD.
_ONLY_COMPILE = ("_xla_warm_up_cache", "_get_xla_tensors_hlo", "_get_xla_tensors_hlo_proto")


class Counters:
    """Reads torch_xla's counts.

    It wraps the native functions that clear them, and those that only run or only compile a graph.
    """

    def __init__(self, native: Any) -> None:
        self._native = native
        self._cleared: Counter[str] = Counter()
        self._cleared_fallbacks: Counter[str] = Counter()
        self._uncounted_runs = 0
        self.traces = Traces()
        wrappers: dict[str, Callable[..., Any]] = {
            "_clear_xla_metrics": self._clear,
            "_clear_xla_counters": self._clear,
            "_run_cached_graph": self._run_cached_graph,
        }
        for name, wrapper in wrappers.items():
            if hasattr(native, name):
                setattr(native, name, functools.partial(wrapper, getattr(native, name)))
        for name in _ONLY_COMPILE:
            if hasattr(native, name):
                setattr(native, name, _CompileOnly(self, getattr(native, name)))

    def compiles(self) -> int:
        return sum(map(self._metric, _COMPILES))

    def graphs(self) -> int:
        return self.compiles() + self._counter(_CACHED) + self._uncounted_runs

    def transfers(self) -> int:
        return self._metric(_TRANSFERS)

    def fallbacks(self) -> Counter[str]:
        found = self._cleared_fallbacks.copy()
        for name in self._native._get_executed_fallback_ops():
            if name != _SCALAR_READ:
                found[name] += self._native._xla_counter_value(name)
        return found

    def costs(self) -> Costs:
        fallbacks = self.fallbacks().total()
        return Costs(self.compiles(), self.graphs(), self.transfers(), fallbacks, self.traces.count)

    def work(self) -> Work:
        begun = self.compiles() + self.graphs() + self.transfers() + self._counter(RENDEZVOUS)
        return Work(begun, sum(map(self._metric, _RUNS)))

    def _counter(self, name: str) -> int:
        return self._cleared[name] + int(self._native._xla_counter_value(name) or 0)

    def _metric(self, name: str) -> int:
        return self._cleared[name] + int((self._native._xla_metric_data(name) or [0])[0])

    def _totals(self) -> Counter[str]:
        counters = {name: self._counter(name) for name in (_CACHED, RENDEZVOUS)}
        metrics = {name: self._metric(name) for name in (_TRANSFERS, *_COMPILES, *_RUNS)}
        return Counter(counters | metrics)

    def _clear(self, clear: Callable[[], None]) -> None:
        totals, fallbacks = self._totals(), self.fallbacks()
        clear()
        self._cleared += totals - self._totals()
        self._cleared_fallbacks += fallbacks - self.fallbacks()

    def _run_cached_graph(self, run: Callable[..., Any], *args: Any) -> Any:
        self._uncounted_runs += 1
        return run(*args)

    def discount_runs(self, since: int) -> None:
        """Note that none has run of the graphs that were counted after that many."""
        self._uncounted_runs -= self.graphs() - since


class _CompileOnly:
    """Stands for a native function that compiles a graph, and does not run it.

    PT_XLA_DEBUG tells the cause of a compile from the innermost Python frame, so we must add none.
    Python therefore calls what the property returns, and drops that as soon as the call is over.
    """

    def __init__(self, counters: Counters, native: Callable[..., Any]) -> None:
        self._counters, self._native = counters, native

    @property
    def __call__(self) -> Callable[..., Any]:
        call = functools.partial(self._native)
        weakref.finalize(call, self._counters.discount_runs, since=self._counters.graphs())
        return call
