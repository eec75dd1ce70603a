"""The pytest process: faulthandler's dumps, read and shown without the test runner's frames."""

import linecache
import re
from pathlib import Path
from typing import NamedTuple

from .._model.attempt import Dump
from . import native

# Since Python 3.14 a name follows the number, and "Current thread's C stack trace" is no thread.
_THREAD = re.compile(r"(Current thread|Thread|Stack) .*\(most recent call first\):")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\x([0-9a-f]{2})|\\u([0-9a-f]{4})|\\U([0-9a-f]{8})")
_OURS = str(Path(__file__).parents[1])
_RUNNER = re.compile(r"/(_pytest|pluggy)/|^<frozen importlib|/importlib/__init__|/contextlib\.py$")
# And these begin a worker, whose older frames are its parent's, or multiprocessing's own.
_WORKER_ROOT = re.compile(r"/multiprocessing/process\.py$")
# Frames older than one in these files belong to the pytest process that was forked.
_ROOTS = tuple(
    f"{_OURS}/{name}.py"
    for name in ("_worker/runner", "_worker/importer", "_worker/interpreter", "_process/forking")
)
_MAX_FRAMES = 12


class Frame(NamedTuple):
    """One frame of Python code."""

    file: str
    line: int
    function: str


class Thread(NamedTuple):
    """One thread's stack."""

    current: bool  # the one that took the signal
    frames: tuple[Frame, ...]  # most recent first


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[match.lastindex or 0], 16)), text)


def _parse(dump: str) -> list[Thread]:
    threads: list[tuple[bool, list[Frame]]] = []
    for line in dump.splitlines():
        if heading := _THREAD.match(line):
            threads.append((heading[1] != "Thread", []))
        elif threads and (frame := _FRAME.match(line)):
            number = int(frame[2]) if frame[2].isdigit() else 0
            threads[-1][1].append(Frame(_unescape(frame[1]), number, _unescape(frame[3])))
    threads.reverse()  # faulthandler lists the main thread last
    ordered = sorted(threads, key=lambda thread: not thread[0])
    return [Thread(current, tuple(frames)) for current, frames in ordered]


def _of_the_test(thread: Thread) -> Thread:
    frames = []
    for frame in thread.frames:
        if frame.file in _ROOTS or (
            _WORKER_ROOT.search(frame.file) and frame.function in ("run", "_bootstrap")
        ):
            break
        if not frame.file.startswith(_OURS + "/") and not _RUNNER.search(frame.file):
            frames.append(frame)
    return Thread(thread.current, tuple(frames))


def threads(dump: Dump, full: bool) -> list[Thread]:
    """Return a dump's threads, led by the one that crashed, or else by the main one.

    ``full`` keeps the test runner's frames.
    """
    found = _parse(dump.stacks) or [
        Thread(False, tuple(map(Frame._make, frames))) for frames in native.python_frames(dump)
    ]
    return found if full else [_of_the_test(thread) for thread in found]


def distinct(dump: Dump) -> frozenset[tuple[Frame, ...]]:
    """Return the distinct stacks, which are equal for processes at the same place in the test."""
    return frozenset(thread.frames for thread in threads(dump, full=False) if thread.frames)


def is_long(dump: Dump) -> bool:
    """Whether ``show`` leaves some of the test's frames out."""
    return any(len(frames) > _MAX_FRAMES for frames in distinct(dump))


def show(dump: Dump, root: Path, full: bool) -> list[str]:
    lines = []
    shown = threads(dump, full)
    # Equal threads, such as a pool's idle workers, are shown once.
    for frames in dict.fromkeys(thread.frames for thread in shown if thread.frames):
        count = sum(thread.frames == frames for thread in shown)
        if frames == shown[0].frames:
            title = "Python stack" if count == 1 else f"Python stack of {count} threads"
        else:
            title = "Another thread" if count == 1 else f"{count} other threads"
        lines += [f"{title} (most recent call first):", *_show_frames(frames, root, full)]
    return lines


def _show_frames(frames: tuple[Frame, ...], root: Path, full: bool) -> list[str]:
    if len(frames) > _MAX_FRAMES and not full:
        half = _MAX_FRAMES // 2
        return [
            *_show_frames(frames[:half], root, full),
            f"  ... {len(frames) - _MAX_FRAMES} more frames; --full-trace shows them",
            *_show_frames(frames[-half:], root, full),
        ]
    lines = []
    for file, line, function in frames:
        lines.append(f"  {_shorten(file, root)}:{line} in {function}")
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source}")
    return lines


def _shorten(file: str, root: Path) -> str:
    library = re.sub(r".*/(site-packages|dist-packages|lib/python3\.\d+t?)/", ".../", file)
    return library if library != file else file.removeprefix(f"{root}/")
