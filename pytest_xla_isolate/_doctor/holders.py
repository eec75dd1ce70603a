"""The pytest process: the processes that hold a lease or a chip, described for a reader."""

import contextlib
import time
from datetime import datetime, timedelta

import psutil

from .._devices.lock_files import Record
from .._model import secrets

_LONGEST = 200  # of a command
_CLOCKS_DIFFER = 5.0  # a process's start is reckoned from the boot, and a record's by the clock


def of_a_lease(record: Record | None) -> str:
    if record is None or record.released:
        return "a process that left no name"
    with contextlib.suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(record.pid)
        if process.create_time() <= record.since + _CLOCKS_DIFFER:
            known = _secrets_of(process)
            who = f"pid {record.pid} ({_command(process, known)})"
            return f"{who}, {_since(record.since)}, for {known.hide(record.test)}"
    who = f"pid {record.pid} (it has exited, or is in another container)"
    return f"{who}, {_since(record.since)}, for {secrets.without_secrets(record.test)}"


def of_a_chip(pid: int) -> str:
    try:
        process = psutil.Process(pid)
        command, began = _command(process, _secrets_of(process)), process.create_time()
    except psutil.Error:
        return f"pid {pid}"
    return f"pid {pid} ({command}), running {_since(began)}"


def _secrets_of(process: psutil.Process) -> secrets.Secrets:
    with contextlib.suppress(psutil.Error):  # another user's
        return secrets.Secrets(process.environ().items())
    return secrets.Secrets(())


def _command(process: psutil.Process, known: secrets.Secrets) -> str:
    words = process.cmdline()
    shown = (
        secrets.HIDDEN
        if before.startswith("-") and "=" not in before and secrets.is_secret(before)
        else secrets.without_secrets(word)
        for before, word in zip(["", *words], words, strict=False)
    )
    return known.hide(" ".join(shown))[:_LONGEST]


def _since(moment: float) -> str:
    with contextlib.suppress(ValueError, OverflowError, OSError):  # any user can write a record
        ago = timedelta(seconds=round(max(time.time() - moment, 0)))
        return f"since {datetime.fromtimestamp(moment):%Y-%m-%d %H:%M:%S} ({ago} ago)"
    return "since an unknown time"
