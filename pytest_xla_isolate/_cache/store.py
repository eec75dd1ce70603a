"""Any process: the cache's directory, which any number of processes use without a lock.

An entry is written under another name and then renamed, so it is there whole or not at all. It
repeats its key and has a checksum, so one that was damaged later reads as missing.

The directory may hold a user's files. We delete one only if its name and its first bytes are ours.
"""

import contextlib
import os
import re
import stat
import zlib
from collections.abc import Iterator

_FOLDER = "xla-isolate-programs"
_NAME = re.compile(r"([0-9a-f]{64})\.(?:program|([0-9a-f]{16})\.draft)")
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
_TRIMS = 10  # on average, for each limit's worth of bytes written


class Store:
    """Keeps bytes under a key, which is a SHA-256 in hexadecimal."""

    def __init__(self, directory: str, limit: int) -> None:
        self.directory = directory
        self.folder = os.path.join(directory, _FOLDER)
        self._limit = limit

    def prepare(self) -> None:
        """Create the directory. Raises OSError if that fails, or if other users can write there."""
        if not hasattr(os, "geteuid"):
            raise OSError("this system does not say who owns a file")
        for path in (self.directory, self.folder):
            _make_private(path)
            found = os.stat(path)
            if not _is_private(found):
                is_ours = found.st_uid == os.geteuid()
                raise PermissionError(
                    f"other users can write to {path}, and an entry is code that your tests run."
                    f" Choose another directory{', or run `chmod go-w` on it' * is_ours}."
                )
        with contextlib.suppress(OSError), open(f"{self.folder}/.gitignore", "x") as file:
            file.write("*\n")

    def get(self, key: str) -> bytes | None:
        path, header = self._path(key), _header(key)
        try:
            with _opened(path) as descriptor:
                found = os.fstat(descriptor)
                if not _is_private(found):
                    return None
                data = os.read(descriptor, found.st_size)
                with contextlib.suppress(OSError):  # the file system may be read-only
                    os.utime(descriptor)
            return zlib.decompress(data[len(header) :]) if data.startswith(header) else None
        except (OSError, zlib.error):
            return None

    def put(self, key: str, value: bytes) -> None:
        """Write an entry, and sometimes trim the store. Raises OSError."""
        data = _header(key) + zlib.compress(value, 1)
        if len(data) > self._limit:
            raise OSError("it is larger than xla_cache_size")
        draft = f"{self.folder}/{key}.{os.urandom(8).hex()}.draft"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            try:
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
            finally:
                os.close(descriptor)
            with contextlib.suppress(FileNotFoundError):  # another run has ended, and swept it
                os.replace(draft, self._path(key))
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)
        # No process knows what the others have written, so each trims by chance. The key serves as
        # the random number, and a larger entry has a larger chance.
        if int(key[:8], 16) / 16**8 < len(data) * _TRIMS / self._limit:
            self.trim()

    def trim(self) -> None:
        """Delete the entries that were used longest ago, until the rest fit the limit."""
        entries = sorted(self._files(drafts=False))
        excess = sum(size for _, size, _, _ in entries) - self._limit
        for _, size, path, key in entries:
            if excess <= 0:
                break
            _delete_if_ours(path, key)
            excess -= size * (not os.path.lexists(path))  # another process may have been first

    def sweep(self) -> None:
        """Delete what killed writers have left. A live writer loses no more than that entry."""
        for _, _, path, key in self._files(drafts=True):
            _delete_if_ours(path, key)

    def _path(self, key: str) -> str:
        return f"{self.folder}/{key}.program"

    def _files(self, drafts: bool) -> Iterator[tuple[int, int, str, str]]:
        """Yield the last use, size, path and key of each file that is named like one of ours."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self.folder):
                if (parts := _NAME.fullmatch(name)) and bool(parts[2]) == drafts:
                    with contextlib.suppress(OSError):
                        found = os.lstat(path := f"{self.folder}/{name}")
                        yield found.st_mtime_ns, found.st_size, path, parts[1]


def _header(key: str) -> bytes:
    return f"xla-isolate program 1 {key}\n".encode()


def _make_private(path: str) -> None:
    """Unlike ``os.makedirs``, this gives the mode to the parents that it makes too."""
    if not os.path.isdir(path):
        _make_private(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)


def _is_private(found: os.stat_result) -> bool:
    return found.st_uid == os.geteuid() and not found.st_mode & _WRITABLE_BY_OTHERS


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _delete_if_ours(path: str, key: str) -> None:
    """Delete the file if it begins with our header, or with the part that a killed writer left."""
    header = _header(key)
    with contextlib.suppress(OSError), _opened(path) as descriptor:
        is_a_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        if is_a_file and header.startswith(os.read(descriptor, len(header))):
            os.unlink(path)
