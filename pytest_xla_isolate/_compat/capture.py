"""Any process: pytest's capture of output and of logging."""

import contextlib
import io
import logging
import os
from typing import Any

import pytest


def release_logging() -> None:
    """Take pytest's handlers off the root logger, as the end of its session would."""
    for handler in logging.root.handlers[:]:
        if type(handler).__module__ == "_pytest.logging":
            logging.root.removeHandler(handler)


def _captures(config: pytest.Config) -> list[Any]:
    """pytest's captures of stdin, stdout and stderr; None for each that it leaves alone."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    capture = manager._global_capturing if manager else None
    return [capture.in_, capture.out, capture.err] if capture else [None] * 3


def terminal_descriptors(config: pytest.Config) -> list[int]:
    """Where stdin, stdout and stderr lead when they are not captured."""
    return [getattr(capture, "targetfd_save", fd) for fd, capture in enumerate(_captures(config))]


def capture_into(config: pytest.Config, stdout: str, stderr: str) -> None:
    """Have pytest capture into these files, where the output survives a crash.

    The capture objects stay, because logging handlers made at import write to them.
    """
    for capture, path in zip(_captures(config)[1:], (stdout, stderr), strict=True):
        if capture is None:
            continue
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            os.dup2(fd, capture.tmpfile.fileno(), inheritable=False)
        except io.UnsupportedOperation:  # --capture=sys keeps it in memory
            _copy_writes(capture.tmpfile, fd)
            continue
        if capture._state == "started":
            os.dup2(fd, capture.targetfd)
        os.close(fd)


def _copy_writes(stream: Any, fd: int) -> None:
    write, truncate = stream.write, stream.truncate

    def write_both(text: str) -> object:
        written = write(text)
        with contextlib.suppress(OSError):
            os.write(fd, text.encode(errors="replace"))
        return written

    def truncate_both(*size: int) -> object:
        os.ftruncate(fd, 0)
        return truncate(*size)

    stream.write, stream.truncate = write_both, truncate_both
