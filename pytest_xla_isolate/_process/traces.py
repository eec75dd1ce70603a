"""Any process: the files in which a test's process leaves its output and its stacks.

They are files, not pipes: a writer never blocks, and what it wrote survives it.
"""

import contextlib
import faulthandler
import os
import re
import signal
from pathlib import Path

from . import crash_frames, tree

# Ignored by default, so it is safe to send to a process that has no handler for it.
DUMP_SIGNAL = signal.SIGURG
# Asks for teardown. Tests have uses of their own for SIGINT, SIGALRM and SIGUSR1.
STOP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
# Begins the line of a ``native`` file that says why pystack's output ends there.
UNFINISHED = "Unfinished: "

_FAULTS = {
    "Segmentation": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal": signal.SIGILL,
}


class Traces:
    """The directory of one test process, shared with its descendants."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.stdout = os.path.join(directory, "stdout")
        self.stderr = os.path.join(directory, "stderr")

    @property
    def boot(self) -> Path:
        """What a new interpreter is to do."""
        return Path(self.directory, "boot")

    @property
    def pages(self) -> Path:
        """The list of the pages that a fork has touched, for its server."""
        return Path(self.directory, "pages")

    def file(self, pid: int, kind: str) -> Path:
        """``stacks`` is the process's own; ``state`` and ``native`` are from a snapshot."""
        return Path(self.directory, f"{pid}.{kind}")

    def pids(self) -> list[int]:
        try:
            names = os.listdir(self.directory)
        except OSError:
            return []
        return sorted({int(name.partition(".")[0]) for name in names if name[0].isdigit()})

    def fault(self, pid: int) -> int | None:
        """The signal of the crash that this process has recorded."""
        with contextlib.suppress(OSError), self.file(pid, "stacks").open("rb") as file:
            if found := re.search(rb"Fatal Python error: (\w+)", file.read(1 << 16)):
                return _FAULTS.get(found[1].decode())
        return None

    def is_stuck_in_a_crash(self, pid: int) -> bool:
        if not self.fault(pid) or crash_frames.prepare() is None:
            return False
        with contextlib.suppress(OSError):
            return crash_frames.HEADING.encode() not in self.file(pid, "stacks").read_bytes()
        return False

    def forget_ended_workers(self) -> None:
        """Delete ended workers' stacks, so that a crash is not blamed on the next test."""
        pids = self.pids()
        for pid in pids if len(pids) > 1 else ():
            if not tree.exists(pid):
                self.file(pid, "stacks").unlink(missing_ok=True)

    def take_the_standard_streams(self) -> None:
        for standard, path in enumerate((self.stdout, self.stderr), start=1):
            with open(path, "ab") as file:
                os.dup2(file.fileno(), standard)

    def record_stacks(self) -> None:
        """Dump every thread at a crash and on DUMP_SIGNAL, which works without the GIL."""
        with contextlib.suppress(OSError):
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            fd = os.open(self.file(os.getpid(), "stacks"), flags, 0o600)
            crash_frames.enable(fd)
            faulthandler.register(DUMP_SIGNAL, fd)
