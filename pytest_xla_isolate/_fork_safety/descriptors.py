"""A process that collects: open descriptors through which its forks would reach each other.

Two kinds of file are harmless. One that is only read is opened again in each fork, and in one
that is only written, such as a log, each fork goes on where the last has stopped.
"""

import contextlib
import functools
import os
import stat
import sys
from collections.abc import Container, Iterator
from typing import Any

from .._process.kernel import read_text


class Descriptors:
    """Finds pipes, sockets, locked files and read-write files, such as SQLite's."""

    def __init__(self) -> None:
        self._excused: set[object] = set()

    def excuse(self, but: Container[object]) -> None:
        self._excused.update(key for key, _, _ in _open() if key not in but)

    def find(self) -> dict[object, str]:
        found: dict[object, str] = {}
        for key, descriptor, mode in _open():
            with contextlib.suppress(OSError):
                if key not in self._excused and (text := describe(descriptor, mode)):
                    if descriptor in _harmless():
                        self._excused.add(key)
                    else:
                        found[key] = text
        return found


def _open() -> Iterator[tuple[object, int, int]]:
    """Yield a key, the number and the mode of each open descriptor. Duplicates share a key."""
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                status = os.fstat(descriptor)
                # Event and timer descriptors have no type, and one inode between them.
                which = None if stat.S_IFMT(status.st_mode) else descriptor
                yield (status.st_dev, status.st_ino, which), descriptor, status.st_mode


def describe(descriptor: int, mode: int) -> str | None:
    """What another process would meet through this descriptor, if it is more than a plain file."""
    import fcntl  # Windows lacks it, and must be able to load the plugin

    if stat.S_ISFIFO(mode):
        return "opened a pipe"
    if stat.S_ISSOCK(mode):
        return "opened a socket"
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    if path.startswith("anon_inode:"):
        return f"opened {path}"
    if os.path.basename(path).startswith(".coverage"):  # each process writes its own
        return None
    if _shows_a_lock(descriptor):
        return f"locked {path}"
    if stat.S_ISREG(mode) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR:
        return f"opened {path} to read and write"
    if (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) and not _kernel_shows_locks():
        return f"opened {path} and may have locked it (this kernel does not tell)"
    return None


def _shows_a_lock(descriptor: int) -> bool:
    return "\nlock:" in read_text(f"/proc/self/fdinfo/{descriptor}")


@functools.cache
def _kernel_shows_locks() -> bool:
    """Whether /proc shows a file's locks, which under gVisor it does not.

    Probing the user's file instead would drop its POSIX locks when the probe is closed. A pipe
    needs no directory, and conda's Python has no ``memfd_create``.
    """
    import fcntl

    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb"), contextlib.suppress(OSError):
        fcntl.flock(reader, fcntl.LOCK_EX)
        return _shows_a_lock(reader)
    return False


def _harmless() -> set[int | None]:
    """Return the descriptors of log handlers, multiprocessing's tracker and torch's compilers."""
    handlers = [reference() for reference in _global("logging", "_handlerList")]
    pools = _global("torch._inductor.async_compile", "_pool_set")
    tracker = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", 0)
    found = {getattr(tracker, "_fd", None)}
    for owner in handlers + pools:
        for name in ("stream", "socket", "sock", "read_pipe", "write_pipe"):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                found.add(getattr(owner, name).fileno())
    return found


def _global(module: str, name: str) -> list[Any]:
    return list(getattr(sys.modules.get(module), name, ()))
