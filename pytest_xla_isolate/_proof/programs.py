"""The process that runs a test: whether another program could be doing the test's work."""

import os
import re

from .._process.tree import is_a_helper

_PYTHON = re.compile(r"(python|pytest|torchrun|accelerate|deepspeed)[\d.]*|.*\.(py|sh)")


def may_run_python(*commands: object) -> bool:
    """``commands``: what names one program: its path, a list of arguments, or a shell's line."""
    parts = (p for each in commands for p in (each if isinstance(each, list | tuple) else [each]))
    line = " ".join(os.fsdecode(p) for p in parts if isinstance(p, str | bytes | os.PathLike))
    words = re.split(r"[\s;&|'\"]+", line)
    return not is_a_helper(line) and any(_PYTHON.fullmatch(os.path.basename(w)) for w in words)
