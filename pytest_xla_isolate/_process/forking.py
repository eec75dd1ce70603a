"""The pytest process: what has to be put right before a fork."""

import contextlib
import ctypes
import os
import random
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import files, libc

MANY = 40
_OMP_PAUSE_HARD = 2


@dataclass(frozen=True)
class Inheritance:
    """What each fork of the template restores, to be as the pytest process was."""

    random_state: tuple[Any, ...]
    files: files.Inherited

    def claim(self) -> None:
        random.setstate(self.random_state)  # a fork reseeds it
        self.files.detach_readers()


def fork(body: Callable[[], None]) -> int:
    """The child never returns: it would unwind into a second copy of the pytest run."""
    with warnings.catch_warnings():
        # Python and JAX warn of any fork beside a thread. Our callers have looked closer.
        warnings.simplefilter("ignore")
        pid = os.fork()
    if pid:
        return pid
    try:
        body()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def prepare(many_forks: bool) -> Inheritance:
    _stop_openmp()
    # Or the child would write what is buffered a second time.
    files.flush([sys.stdout, sys.stderr])
    libc.flush()
    inheritance = Inheritance(random.getstate(), files.Inherited())
    if many_forks:  # it costs as much as it saves in a few dozen
        libc.use_huge_pages()
    return inheritance


def _stop_openmp() -> None:
    """A child forked beside libgomp's pool hangs in its first parallel region.

    torch starts that pool for any CPU operation on more than 2^15 elements. Once it is ended,
    each process starts its own when it needs one.
    """
    with contextlib.suppress(OSError):
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
        for path in set(re.findall(r"/.*/libgomp[^/\n]*$", maps, re.MULTILINE)):
            with contextlib.suppress(OSError, AttributeError):
                ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)
