"""Any process: a child forked beside libgomp's pool hangs in its first parallel region.

torch starts that pool for any CPU operation on more than 2^15 elements. Once it is ended, each
process starts its own when it needs one. An old libgomp, such as torch 2.6's, cannot end it.
"""

import contextlib
import ctypes
import os
import re

from .kernel import read_text

_PAUSE_HARD = 2


def end_pools() -> None:
    for path in set(re.findall(r"(?m)/.*/libgomp[^/\n]*$", read_text("/proc/self/maps"))):
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(_PAUSE_HARD)
