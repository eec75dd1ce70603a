"""A forked test process: an exit that is quick, and still runs all that the test registered.

``os._exit`` hides crashes at exit, which is where torch_xla's late errors surface. A full
shutdown takes up to two seconds, and runs the pytest process's handlers too, which delete its
temporary directories. So the template drops what it inherited, and a test's process runs
whatever was added since, in the interpreter's order.
"""

import atexit
import logging
import multiprocessing.util
import sys
import threading
import weakref
from typing import Any

from . import files, libc


def forget_inherited_handlers() -> None:
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    libc.forget_exit_handlers()
    # These two also serve what the test creates.
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def leave(code: int, inherited: files.Inherited) -> None:
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    streams = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    files.flush([*streams, *inherited.files, *files.opened()])
    libc.exit_with_handlers(code)
