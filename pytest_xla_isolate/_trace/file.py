"""The pytest process: the trace's file."""

import fcntl
import json
import os

_HEAD = b'[{"ph":"M","name":"written_by","pid":0,"args":{"name":"pytest-xla-isolate"}}'
# Spans are written while a test's patches are in place. In a tuple, not even pyfakefs finds these.
_ORIGINALS = os.open, os.write, os.close, json.JSONEncoder(separators=(",", ":")).encode


class InUse(Exception):
    """Another run is writing that file."""


def begin(path: str) -> int:
    """Lock and start the file, and return a descriptor for ``end``. Raises InUse or OSError."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    # Only to read: the forks that inherit it then get one of their own, without the lock.
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NONBLOCK, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InUse from None
        if not _HEAD.startswith(os.pread(descriptor, len(_HEAD), 0)):
            raise FileExistsError("that file is not an earlier trace, so it is left as it is")
        with open(path, "wb") as file:
            file.write(_HEAD)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def append(path: str, entries: list[dict[str, object]]) -> None:
    """Add entries in one write, so that several processes' do not mix. Raises OSError."""
    *_, encode = _ORIGINALS
    _write(path, "".join(f",\n{encode(entry)}" for entry in entries))


def end(path: str, descriptor: int) -> None:
    """Close the JSON array, and release the lock. Raises OSError."""
    try:
        _write(path, "]\n")
    finally:
        os.close(descriptor)


def _write(path: str, text: str) -> None:
    open_file, write, close, _ = _ORIGINALS
    descriptor, rest = open_file(path, os.O_WRONLY | os.O_APPEND), text.encode()
    try:
        while rest:
            rest = rest[write(descriptor, rest) :]
    finally:
        close(descriptor)
