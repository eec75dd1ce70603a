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

from . import loop, tree
from .kernel import library_waited_in, read_text
from .traces import DUMP_SIGNAL, UNFINISHED, Traces


class _Limits(NamedTuple):
    """The seconds that a dump may take."""

    still: float  # on end, in which its process neither runs nor is ready to
    cpu: float
    wall: float


_PYTHON_LIMITS = _Limits(still=1, cpu=1, wall=5)
_NATIVE_LIMITS = _Limits(still=2, cpu=10, wall=20)
_POLL = 0.02
_NATIVE_AT_ONCE = 3  # pystack takes a core for about a second on a process with torch


class Glimpse(NamedTuple):
    """Where a process is, and how much it has computed."""

    stacks: str
    cpu: float  # seconds


async def peek(processes: Sequence[tuple[Traces, psutil.Process]]) -> list[Glimpse]:
    """Read each process's stacks. Unlike ``take``, this leaves nothing in the traces."""
    dumps = {process: traces.file(process.pid, "stacks") for traces, process in processes}
    await _dump_python(dumps)
    glimpses = []
    for traces, process in processes:
        glimpse = Glimpse("", 0)
        with contextlib.suppress(OSError, psutil.Error):
            if not traces.fault(process.pid):
                glimpse = Glimpse(read_text(dumps[process]), sum(process.cpu_times()[:2]))
                os.truncate(dumps[process], 0)
        glimpses.append(glimpse)
    return glimpses


async def take(trees: Sequence[tuple[Traces, Sequence[psutil.Process]]]) -> None:
    everyone = [(traces, process) for traces, processes in trees for process in processes]
    everyone = [entry for entry in everyone if not tree.leaves_by_itself(tree.command(entry[1]))]
    for traces, process in everyone:
        with contextlib.suppress(OSError):
            library = Path(library_waited_in(process.pid)).name
            state = f"{library}\n{tree.command(process)}"
            traces.file(process.pid, "state").write_text(state, errors="replace")
    dumps = {p: t.file(p.pid, "stacks") for t, p in everyone if t.file(p.pid, "stacks").exists()}
    await _dump_python(dumps)
    # One for each distinct stack, the rarest first.
    alike: dict[str, list[tuple[Traces, psutil.Process]]] = {}
    for traces, process in everyone:
        if process in dumps or "python" in tree.command(process).partition(" ")[0]:
            stack = read_text(dumps[process]) if process in dumps else tree.command(process)
            alike.setdefault(re.sub(r"0x\w+", "", stack), []).append((traces, process))
    await _dump_native([same[0] for same in sorted(alike.values(), key=len)])


class _Wait:
    """A wait for one process's dump. Time in which it waits for a core is not a standstill."""

    def __init__(self, process: psutil.Process, limits: _Limits) -> None:
        self._process = process
        self._limits = limits
        self._began = self._moved = time.monotonic()
        self._first = self._cpu = self._look()[0]

    def _look(self) -> tuple[float, bool]:
        try:
            is_running = self._process.status() == psutil.STATUS_RUNNING  # or is ready to
            return sum(self._process.cpu_times()[:2]), is_running
        except psutil.Error:
            return 0, False

    def why_give_up(self) -> str | None:
        now, limits = time.monotonic(), self._limits
        before, (self._cpu, is_running) = self._cpu, self._look()
        if is_running or self._cpu > before:
            self._moved = now
        used, waited = self._cpu - self._first, now - self._began
        if now - self._moved >= limits.still:
            return f"it stood still for {limits.still:g} s"
        if min(used, waited) >= limits.cpu:
            return f"it was not done after {limits.cpu:g} s of CPU time"
        if waited >= limits.wall:
            return f"the machine is busy, and it got {used:.1f} s of CPU time in {limits.wall:g} s"
        return None


async def _dump_python(dumps: dict[psutil.Process, Path]) -> None:
    tree.send(dumps, DUMP_SIGNAL)
    tree.send(dumps, signal.SIGCONT)
    waits = {path: _Wait(process, _PYTHON_LIMITS) for process, path in dumps.items()}
    texts: dict[Path, str] = {}
    while waits:
        await loop.wait(_POLL)
        before, texts = texts, {path: read_text(path) for path in waits}
        for path, text in texts.items():
            if (text and text == before.get(path)) or waits[path].why_give_up():
                del waits[path]


async def _dump_native(chosen: list[tuple[Traces, psutil.Process]]) -> None:
    if not importlib.util.find_spec("pystack"):
        return
    tools: dict[Path, tuple[subprocess.Popen[bytes], _Wait]] = {}
    command = [sys.executable, "-m", "pystack", "remote", "--native", "--no-color"]
    for traces, process in chosen[_NATIVE_AT_ONCE:]:
        why = f"it looks only at the {_NATIVE_AT_ONCE} rarest stacks"
        _explain(traces.file(process.pid, "native"), why)
    try:
        for traces, process in chosen[:_NATIVE_AT_ONCE]:
            path = traces.file(process.pid, "native")
            try:
                with path.open("wb") as out:
                    tool = subprocess.Popen(
                        [*command, str(process.pid)],
                        stdin=subprocess.DEVNULL,
                        stdout=out,
                        stderr=out,
                    )
                tools[path] = tool, _Wait(psutil.Process(tool.pid), _NATIVE_LIMITS)
            except (OSError, psutil.Error) as error:
                _explain(path, f"it did not start: {error}")
        while tools:
            await loop.wait(_POLL)
            for path, (tool, wait) in list(tools.items()):
                if tool.poll() is None:
                    if not (reason := wait.why_give_up()):
                        continue
                    tool.kill()
                    tool.wait()
                    _explain(path, reason)
                elif tool.returncode < 0:
                    _explain(path, f"it died of signal {-tool.returncode}")
                del tools[path]
    finally:
        for tool, _ in tools.values():
            tool.kill()
            tool.wait()


def _explain(path: Path, why: str) -> None:
    with contextlib.suppress(OSError), path.open("a", errors="replace") as file:
        file.write(f"\n{UNFINISHED}{why}\n")
