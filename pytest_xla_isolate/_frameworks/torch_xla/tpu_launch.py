"""A test's process on a TPU: has its own ``xmp.spawn`` start one rank for each of its devices.

That launcher fills in only the variables that are unset. So it would follow those that confine this
process to its chips, or a preset such as Kaggle's, and start too few workers or none that work.
"""

import functools
import os
from typing import Any

from torch_xla import _XLAC
from torch_xla._internal import pjrt

from .workers import finish, run

Variables = dict[str, str | None]

_initialize = pjrt.initialize_multiprocess


def install(workers: list[Variables] | str) -> None:
    """Patch the launcher. ``workers`` has each worker's variables, or says why none can start."""
    run_multiprocess, at_start = pjrt.run_multiprocess, _tpu_variables()

    @functools.wraps(run_multiprocess)
    def launch(fn: Any, *args: Any, **kwargs: Any) -> Any:
        args = functools.partial(_work, fn), *args
        if _tpu_variables() != at_start:  # the test lays them out itself
            return finish(run_multiprocess(*args, **kwargs))
        if isinstance(workers, str):
            raise RuntimeError(f"xmp.spawn cannot start: {workers}")
        before = {name: os.environ.get(name) for name in workers[0]}
        _set(workers[0])  # their bounds tell it how many to start
        pjrt.initialize_multiprocess = functools.partial(_initialize_worker, workers)
        try:
            return finish(run_multiprocess(*args, **kwargs))
        finally:
            pjrt.initialize_multiprocess = _initialize
            _set(before)

    pjrt.run_multiprocess = launch


def _work(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a rank's function. A worker may have two ranks, each in its own thread."""
    return run(functools.partial(fn, *args, **kwargs), _XLAC._xla_get_default_device())


def _initialize_worker(workers: list[Variables], local_rank: int, count: int) -> None:
    _set(workers[local_rank % len(workers)])
    _initialize(local_rank, count)


def _tpu_variables() -> dict[str, str]:
    names = ("TPU_VISIBLE_", "TPU_PROCESS_", "TPU_CHIPS_", "CLOUD_TPU_")
    return {name: value for name, value in os.environ.items() if name.startswith(names)}


def _set(variables: Variables) -> None:
    os.environ.update({name: value for name, value in variables.items() if value is not None})
    for name in (name for name, value in variables.items() if value is None):
        os.environ.pop(name, None)
