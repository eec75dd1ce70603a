"""Any process: the files in which a test's process leaves its output and its stacks.

They are files, not pipes: a writer never blocks, and what it wrote survives it.
"""

import contextlib
import faulthandler
import os
import signal
from pathlib import Path

# Ignored by default, so it is safe to send to a process that has no handler for it.
DUMP_SIGNAL = signal.SIGURG
# Asks for teardown. Tests have uses of their own for SIGINT, SIGALRM and SIGUSR1.
STOP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)


class Traces:
    """The directory of one test process, shared with its descendants."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.stdout = os.path.join(directory, "stdout")
        self.stderr = os.path.join(directory, "stderr")

    def stacks(self, pid: int) -> Path:
        return Path(self.directory, f"{pid}.stacks")

    def record_stacks(self) -> None:
        """Dump every thread at a crash and on DUMP_SIGNAL, which works without the GIL."""
        with contextlib.suppress(OSError):
            fd = os.open(self.stacks(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            faulthandler.enable(fd)
            faulthandler.register(DUMP_SIGNAL, fd)
