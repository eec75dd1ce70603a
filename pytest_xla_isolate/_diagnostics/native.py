"""The pytest process: native frames, from glibc's backtrace, from libtpu's, or from pystack."""

import contextlib
import ctypes
import importlib.util
import re
from typing import NamedTuple

from .._model.attempt import Dump
from .._process.crash_frames import HEADING
from .._process.traces import UNFINISHED

_GLIBC = re.compile(r"(?m)^(?:\S*/)?([^/\s(]+)\(([^+)]*)\+?\w*\) ?\[")
_LIBTPU = re.compile(r"(?m)^(?:PC:)? +@ +0x\w+ +(?:\(unknown\)|\d+) +(.*)")
_PYSTACK = re.compile(r"(?m)^ +\((C|Python)\) File \"(.*?)\", line (\d+), in (.*)")
_INTERPRETER = re.compile(r"libpython|python3|^python$|libffi|_ctypes")
_SHOWN = 5


class Frame(NamedTuple):
    """One frame of native code. Either field may be empty."""

    function: str
    library: str


def of_a_crash(dump: Dump, stderr: str) -> list[Frame]:
    """Return the native frames of a crash, most recent first."""
    # libtpu prints the same for SIGTERM, which marks a victim and not a cause.
    if banner := re.search(r"\*\*\* SIG(?!TERM)\w+ .*received by PID (\d+)", stderr):
        functions = _LIBTPU.findall(
            stderr[banner.end() :].partition("***\n")[2].partition("***")[0]
        )
        if functions and dump.pid in (0, int(banner[1])):
            return [
                Frame(_without_arguments(name), "") for name in functions if name != "(unknown)"
            ]
    listed = _GLIBC.findall(dump.stacks.partition(HEADING)[2])
    frames = [Frame(_without_arguments(_demangle(name)), library) for library, name in listed]
    # Above the fault are our handler, raise(), faulthandler's handler, and a signal's frame.
    raised = next(
        (i for i, frame in enumerate(frames) if frame.function in ("raise", "gsignal")), None
    )
    below = frames[raised + 1 :] if raised is not None else []
    while below and _INTERPRETER.search(below[0].library):
        below.pop(0)
    return _up_to_python(below[1:])


def of_a_hang(dump: Dump) -> list[Frame]:
    """What the main thread was doing below its last Python frame. Most recent first."""
    threads = re.split(r"(?m)^Traceback for thread (\d+)", dump.native or "")
    main = dict(zip(threads[1::2], threads[2::2], strict=True)).get(str(dump.pid), "")
    frames = []
    for language, _, _, rest in reversed(_PYSTACK.findall(main)):
        if language == "Python":
            break
        function, _, library = rest.removesuffix(")").rpartition(" (")
        name = _without_arguments(function.removesuffix(" (inlined)").strip("?"))
        frames.append(Frame(name, library.rpartition("/")[2]))
    return _up_to_python(frames) or ([Frame("", dump.library)] if "libgomp" in dump.library else [])


def python_frames(dump: Dump) -> list[list[tuple[str, int, str]]]:
    """Return each thread's Python frames from pystack, for a process without our faulthandler."""
    return [
        [
            (file, int(line), name)
            for kind, file, line, name in _PYSTACK.findall(text)[::-1]
            if kind == "Python"
        ]
        for text in (dump.native or "").split("Traceback for thread")[1:]
    ]


def why_missing(dumps: list[Dump]) -> list[str]:
    """A line for each reason that processes of a hung test have no native frames."""
    asked = [dump for dump in dumps if dump.native is not None]
    if not asked and importlib.util.find_spec("pystack"):
        return ["pystack gave no native frames: no Python process was left to look at"]
    if not asked:
        return ["For native frames, install pystack (the extra 'native')."]
    pids: dict[str, list[str]] = {}
    for dump in asked:
        if not of_a_hang(dump):
            pids.setdefault(_why_none(dump.native or ""), []).append(str(dump.pid))
    return [
        "pystack gave no native frames"
        + (f" for pid {', '.join(some[:8])}" if len(some) < len(asked) else "")
        + f": {why}"
        for why, some in pids.items()
    ]


def _why_none(output: str) -> str:
    last = output.strip().rpartition("\n")[2].strip()[:160]
    if last.startswith(UNFINISHED):
        return last.removeprefix(UNFINISHED)
    if "(C) " in output:
        return "the main thread had none below its last line of Python"
    if re.search("not permitted|cannot be traced", output):
        return "it needs ptrace. In a container, add --cap-add=SYS_PTRACE"
    if "Could not gather enough information" in output:  # which opens a page of advice
        return (
            "it could not find the interpreter. Beside torch_xla it needs a shared build of Python"
        )
    return last or "it exited and printed nothing"


def show(frames: list[Frame], full: bool) -> list[str]:
    distinct = [frame for i, frame in enumerate(frames) if not i or frame != frames[i - 1]]
    return [
        f"  {frame.function or '(no symbol)'}" + (f" [{frame.library}]" if frame.library else "")
        for frame in (distinct if full else distinct[:_SHOWN])
    ]


def _up_to_python(frames: list[Frame]) -> list[Frame]:
    end = next((i for i, frame in enumerate(frames) if frame.function.startswith("_PyEval_")), None)
    return [frame for frame in frames[:end] if not _INTERPRETER.search(frame.library)]


def _without_arguments(function: str) -> str:
    return function.replace("(anonymous namespace)::", "").partition("(")[0][:120]


def _demangle(name: str) -> str:
    with contextlib.suppress(OSError, AttributeError):
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
        demangle.restype = ctypes.c_void_p
        if name.startswith("_Z") and (address := demangle(name.encode(), None, None, None)):
            name = ctypes.string_at(address).decode(errors="replace")
            ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return name
