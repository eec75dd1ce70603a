"""The pytest process: where a process was when it crashed or hung, in Python and in native code."""

from collections.abc import Iterator

from . import native, stacks
from .attempt import Attempt
from .evidence import Dump
from .excerpts import LINE_WIDTH, indent


def python_stacks(dump: Dump, attempt: Attempt) -> str:
    threads = stacks.parse(dump.stacks) or [
        stacks.Thread(False, tuple(map(stacks.Frame._make, frames)))
        for frames in native.python_frames(dump)
    ]
    return "\n".join(
        stacks.show(threads, attempt.item.config.invocation_params.dir, attempt.full_trace)
    )


def _with_native(python: str, frames: list[native.Frame], attempt: Attempt) -> str:
    shown = native.show(frames, attempt.full_trace)
    return "\n".join(
        filter(
            None, [python, *(["Native frames (most recent call first):", *shown] if shown else [])]
        )
    )


def crash_stacks(dump: Dump, stderr: str, attempt: Attempt) -> str:
    return _with_native(python_stacks(dump, attempt), native.of_a_crash(dump, stderr), attempt)


def hang_stacks(alike: list[Dump], attempt: Attempt) -> str:
    frames = max(map(native.of_a_hang, alike), key=len)  # pystack looked at one of them
    return _with_native(python_stacks(alike[0], attempt), frames, attempt)


def hung_workers(workers: list[Dump], attempt: Attempt) -> Iterator[str]:
    alike: dict[str, list[Dump]] = {}
    for dump in workers:
        if dump.command and not dump.fault:
            alike.setdefault(python_stacks(dump, attempt) or dump.command, []).append(dump)
    for same in sorted(alike.values(), key=len):
        count = "A process" if len(same) == 1 else f"{len(same)} processes"
        heading = f"{count} that it started, pid {', '.join(str(dump.pid) for dump in same[:8])}:"
        yield f"{heading}\n{indent(hang_stacks(same, attempt) or same[0].command[:LINE_WIDTH])}"
