"""The pytest process: whether the kernel has killed a process for memory."""

import contextlib
import math
import time
from pathlib import Path

from .kernel import read_table, read_text

ROOT = Path("/")

_last_reading: tuple[float, int | None] = (-math.inf, None)


def kills(max_age: float = 0) -> int | None:
    """The kernel's count for our cgroup, or failing that for the machine."""
    global _last_reading
    if time.monotonic() - _last_reading[0] >= max_age:  # a reading costs as much as a short test
        _last_reading = time.monotonic(), _read()
    return _last_reading[1]


def _read() -> int | None:
    files = []
    with contextlib.suppress(ValueError):
        for line in read_text(ROOT / "proc/self/cgroup").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                mount, name = "sys/fs/cgroup", "memory.events"
            elif "memory" in controllers.split(","):
                mount, name = "sys/fs/cgroup/memory", "memory.oom_control"
            else:
                continue
            # A container may have its own group mounted as the root.
            files += [ROOT / mount / group.lstrip("/") / name, ROOT / mount / name]
    for file in [*files, ROOT / "proc/vmstat"]:
        if (count := read_table(file).get("oom_kill")) is not None:
            return count
    return None
