"""A process that collects: memory and servers that all of its forks would write to.

multiprocessing's locks, queues and values, ``shared_memory``, torch's ``share_memory_`` and
``mmap`` all come down to a writable shared mapping.
"""

import re
import sys

from .._process.kernel import read_text

_MAPPING = re.compile(r" rw.s \S+ \S+ (\d+) *(.*)")


class SharedMemory:
    """Finds writable shared mappings. Their list is long, so it is read only after a change."""

    def __init__(self) -> None:
        self._size: int | None = None
        self._present: dict[object, str] = {}
        self._excused: set[object] = set()

    def excuse(self) -> None:
        self._excused.update(self.find())

    def find(self) -> dict[object, str]:
        pages = read_text("/proc/self/statm").split()
        # All but private data, so that Python's own allocations do not count as a change.
        # gVisor gives 0 for that, and then one change could hide another.
        size = int(pages[0]) - int(pages[5]) if pages and int(pages[5]) else None
        if size is None or size != self._size:
            self._size, self._present = size, _mappings()
        return {key: text for key, text in self._present.items() if key not in self._excused}


def _mappings() -> dict[object, str]:
    text = read_text("/proc/self/maps")
    found: dict[object, str] = {}
    for match in _MAPPING.finditer(text):
        start = int(text[text.rfind("\n", 0, match.start()) + 1 : match.start()].split("-")[0], 16)
        if start != _tqdms_lock():
            found["mapping", start, match[1]] = _describe(match[2])
    return found


def _describe(path: str) -> str:
    if path.startswith("/dev/shm/sem."):
        return "made a multiprocessing lock, semaphore, event or queue"
    if not path or path.startswith(("/dev/", "/memfd:", "/SYSV")):
        return "made shared memory"
    return f"mapped {path} for writing"


def _tqdms_lock() -> int | None:
    """Return the address of tqdm's lock, which is harmless: it only keeps lines apart."""
    found: object = sys.modules.get("tqdm.std")
    for name in ("TqdmDefaultWriteLock", "mp_lock", "_semlock", "handle"):
        found = getattr(found, name, None)
    return found if isinstance(found, int) else None


def child_processes() -> dict[object, str]:
    """Describe multiprocessing's live children. An unused manager leaves no other trace."""
    children = getattr(sys.modules.get("multiprocessing.process"), "_children", ())
    return {
        ("process", child.pid): f"started the process {child.name!r}"
        for child in list(children)
        if child.is_alive()
    }
