"""The pytest process: keeps all of an attempt's output and stack dumps, which a report cuts."""

import itertools
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from .._process.traces import Traces
from .attempt import Attempt

_NAME_LENGTH = 120


def keep(root: str, attempt: Attempt, traces: Sequence[Traces]) -> Path:
    """Return the attempt's own directory under ``root``. Raises OSError."""
    directory = _new_directory(Path(root), attempt.item.nodeid)
    (directory / "test-id").write_text(attempt.item.nodeid + "\n", errors="backslashreplace")
    for index, own in enumerate(traces):
        name = attempt.names([index]).replace(", rank", "").replace(" ", "-") or "process"
        sections = attempt.reported_sections(index, "teardown")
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
    """mkdir decides which name is free, so no two tests, attempts or workers share one."""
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
