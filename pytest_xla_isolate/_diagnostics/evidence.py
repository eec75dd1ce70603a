"""The pytest process: reads the files that a test's processes left, and keeps them on request."""

import itertools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from .._model.attempt import Attempt, Dump, Evidence
from .._process.traces import Traces
from .headlines import name_processes
from .output import reported_sections

_MAX_BYTES = 64 * 1024
_NAME_LENGTH = 120


def gather(traces: Traces, pid: int | None, with_dumps: bool) -> Evidence:
    dumps = {pid: _dump(traces, pid) for pid in (traces.pids() if with_dumps else ())}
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
    """Return a file's text, or only the beginning and the end of a long one."""
    try:
        if not (size := os.stat(path).st_size):
            return ""
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES)
            if size > 2 * _MAX_BYTES:
                data += f"\n... {size - 2 * _MAX_BYTES:,} bytes left out ...\n".encode()
                file.seek(size - _MAX_BYTES)
            return (data + file.read(_MAX_BYTES)).decode(errors="replace")
    except OSError:
        return None


def keep(root: str, attempt: Attempt, traces: Sequence[Traces]) -> Path:
    """Save all output and stacks, in a new directory under ``root``. Raises OSError."""
    directory = _new_directory(Path(root), attempt.job.nodeid)
    (directory / "test-id").write_text(attempt.job.nodeid + "\n", errors="backslashreplace")
    for index, own in enumerate(traces):
        name = name_processes(attempt, [index]).replace(", rank", "").replace(" ", "-") or "process"
        sections = reported_sections(attempt, index, "teardown")
        for stream, rest in {"stdout": own.stdout, "stderr": own.stderr, "log": None}.items():
            with (directory / f"{name}.{stream}").open("wb") as file:
                for title, text in sections:
                    if title.startswith(f"Captured {stream}"):
                        file.write(text.encode(errors="backslashreplace"))
                if rest and Path(rest).exists():
                    with open(rest, "rb") as source:
                        shutil.copyfileobj(source, file)
        for pid, kind in itertools.product(own.pids(), ("stacks", "native")):
            if (dump := own.file(pid, kind)).exists() and dump.stat().st_size:
                shutil.copyfile(dump, directory / f"{name}.pid-{pid}.{kind}")
    return directory


def _new_directory(root: Path, nodeid: str) -> Path:
    """Make a directory for a test. mkdir decides which name is free, so none is ever shared."""
    root.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^A-Za-z0-9_.]+", "-", nodeid)[-_NAME_LENGTH:].strip("-.") or "test"
    for number in itertools.count(1):
        directory = root / (stem if number == 1 else f"{stem}~{number}")
        try:
            directory.mkdir()
        except FileExistsError:
            continue
        return directory
    raise AssertionError
