"""The pytest process: what has to be put right before a fork."""

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path

from . import libc

_OMP_PAUSE_HARD = 2


def prepare() -> None:
    _stop_openmp()
    # Or the child would write what is buffered a second time.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    libc.flush()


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
