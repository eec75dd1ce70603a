"""The pytest process: what a test's process and its descendants left behind, within bounds."""

import os
from dataclasses import dataclass

from .._process.traces import Traces

_MAX_BYTES = 64 * 1024


@dataclass(frozen=True)
class Dump:
    """Of one process."""

    pid: int = 0
    stacks: str = ""  # faulthandler's, and the native frames of a crash
    fault: int | None = None  # the signal, if it crashed
    # From a snapshot of a hung test.
    native: str | None = None  # pystack's output
    library: str = ""  # the one that it is blocked in
    command: str = ""


@dataclass(frozen=True)
class Evidence:
    own: Dump = Dump()
    workers: tuple[Dump, ...] = ()  # those that crashed, or were there at the deadline
    # Written since the process's last report.
    stdout: str = ""
    stderr: str = ""


def gather(traces: Traces, pid: int | None, with_dumps: bool) -> Evidence:
    dumps = {each: _dump(traces, each) for each in (traces.pids() if with_dumps else ())}
    own = dumps.pop(pid or 0, Dump())
    workers = tuple(dump for dump in dumps.values() if dump.fault or dump.command)
    return Evidence(own, workers, _ends(traces.stdout) or "", _ends(traces.stderr) or "")


def _dump(traces: Traces, pid: int) -> Dump:
    stacks, native, state = (
        _ends(traces.file(pid, kind)) for kind in ("stacks", "native", "state")
    )
    library, _, command = (state or "").partition("\n")
    return Dump(pid, stacks or "", traces.fault(pid) if stacks else None, native, library, command)


def _ends(path: str | os.PathLike[str]) -> str | None:
    """A file's text. Of a long one, its beginning and its end."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(_MAX_BYTES)
            if size > 2 * _MAX_BYTES:
                data += f"\n... {size - 2 * _MAX_BYTES:,} bytes left out ...\n".encode()
                file.seek(size - _MAX_BYTES)
            return (data + file.read(_MAX_BYTES)).decode(errors="replace")
    except OSError:
        return None
