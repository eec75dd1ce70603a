"""Any process: what the kernel tells of processes, in /proc and /sys."""

import contextlib
import re
from pathlib import Path


def read_text(path: str | Path) -> str:
    """Empty if the file is missing, as it is once its process has gone."""
    try:
        return Path(path).read_text(errors="surrogateescape")
    except OSError:
        return ""


def read_table(path: str | Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"(?m)^(\w+):? +(\d+)", read_text(path))}


def library_waited_in(thread: int) -> str:
    """The path of the code whose system call a thread, or a process's first, is blocked in."""
    with contextlib.suppress(IndexError, ValueError):
        address = int(read_text(f"/proc/{thread}/syscall").split()[-1], 16)
        maps = read_text(f"/proc/{thread}/maps")
        for start, end, path in re.findall(r"(?m)^(\w+)-(\w+) [^/\n]*(/.*)", maps):
            if int(start, 16) <= address < int(end, 16):
                return str(path)
    return ""
