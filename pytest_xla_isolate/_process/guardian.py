"""The guardian: waits for the pytest process to finish or die, then kills all below itself.

No handler of the pytest process survives SIGKILL, and the fork server can be killed or stopped
too. The guardian is the fork server's parent, adopts every orphan below it, and does little
else. It is in a session of its own, so a kill of pytest's whole process group spares it.
"""

import contextlib
import os
import shutil
import signal
import socket
from collections.abc import Callable

import psutil

from . import libc, tree

DISMISSED = b"."
# This byte, plus a slot's number, comes with descriptors, such as locks. They stay open until that
# slot sends others, or all below us is gone.
HOLD = 128
_MAX_HELD = 64
_PARENT_CHECK = 0.5


def guard(
    parent: int, lifeline: socket.socket, scratch: str | None, start: Callable[[], int]
) -> None:
    os.setsid()
    libc.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, exit statuses are discarded
    server = psutil.Process(start())
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # `pkill pytest` matches us too
    dismissed = _wait(parent, lifeline, server)
    tree.sweep()
    if scratch and not dismissed:
        shutil.rmtree(scratch, ignore_errors=True)


def _wait(parent: int, lifeline: socket.socket, server: psutil.Process) -> bool:
    # Any fork of the pytest process keeps the lifeline open, so look at the parent as well.
    lifeline.settimeout(_PARENT_CHECK)
    held: dict[bytes, list[int]] = {}
    while os.getppid() == parent:
        try:
            word, descriptors, _, _ = socket.recv_fds(lifeline, 1, _MAX_HELD)
        except TimeoutError:
            with contextlib.suppress(psutil.Error):
                if server.status() == psutil.STATUS_STOPPED:  # it could report no exit
                    tree.send([server], signal.SIGCONT)
            continue
        except OSError:
            break
        if word < bytes([HOLD]):
            return word == DISMISSED
        for descriptor in held.get(word, ()):
            os.close(descriptor)
        held[word] = descriptors
    return False
