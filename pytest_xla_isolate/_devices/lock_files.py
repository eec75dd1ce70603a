"""The pytest process: the lock directory, in format 1. docs/formats.md describes it.

Every user of the host may write there, so nothing in it is trusted: no symbolic link is
followed, and only a regular file with a single name is written to.

What we create must be open to all users. The umask belongs to every thread, so it is left alone;
and a kill before a chmod would lock the others out for good. So each entry gets its mode under
another name, and its own name last.
"""

import contextlib
import json
import math
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

FORMAT = "v1"
DEFAULT_DIRECTORY = "/tmp/pytest-xla-isolate"

ALONE = "alone.lock"

_DIRECTORY = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0)  # Windows imports this too
_TRIES = 10
_RECORD_SIZE = 1024
_TICKET = "wait-"
_STALLED = 1.0  # a waiter touches its ticket far more often than this
_ABANDONED = 60.0


class Record(NamedTuple):
    """Who holds a lock, or held it last."""

    pid: int
    test: str
    since: float
    released: bool = False


class LockFile:
    """An open file of the lock directory. It is created if it is missing."""

    def __init__(self, directory: int, name: str) -> None:
        self._directory, self._name = directory, name
        try:
            self.fd = _open_file(directory, name)
        except FileNotFoundError:
            _create_file(directory, name)
            self.fd = _open_file(directory, name)
        self._status = os.fstat(self.fd)
        if not stat.S_ISREG(self._status.st_mode):
            self.close()
            raise OSError(f"{name} is not a regular file")

    def try_lock(self) -> bool:
        import fcntl  # Windows lacks it, and imports this too

        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):  # some file systems say the latter
            return False
        # A lock on a file that has just been deleted keeps nobody out.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(self._status, os.lstat(self._name, dir_fd=self._directory)):
                return True
        return False

    def read(self) -> Record | None:
        try:
            fields = json.loads(os.pread(self.fd, _RECORD_SIZE, 0))
            test = "".join(filter(str.isprintable, fields["test"]))
            since = float(fields["since"])
            record = Record(int(fields["pid"]), test, since, bool(fields["released"]))
            return record if math.isfinite(since) else None
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return None

    def write(self, record: Record) -> None:
        while len(data := json.dumps(record._asdict()).encode()) > _RECORD_SIZE:
            record = record._replace(test=record.test[: len(record.test) // 2])
        if os.fstat(self.fd).st_nlink == 1:
            with contextlib.suppress(OSError):  # on a full disk, say: it costs only our name
                os.pwrite(self.fd, data.ljust(_RECORD_SIZE), 0)

    def unlock(self) -> None:
        """Release the lock for every copy of the descriptor, in whatever process."""
        import fcntl

        fcntl.flock(self.fd, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self.fd)


class LockDirectory:
    """The locks of one kind of host. Raises OSError."""

    def __init__(self, root: str, kind: str) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                self._fd = _open_directory(os.path.abspath(root), kind)
                return
            except FileNotFoundError:
                if not tries_left:
                    raise

    def open(self, name: str) -> LockFile:
        return LockFile(self._fd, name)

    def names(self, prefix: str) -> list[str]:
        return sorted(name for name in os.listdir(self._fd) if name.startswith(prefix))

    @contextlib.contextmanager
    def ticket(self) -> Iterator[str]:
        """A place in the queue. Tickets sort by the time that they were drawn."""
        name = f"{_TICKET}{time.time_ns():020}-{os.urandom(4).hex()}"
        try:
            yield name
        finally:
            self._remove(name)

    def keep_place(self, ticket: str) -> None:
        try:
            os.utime(ticket, dir_fd=self._fd, follow_symlinks=False)
        except FileNotFoundError:
            self.open(ticket).close()

    def is_first(self, ticket: str) -> bool:
        """Whether no waiter is ahead. One that was killed or suspended does not count."""
        for name in self.names(_TICKET):
            if name >= ticket:
                break
            with contextlib.suppress(FileNotFoundError):
                age = abs(time.time() - os.lstat(name, dir_fd=self._fd).st_mtime)
                if age < _STALLED:
                    return False
                if age > _ABANDONED:
                    self._remove(name)
        return True

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=self._fd)

    def close(self) -> None:
        os.close(self._fd)


def _open_file(directory: int, name: str) -> int:
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        return os.open(name, flags | os.O_RDWR, dir_fd=directory)
    except PermissionError:  # a lock needs no more than this
        return os.open(name, flags | os.O_RDONLY, dir_fd=directory)


def _draft_name(name: str) -> str:
    return os.path.join(os.path.dirname(name), f".new-{os.urandom(8).hex()}")


def _create_file(directory: int, name: str) -> None:
    draft = _draft_name(name)
    fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, dir_fd=directory)
    try:
        os.fchmod(fd, 0o666)
        with contextlib.suppress(FileExistsError):
            os.link(draft, name, src_dir_fd=directory, dst_dir_fd=directory, follow_symlinks=False)
    finally:
        os.close(fd)
        os.unlink(draft, dir_fd=directory)


def _create_directory(parent: int | None, name: str, mode: int) -> None:
    draft = _draft_name(name)
    os.mkdir(draft, 0o700, dir_fd=parent)
    fd = os.open(draft, _DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        os.fchmod(fd, mode)
        os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
    except OSError:  # another run was first
        os.rmdir(draft, dir_fd=parent)
    finally:
        os.close(fd)


def _enter(parent: int | None, name: str, follow: bool) -> int:
    flags = _DIRECTORY | (0 if follow else os.O_NOFOLLOW)
    try:
        return os.open(name, flags, dir_fd=parent)
    except FileNotFoundError:
        _create_directory(parent, name, 0o777)
        return os.open(name, flags, dir_fd=parent)


def _open_directory(root: str, kind: str) -> int:
    """Open it and create a file in it: while empty, another run's rename could replace it."""
    for outer in reversed(Path(root).parents):
        if not outer.exists():
            _create_directory(None, str(outer), 0o755)
    with contextlib.ExitStack() as levels:
        # A directory that the user chose may be a link. Anybody could have planted the default.
        fd = _enter(None, root, follow=root != DEFAULT_DIRECTORY)
        levels.callback(os.close, fd)
        for name in (FORMAT, kind):
            fd = _enter(fd, name, follow=False)
            levels.callback(os.close, fd)
        LockFile(fd, ALONE).close()
        return os.dup(fd)
