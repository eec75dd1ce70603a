"""Five failures whose symptom hides their cause. All fail on purpose, and none needs a TPU."""

import ctypes
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch_xla.core.xla_model as xm

from pytest_xla_isolate import xla_isolated, xla_spawn


@xla_spawn(2)
def test_crash_in_openmp(xla_rank):
    """On a pod, one rank dies of SIGSEGV inside GOMP_parallel.

    A CPU does not crash there by itself. As a stand-in, rank 1 has the real OpenMP runtime run
    strlen(NULL) as a parallel region.
    """
    if xla_rank == 1:
        openmp, libc = ctypes.CDLL("libgomp.so.1"), ctypes.CDLL(None)
        openmp.GOMP_parallel(libc.strlen, None, 1, 0)
    xm.rendezvous("trained")


def reduce_gradients():
    ctypes.string_at(0)


@xla_isolated
def test_broken_process_pool():
    """On a TPU, a worker of xmp.spawn segfaults in all_reduce, as its model is still on the CPU.

    The pool stands in for the one inside xmp.spawn, and a null pointer for the collective. So the
    report has the worker's signal and stack, but not the hint that all_reduce's frames would give.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(reduce_gradients).result()


def normalize(rows):
    return torch.ones(rows).mul(0.5)


@xla_isolated(timeout=3)
def test_hang_above_32768_rows():
    """No stand-in: a CPU hangs just as a TPU host does. With 2**15 rows, this passes."""
    rows = 2**15 + 1
    torch.set_num_threads(2)  # also on a machine with one core
    normalize(rows)  # starts OpenMP's threads, which a fork does not inherit
    worker = multiprocessing.get_context("fork").Process(target=normalize, args=(rows,))
    worker.start()
    worker.join()


@xla_spawn(2, memory_limit="200MB", timeout=20)
def test_each_rank_loads_its_own_copy():
    """On a TPU host, the copies fill the memory, and the kernel kills a rank with SIGKILL.

    A small memory_limit stands in for the size of the host: one copy fits, and two do not.
    """
    data_set = b"x" * 120_000_000
    time.sleep(10)  # training
    assert data_set


@xla_isolated
def test_stale_memory_handle():
    """On a TPU, a test fails because an earlier one in its process used another number of cores.

    torch_xla 2.9 has no XRT runtime, so raising its error stands in for it.
    """
    raise RuntimeError("Not found: XRT memory handle not found: 4611686018427387904")
