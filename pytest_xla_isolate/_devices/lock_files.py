"""The pytest process: the lock directory, in format 1. docs/lock.md describes it.

Every user of the host may write there, so nothing in it is trusted: no symbolic link is
followed, and only a regular file with a single name is written to.
"""

import contextlib
import json
import math
import os
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

import filelock

FORMAT = "v1"
DEFAULT_DIRECTORY = "/tmp/pytest-xla-isolate"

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


@contextlib.contextmanager
def _for_all_users(umask: int = 0) -> Iterator[None]:
    # Not a chmod afterwards: a kill in between would lock the other users out for good.
    previous = os.umask(umask)
    try:
        yield
    finally:
        os.umask(previous)


class LockFile:
    def __init__(self, directory: int, name: str) -> None:
        self._directory, self._name = directory, name
        flags = os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            with _for_all_users():
                self.fd = os.open(name, flags | os.O_RDWR | os.O_CREAT, 0o666, dir_fd=directory)
        except PermissionError as error:
            try:  # a lock needs no more than this
                self.fd = os.open(name, flags | os.O_RDONLY, dir_fd=directory)
            except FileNotFoundError:
                raise error from None
        self._status = os.fstat(self.fd)
        if not stat.S_ISREG(self._status.st_mode):
            self.close()
            raise OSError(f"{name} is not a regular file")

    def try_lock(self) -> bool:
        if not filelock.lock_descriptor(self.fd, blocking=False):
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
        if self._status.st_nlink == 1:
            with contextlib.suppress(OSError):  # on a full disk, say: it costs only our name
                os.pwrite(self.fd, data.ljust(_RECORD_SIZE), 0)

    def unlock(self) -> None:
        """For every copy of the descriptor, in whatever process."""
        filelock.unlock_descriptor(self.fd)

    def close(self) -> None:
        os.close(self.fd)


class LockDirectory:
    """The locks of one kind of host. Raises OSError."""

    def __init__(self, root: str, kind: str) -> None:
        root = os.path.abspath(root)
        with _for_all_users(umask=0o022):  # makedirs gives its mode to the last level only
            os.makedirs(os.path.dirname(root), exist_ok=True)
        # A directory that the user chose may be a link. Anybody could have planted the default.
        self._fd = _enter(None, root, follow=root != DEFAULT_DIRECTORY)
        for name in (FORMAT, kind):
            parent = self._fd
            try:
                self._fd = _enter(parent, name, follow=False)
            finally:
                os.close(parent)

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
        """A waiter that was killed, or suspended with Ctrl-Z, must not hold up the rest."""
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


def _enter(parent: int | None, name: str, follow: bool) -> int:
    with contextlib.suppress(FileExistsError), _for_all_users():
        os.mkdir(name, 0o777, dir_fd=parent)
    return os.open(
        name, os.O_RDONLY | os.O_DIRECTORY | (0 if follow else os.O_NOFOLLOW), dir_fd=parent
    )
