"""The pytest process: has every process of a hung test leave its stacks in the traces.

Each step may fail, hang or find its process gone. That costs detail and nothing else.
"""

import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from . import tree
from .kernel import library_waited_in, read_text
from .traces import DUMP_SIGNAL, Traces

_PYTHON_LIMIT = 1.0
_NATIVE_LIMIT = 2.0
_NATIVE_AT_ONCE = 3  # pystack takes a core for about a second on a process with torch


class Glimpse(NamedTuple):
    """Where a process is, and how much it has computed."""

    stacks: str
    cpu: float  # seconds


def peek(processes: Sequence[tuple[Traces, psutil.Process]]) -> list[Glimpse]:
    """Unlike ``take``, this leaves nothing in the traces."""
    dumps = {process: traces.file(process.pid, "stacks") for traces, process in processes}
    _dump_python(dumps)
    glimpses = []
    for traces, process in processes:
        glimpse = Glimpse("", 0)
        with contextlib.suppress(OSError, psutil.Error):
            if not traces.fault(process.pid):
                glimpse = Glimpse(read_text(dumps[process]), sum(process.cpu_times()[:2]))
                os.truncate(dumps[process], 0)
        glimpses.append(glimpse)
    return glimpses


def take(trees: Sequence[tuple[Traces, Sequence[psutil.Process]]]) -> None:
    everyone = [(traces, process) for traces, processes in trees for process in processes]
    everyone = [entry for entry in everyone if not tree.leaves_by_itself(tree.command(entry[1]))]
    for traces, process in everyone:
        with contextlib.suppress(OSError):
            library = Path(library_waited_in(process.pid)).name
            state = f"{library}\n{tree.command(process)}"
            traces.file(process.pid, "state").write_text(state, errors="replace")
    dumps = {p: t.file(p.pid, "stacks") for t, p in everyone if t.file(p.pid, "stacks").exists()}
    _dump_python(dumps)
    # One for each distinct stack, the rarest first.
    alike: dict[str, list[tuple[Traces, psutil.Process]]] = {}
    for traces, process in everyone:
        if process in dumps or "python" in tree.command(process).partition(" ")[0]:
            stack = read_text(dumps[process]) if process in dumps else tree.command(process)
            alike.setdefault(re.sub(r"0x\w+", "", stack), []).append((traces, process))
    _dump_native([same[0] for same in sorted(alike.values(), key=len)][:_NATIVE_AT_ONCE])


def _dump_python(dumps: dict[psutil.Process, Path]) -> None:
    tree.send(dumps, DUMP_SIGNAL)
    tree.send(dumps, signal.SIGCONT)
    limit, texts = time.monotonic() + _PYTHON_LIMIT, None
    while time.monotonic() < limit:
        time.sleep(0.02)
        before, texts = texts, [read_text(path) for path in dumps.values()]
        if all(texts) and texts == before:
            break


def _dump_native(chosen: list[tuple[Traces, psutil.Process]]) -> None:
    if not importlib.util.find_spec("pystack"):
        return
    tools = []
    limit = time.monotonic() + _NATIVE_LIMIT
    try:
        for traces, process in chosen:
            command = [
                sys.executable,
                "-m",
                "pystack",
                "remote",
                "--native",
                "--no-color",
                str(process.pid),
            ]
            with contextlib.suppress(OSError), traces.file(process.pid, "native").open("wb") as out:
                tools.append(
                    subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=out)
                )
        for tool in tools:
            with contextlib.suppress(subprocess.TimeoutExpired):
                tool.wait(max(limit - time.monotonic(), 0))
    finally:
        for tool in tools:
            tool.kill()
            tool.wait()
