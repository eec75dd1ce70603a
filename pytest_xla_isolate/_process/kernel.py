"""Any process: what the kernel tells of processes, in /proc and /sys."""

import contextlib
import math
import re
import time
from pathlib import Path

ROOT = Path("/")


def read_text(path: str | Path) -> str:
    """Empty if the file is missing, as it is once its process has gone."""
    try:
        return Path(path).read_text(errors="surrogateescape")
    except OSError:
        return ""


def read_table(path: str | Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"(?m)^(\w+):?[ \t]+(\d+)", read_text(path))}


def library_waited_in(thread: int) -> str:
    """The path of the code whose system call a thread, or a process's first, is blocked in."""
    with contextlib.suppress(IndexError, ValueError):
        return _library_at(thread, int(read_text(f"/proc/{thread}/syscall").split()[-1], 16))
    return ""


def library_waiting(thread: int) -> str:
    """The path of the library that called ``syscall`` in a blocked thread of this process."""
    with (
        contextlib.suppress(IndexError, OSError, ValueError),
        open("/proc/self/mem", "rb", 0) as memory,
    ):
        memory.seek(int(read_text(f"/proc/{thread}/syscall").split()[-2], 16))  # its stack pointer
        return _library_at(thread, int.from_bytes(memory.read(8), "little"))
    return ""


def _library_at(thread: int, address: int) -> str:
    maps = read_text(f"/proc/{thread}/maps")
    for start, end, path in re.findall(r"(?m)^(\w+)-(\w+) [^/\n]*(/.*)", maps):
        if int(start, 16) <= address < int(end, 16):
            return str(path)
    return ""


class OomKills:
    """Tells whether the kernel has killed a process for memory while a test ran."""

    def __init__(self) -> None:
        self._count: int | None = None
        self._read_at = -math.inf

    def mark(self) -> None:
        """Call this as a test begins."""
        if time.monotonic() - self._read_at >= 1:  # a reading costs as much as a short test
            self._count, self._read_at = _oom_kills(), time.monotonic()

    def any_since_the_mark(self) -> bool:
        now = _oom_kills()
        self._read_at = -math.inf  # the next test must not be blamed for the same kill
        return now is not None and self._count is not None and now > self._count


def _oom_kills() -> int | None:
    """The count for our cgroup, or failing that for the machine."""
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


def spare_memory() -> int:
    """The bytes that the machine has to spare, or our container if that has fewer."""
    spare = [1024 * read_table(ROOT / "proc/meminfo").get("MemAvailable", 2**40)]
    text = read_text(ROOT / "proc/self/cgroup")
    for pattern, mount, names in (
        (r"^0::/(.*)", "sys/fs/cgroup", ("memory.max", "anon")),
        (r"^\d+:memory:/(.*)", "sys/fs/cgroup/memory", ("memory.limit_in_bytes", "total_rss")),
    ):
        for group in map(Path, re.findall(pattern, text, re.MULTILINE)):
            for directory in (ROOT / mount / above for above in (group, *group.parents)):
                if (limit := read_text(directory / names[0]).strip()).isdigit():
                    spare.append(
                        int(limit) - read_table(directory / "memory.stat").get(names[1], 0)
                    )
    return min(spare)


def kills_whole_groups() -> bool:
    """Whether a kill for memory takes every process of our cgroup, as on GKE."""
    groups = re.findall(r"(?m)^0::/(.*)", read_text(ROOT / "proc/self/cgroup"))
    files = (ROOT / "sys/fs/cgroup" / group / "memory.oom.group" for group in (*groups, ""))
    return any(read_text(file).strip() == "1" for file in files)
