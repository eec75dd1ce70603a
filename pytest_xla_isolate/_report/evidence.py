"""The pytest process: what a test's process left behind, read within fixed bounds."""

import os
from dataclasses import dataclass

from .._process.traces import Traces

_MAX_BYTES = 64 * 1024


@dataclass(frozen=True)
class Evidence:
    stacks: str = ""
    # Written since the process's last report.
    stdout: str = ""
    stderr: str = ""


def gather(traces: Traces, pid: int | None) -> Evidence:
    stacks = _ends(traces.stacks(pid)) if pid else ""
    return Evidence(stacks, _ends(traces.stdout), _ends(traces.stderr))


def _ends(path: str | os.PathLike[str]) -> str:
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
        return ""
