"""Any process: what XLA's code for the CPU depends on."""

import contextlib
import functools
import itertools
import os

# On x86 and on ARM. Other lines, such as the clock's rate, change from moment to moment.
_FIELDS = (
    *("vendor_id", "cpu family", "model", "model name", "flags"),
    *("CPU implementer", "CPU architecture", "CPU variant", "CPU part", "Features"),
)


def describe(cpuinfo: str, cores: int) -> str:
    """Describe the processor, for a cache key.

    XLA picks instructions by the model and its features, and splits loops by the number of cores.
    """
    pairs = (line.partition(":") for line in cpuinfo.splitlines())
    found = [(name.strip(), value.strip()) for name, _, value in pairs if name.strip() in _FIELDS]
    return repr((os.uname().machine, found or os.uname().nodename, cores))


@functools.cache
def of_this_host() -> str:
    first = ""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        first = "".join(itertools.takewhile(str.strip, file))
    has_a_mask = hasattr(os, "sched_getaffinity")
    return describe(first, len(os.sched_getaffinity(0)) if has_a_mask else os.cpu_count() or 0)
