"""A test process, and the ranks that its own `xmp.spawn` starts: one process and device each."""

import contextlib
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch.multiprocessing

from .._errors import RankLeft
from .._frameworks.torch_xla import autograd, lost_errors, workers
from .._model.job import Placement
from .._model.outcome import Finding, Kind, Outcome, combine, decide
from . import bindings
from .exchange import Link
from .lazy import Graphs

# A rank's pipe stays open after its death if a child of its own holds it.
_CHECK_RANKS = 0.5


class RankTraceback(Exception):
    """The cause attached to a rank's exception, whose own traceback does not survive pickling."""


def run(
    placement: Placement, notes: list[str], work: Callable[[], Any], start_method: str
) -> dict[int, Any]:
    """Run ``work`` on each rank, and return the results. The first failure stops the others."""
    __tracebackhide__ = True
    count, is_lazy = placement.devices or 1, bindings.can_be_lazy(placement.collectives, notes)
    context = torch.multiprocessing.get_context(start_method)
    ranks: dict[int, tuple[Any, Connection]] = {}
    with tempfile.TemporaryDirectory(dir=placement.directory, ignore_cleanup_errors=True) as world:
        try:
            for rank in range(count):
                # Pickled even for a fork, as torch_xla does: a lambda must not pass here only.
                job = bytes(ForkingPickler.dumps(work))
                reader, writer = context.Pipe(duplex=False)
                arguments = world, rank, count, is_lazy, job, writer
                process = context.Process(target=_rank, args=arguments)
                with writer, _one_device():
                    process.start()
                ranks[rank] = process, reader
            results = _collect(ranks)
            for rank, (process, _) in ranks.items():
                process.join()
                if process.exitcode:
                    raise _died(rank, process)
            return workers.finish(dict(sorted(results.items())))
        finally:
            for process, _ in ranks.values():
                process.kill()
            for process, reader in ranks.values():
                process.join()
                reader.close()


def _collect(ranks: dict[int, tuple[Any, Connection]]) -> dict[int, Any]:
    __tracebackhide__ = True
    results: dict[int, Any] = {}
    outcomes: list[Outcome[BaseException]] = []
    running = dict(ranks)
    while running:
        # After a failure, one more look: a rank reports before it leaves, so a cause is in by now.
        last_look = len(outcomes) > len(results)
        wait([reader for _, reader in running.values()], 0 if last_look else _CHECK_RANKS)
        for rank, (process, reader) in list(running.items()):
            if process.is_alive() and not reader.poll():
                continue
            del running[rank]
            try:
                if not reader.poll():
                    raise EOFError
                value, trace = pickle.loads(reader.recv_bytes())
            except (EOFError, OSError):
                process.join(_CHECK_RANKS)
                outcomes.append(_failed(rank, _died(rank, process), len(outcomes)))
                continue
            if trace is None:
                results[rank] = value
                outcomes.append(decide([]))
            else:
                value.__cause__ = RankTraceback(f"in rank {rank}:\n{trace}") if trace else None
                outcomes.append(_failed(rank, value, len(outcomes)))
        if last_look:
            break
    if failures := combine(outcomes).failures:
        raise failures[0].cause
    return results


def _failed(rank: int, error: BaseException, order: int) -> Outcome[BaseException]:
    kind = Kind.SECONDARY if isinstance(error, RankLeft) else Kind.FAILURE
    return decide([Finding(kind, error, rank, order)])


def _died(rank: int, process: Any) -> BrokenProcessPool:
    # The type that torch_xla raises.
    return BrokenProcessPool(f"rank {rank} ended abruptly, with exit code {process.exitcode}")


@contextlib.contextmanager
def _one_device() -> Iterator[None]:
    before = os.environ.get("CPU_NUM_DEVICES")
    os.environ["CPU_NUM_DEVICES"] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ["CPU_NUM_DEVICES"]
        else:
            os.environ["CPU_NUM_DEVICES"] = before


def _rank(
    directory: str, rank: int, size: int, is_lazy: bool, job: bytes, parent: Connection
) -> None:
    # Again, because a fork server may be older than the call.
    os.environ["CPU_NUM_DEVICES"] = "1"
    link = Link(directory, rank, size)
    try:
        graphs = bindings.install([link], directory, 1, is_lazy)
        report = pickle.dumps((_work(job, graphs), None))
    except BaseException as error:
        trace = "" if getattr(error, "says_where", False) else traceback.format_exc()
        try:
            report = pickle.dumps((error, trace))
            pickle.loads(report)
        except Exception:
            report = pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))
    # After a failure this process is killed as soon as the report is read.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    parent.send_bytes(report)
    link.end_test()


def _work(job: bytes, graphs: list[Graphs]) -> Any:
    lost_errors.forget()
    autograd.allow_early_passes()  # a rank on a TPU starts its runtime first
    checks = [of_a_device.end_phase for of_a_device in graphs]
    return workers.run(lambda: pickle.loads(job)(), None, checks)
