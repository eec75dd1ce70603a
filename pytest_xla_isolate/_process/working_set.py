"""A fork server and its forks: maps the pages that a test will touch, before the test begins.

Most of a short test's time goes to page faults. Python writes to every object that it reads, so
the kernel copies each such page, and a fork starts with none of its libraries' code mapped. Tests
touch much the same pages. So now and then a fork notes which it has, and later forks ask for those
at once, which is cheaper, and is usually done while the previous test runs.

No byte of memory changes. Where the kernel refuses, as before Linux 5.14, the faults remain.
"""

import contextlib
import marshal
import mmap
import re
from pathlib import Path

from . import libc
from .kernel import read_text

_READ, _WRITTEN = 1, 2
_POPULATE = {_READ: 22, _WRITTEN: 23}  # madvise's MADV_POPULATE_READ and MADV_POPULATE_WRITE
_ENTRY = 8  # bytes for each page, in /proc/self/pagemap
# By an entry's last byte: 0x80 present, 0x20 of a file, 1 ours alone.
_USE = bytes({0x81: _WRITTEN, 0xA0: _READ, 0xA1: _READ}.get(flags, 0) for flags in range(256))
_MOST_WRITTEN = 32 << 20  # bytes. More would be the data of a few tests, and not what all touch
_LARGEST = 1 << 30  # mapping that is looked at
_SAMPLES = (4, 32, 256, 2048)  # which forks. Beside torch, each costs as much as three tests

Uses = dict[int, bytes]  # by the address of a mapping: how each of its pages was used


class WorkingSet:
    """The pages that the last two sampled forks both touched. Make it in the server."""

    def __init__(self) -> None:
        self._forks = 0
        self._last: Uses = {}
        self._runs: list[tuple[int, int, int]] = []  # address, length and advice
        self._mappings: list[tuple[int, int]] = []  # only when the coming fork is a sample

    def before_a_fork(self, file: Path) -> None:
        """``file``: where that fork may leave its sample."""
        self._file = file
        self._forks += 1
        self._mappings = _private_mappings() if self._forks in _SAMPLES else []

    def load(self) -> None:
        """In a fork, as it starts."""
        for run in () if self._mappings else self._runs:
            libc.advise(*run)

    def sample(self) -> None:
        """In a fork, as it ends. The test may have left anything patched."""
        if self._mappings:
            with contextlib.suppress(Exception):
                self._file.write_bytes(marshal.dumps(_uses(self._mappings)))

    def learn(self) -> None:
        """In the server, once a fork has ended."""
        if self._mappings:
            with contextlib.suppress(OSError, EOFError, ValueError):  # it has crashed
                last, self._last = self._last, marshal.loads(self._file.read_bytes())
                self._runs = _runs(last or self._last, self._last)


def _uses(mappings: list[tuple[int, int]]) -> Uses:
    uses = {}
    with open("/proc/self/pagemap", "rb", 0) as pagemap:
        for start, end in mappings:
            pagemap.seek(_ENTRY * (start // mmap.PAGESIZE))
            entries = pagemap.read(_ENTRY * ((end - start) // mmap.PAGESIZE))
            uses[start] = entries[_ENTRY - 1 :: _ENTRY].translate(_USE)
    return uses


def _private_mappings() -> list[tuple[int, int]]:
    found = re.findall(r"(?m)^(\w+)-(\w+) r..p", read_text("/proc/self/maps"))
    mappings = [(int(start, 16), int(end, 16)) for start, end in found]
    return [(start, end) for start, end in mappings if end - start <= _LARGEST]


def _runs(one: Uses, other: Uses) -> list[tuple[int, int, int]]:
    runs = []
    for start in one.keys() & other.keys():
        both = int.from_bytes(one[start], "little") & int.from_bytes(other[start], "little")
        for run in re.finditer(b"\1+|\2+", both.to_bytes(len(one[start]), "little")):
            address, length = start + mmap.PAGESIZE * run.start(), mmap.PAGESIZE * len(run[0])
            runs.append((address, length, _POPULATE[run[0][0]]))
    written = sum(length for _, length, advice in runs if advice == _POPULATE[_WRITTEN])
    return runs if written <= _MOST_WRITTEN else []
