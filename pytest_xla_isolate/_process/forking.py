"""The pytest process: what has to be put right before a fork."""

import os
import random
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import files, libc, openmp

MANY = 40


@dataclass(frozen=True)
class Inheritance:
    """What each fork of the template restores, to be as the pytest process was."""

    random_state: tuple[Any, ...]
    files: files.Inherited

    def claim(self) -> None:
        random.setstate(self.random_state)  # a fork reseeds it
        self.files.detach_readers()


def fork(body: Callable[[], None]) -> int:
    """The child never returns: it would unwind into a second copy of the pytest run."""
    with warnings.catch_warnings():
        # Python and JAX warn of any fork beside a thread. Our callers have looked closer.
        warnings.simplefilter("ignore")
        pid = os.fork()
    if pid:
        return pid
    try:
        body()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def prepare(many_forks: bool) -> Inheritance:
    openmp.end_pools()
    # Or the child would write what is buffered a second time.
    files.flush([sys.stdout, sys.stderr])
    libc.flush()
    inheritance = Inheritance(random.getstate(), files.Inherited())
    if many_forks:  # it costs as much as it saves in a few dozen
        libc.use_huge_pages()
    return inheritance
