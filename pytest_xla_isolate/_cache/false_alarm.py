"""Any process: keeps one wrong message of XLA's out of a test's output.

On many of Intel's processors, XLA notes LLVM's preferences in a program as if they were features.
It loads such a program well, but each time logs that the host lacks them. A test may check stderr.
"""

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Iterator

_PREFERENCE = b"+prefer-no-"
_ALARM = re.compile(rb"(?m)^.*Target machine feature \+prefer-no-.*\n")
_one_at_a_time = threading.Lock()


@contextlib.contextmanager
def dropped(program: bytes) -> Iterator[None]:
    """Filter the message out of stderr while the block loads ``program``. The rest is passed on."""
    if _PREFERENCE not in program:
        yield
        return
    with _one_at_a_time, tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.write(_ALARM.sub(b"", held.read()))
