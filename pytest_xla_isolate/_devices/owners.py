"""Any process: who has a TPU's device nodes open, whether or not they use our lock.

Other users' processes are invisible, so finding nobody is no proof that a chip is free.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path


def has_open(process: Path, nodes: Collection[str]) -> bool:
    """``process`` is a directory of /proc."""
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(process / "fd") if nodes else ():
            with contextlib.suppress(OSError):
                if os.readlink(process / "fd" / descriptor) in nodes:
                    return True
    return False


def find(nodes: Collection[str], proc: Path = Path("/proc")) -> list[tuple[int, str]]:
    """Each owner's pid and command."""
    found = []
    for process in proc.glob("[0-9]*") if nodes else ():
        if has_open(process, nodes):
            with contextlib.suppress(OSError):
                command = (process / "cmdline").read_bytes().replace(b"\0", b" ")
                found.append((int(process.name), command.decode(errors="replace").strip()))
    return sorted(found)
