"""Any process: finding and signalling descendants. All of our signals are sent from here.

A bare pid may have been reused, and a process group may still be the user's shell. So a signal
goes only to a psutil.Process found below one of our own, which checks that its pid still means
the same process.
"""

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterable

import psutil

KILL_LIMIT = 10.0  # a process stuck in a driver outlasts SIGKILL

COMPILE_POOL = "torch/_inductor/compile_worker"  # a framework's import may start it
_FORKSERVER = "multiprocessing.forkserver"  # the default way to start workers since Python 3.14
# Libraries start these for themselves. They run nothing of a test's, and leave once their client
# is gone, after removing its shared memory.
_HELPERS = (
    "multiprocessing.resource_tracker",
    _FORKSERVER,
    "torch_shm_manager",
    COMPILE_POOL,
)
_HELPER_GRACE = 1.0
_PYTHON = re.compile(r"(python|pytest|torchrun|accelerate|deepspeed)[\d.]*|.*\.(py|sh)")


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except (psutil.AccessDenied, PermissionError):  # to any process at all, as under hidepid=1
        return _readable_descendants(pid, list(psutil.process_iter(["ppid"])))
    except psutil.Error:
        return []


def _readable_descendants(pid: int, everyone: list[psutil.Process]) -> list[psutil.Process]:
    children = [process for process in everyone if process.info["ppid"] == pid]
    return children + [p for child in children for p in _readable_descendants(child.pid, everyone)]


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def command(process: psutil.Process) -> str:
    """The process's command line. Empty once it has begun to exit."""
    try:
        line = " ".join(words := process.cmdline())
        # A worker has the command of the helper that forked it.
        if _FORKSERVER in line and psutil.Process(process.ppid()).cmdline() == words:
            return f"{words[0]} (a worker of multiprocessing)"
        return line
    except psutil.Error:
        return ""


def exists(pid: int) -> bool:
    return bool(psutil.pid_exists(pid))


def is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose main thread has left shows as a zombie while its others run.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def is_a_helper(line: str) -> bool:
    return any(helper in line for helper in _HELPERS)


def leaves_by_itself(line: str) -> bool:
    return not line or is_a_helper(line)


def _reap() -> bool:
    """Collect the children that have ended. Return whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def sweep() -> list[tuple[int, str]]:
    """Kill and reap every descendant of this process. Return their pids and commands."""
    killed: dict[int, str] = {}
    began = time.monotonic()
    while (waited := time.monotonic() - began) < KILL_LIMIT:
        if not _reap():
            break
        for process in filter(is_alive, descendants(os.getpid())):
            if not leaves_by_itself(line := command(process)):
                killed.setdefault(process.pid, line)
            elif waited < _HELPER_GRACE:
                continue
            send([process], signal.SIGKILL)
        time.sleep(0.002)
    return list(killed.items())


def may_run_python(*commands: object) -> bool:
    """``commands``: what names one program: its path, a list of arguments, or a shell's line."""
    parts = (
        p
        for command_line in commands
        for p in (command_line if isinstance(command_line, list | tuple) else [command_line])
    )
    line = " ".join(os.fsdecode(p) for p in parts if isinstance(p, str | bytes | os.PathLike))
    words = re.split(r"[\s;&|'\"]+", line)
    return not is_a_helper(line) and any(_PYTHON.fullmatch(os.path.basename(w)) for w in words)
