"""The process that runs a test: whether another program could be doing the test's work."""

import os
import re

_PYTHON = re.compile(r"(python|pytest|torchrun|accelerate|deepspeed)[\d.]*|.*\.(py|sh)")


def may_run_python(command: object) -> bool:
    """``command``: a list of arguments, or a line for the shell."""
    parts = command if isinstance(command, list | tuple) else [command]
    texts = (os.fsdecode(part) for part in parts if isinstance(part, str | bytes | os.PathLike))
    words = (word for text in texts for word in re.split(r"[\s;&|'\"]+", text))
    return any(_PYTHON.fullmatch(os.path.basename(word)) for word in words)
