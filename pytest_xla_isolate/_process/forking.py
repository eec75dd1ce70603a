"""Any process: makes a fork start and end as a new interpreter would.

At its start, a fork shares each file's offset with its parent, and copies its unwritten buffers.
``prepare`` and ``InheritedState`` undo that.

At its end, ``os._exit`` would hide crashes at exit, which is where a runtime's late errors
surface. A full shutdown takes up to two seconds, and runs the pytest process's handlers too,
which delete its temporary directories. So the fork server drops the handlers that it inherited,
and ``leave`` runs whatever was added since, in the interpreter's order.
"""

import atexit
import contextlib
import fcntl
import gc
import io
import logging
import multiprocessing.util
import os
import stat
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from . import finalizers, libc, openmp

_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.BufferedReader)
_FILE_IDS = frozenset(map(id, _FILE_TYPES))  # a metaclass may refuse to be hashed or compared


class _Witness:
    """An object that is made after our own freeze, and so is hidden by any later one."""


_witnesses: list[_Witness] = []


def freeze() -> None:
    """Keep the collector off the present objects, or each fork would copy the whole heap."""
    gc.freeze()
    _witnesses[:] = [_Witness()]


def _open_files() -> list[Any]:
    """The objects of open regular files. Those from before our own ``freeze`` may be left out."""
    objects = gc.get_objects()
    if not any(type(value) is _Witness for value in objects):  # the suite's freeze may hide files
        gc.unfreeze()
        objects = gc.get_objects()
    found = []
    for file in [value for value in objects if id(type(value)) in _FILE_IDS]:
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                found.append(file)
    return found


def _regular_files() -> dict[int, bool]:
    """The descriptors of all open regular files, and whether each is read-only."""
    found = {}
    with contextlib.suppress(OSError):
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0}:
            with contextlib.suppress(OSError):
                if stat.S_ISREG(os.fstat(fd).st_mode):
                    found[fd] = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    return found


def _flush(files: Iterable[Any]) -> None:
    for file in files:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            file.flush()


class _OpenFiles:
    """The files that are open in the pytest process when it forks the server."""

    def __init__(self, earlier: Iterable[Any], streams: Sequence[int]) -> None:
        files = _regular_files()
        # The search takes a fifth of a second beside torch, and is mostly for nothing.
        is_due = any(not (reads or fd in (1, 2, *streams)) for fd, reads in files.items())
        self.files = [*earlier, *(_open_files() if is_due else ())]
        _flush(self.files)
        self._offsets = {}
        for fd in filter(files.get, files):
            with contextlib.suppress(OSError):
                self._offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)

    def detach_readers(self) -> None:
        """Give this process offsets of its own, so that it reads what the last test read."""
        for fd, offset in self._offsets.items():
            with contextlib.suppress(OSError), open(f"/proc/self/fd/{fd}", "rb", 0) as again:
                again.seek(offset)
                os.dup2(again.fileno(), fd, os.get_inheritable(fd))


MANY = 40  # forks, from which on huge pages save more time than they cost


@dataclass(frozen=True)
class InheritedState:
    """What each fork of the fork server restores, to be as the pytest process was."""

    files: _OpenFiles

    def restore(self) -> None:
        self.files.detach_readers()
        # Only its parent can use multiprocessing's own server, so this process starts another.
        if module := sys.modules.get("multiprocessing.forkserver"):
            module._forkserver._forkserver_pid = None


def fork(body: Callable[[], None]) -> int:
    """The child never returns: it would unwind into a second copy of the pytest run."""
    with warnings.catch_warnings():
        # Python, and some libraries, warn of any fork beside a thread. We have looked closer.
        warnings.simplefilter("ignore")
        pid = os.fork()
    if pid:
        return pid
    try:
        body()
    except BaseException:
        traceback.print_exc()
    finally:
        libc.exit_now(0)


def prepare(
    many_forks: bool, earlier: InheritedState | None = None, streams: Sequence[int] = ()
) -> InheritedState:
    """``earlier``: what this process has inherited. ``streams``: pytest's own descriptors."""
    openmp.end_pools()
    # Or the child would write what is buffered a second time.
    _flush([sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
    libc.flush()
    inherited = InheritedState(_OpenFiles(earlier.files.files if earlier else (), streams))
    if many_forks:  # it costs as much as it saves in a few dozen
        libc.use_huge_pages()
    return inherited


def forget_inherited_handlers() -> None:
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    libc.forget_exit_handlers()
    # These two also serve what the test creates.
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def _may_block(file: Any) -> bool:
    """Whether it is a pipe or the like, in which a thread may be waiting with the file's lock."""
    with contextlib.suppress(AttributeError, OSError):  # a member of an archive has no descriptor
        return not stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    return False


def leave(code: int, inherited: InheritedState) -> None:
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    streams = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    objects = gc.get_objects()
    # Inherited objects are the parent's to finalize, and the suite's unfreeze shows those too.
    is_new = not any(value is _witnesses for value in objects)
    _flush(files := [*streams, *inherited.files.files, *_open_files()])
    for writer in finalizers.due(objects) if is_new else ():
        with contextlib.suppress(Exception):
            if id(type(writer)) not in _FILE_IDS:
                writer.__del__()
            elif not _may_block(writer):
                writer.flush()
    _flush(files)
    libc.exit_with_handlers(code)
