"""The template and its forks: Python's open files, which a fork handles badly.

A fork shares a file's offset with its parent, and copies its unwritten buffer. And a process
that skips the interpreter's shutdown never writes its own buffers.
"""

import contextlib
import gc
import io
import os
import stat
from collections.abc import Iterable
from typing import Any

_FILE_TYPES = frozenset({io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.BufferedReader})


def opened() -> list[Any]:
    """Regular files. In a fork, only those opened since: the template's objects are frozen."""
    found = []
    for file in [each for each in gc.get_objects() if type(each) in _FILE_TYPES]:
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                found.append(file)
    return found


def flush(files: Iterable[Any]) -> None:
    for file in files:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            file.flush()


class Inherited:
    """The files that are open in the pytest process when it forks the template."""

    def __init__(self) -> None:
        self.files = opened()
        flush(self.files)
        readers = {file.fileno() for file in self.files if not file.writable()} - {0}
        self._offsets = {fd: os.lseek(fd, 0, os.SEEK_CUR) for fd in readers}

    def detach_readers(self) -> None:
        """Give this process offsets of its own, so that it reads what the last test read."""
        for fd, offset in self._offsets.items():
            with contextlib.suppress(OSError), open(f"/proc/self/fd/{fd}", "rb", 0) as again:
                again.seek(offset)
                os.dup2(again.fileno(), fd, os.get_inheritable(fd))
