"""The pytest process: merges a number that several tests have changed, each in its own process.

Its values cannot tell a total from a maximum or a flag, so the statement that assigns it does.
"""

import functools
import re
from collections.abc import Iterable
from pathlib import Path


@functools.cache
def _statements(file: str, name: str) -> str:
    """The operator and the right side of each assignment to that name, or to an entry of it."""
    text = Path(file).read_text(errors="replace") if Path(file).is_file() else ""
    target = rf"""\b{re.escape(name)}\b["']?\]?(?:\[[^=\n]*\])*"""
    return "\n".join(re.findall(rf"{target}(?:, *\w+)* *([+-]?=(?!=).*)", text))


def merged(now: float, before: float, after: float, names: Iterable[str], files: set[str]) -> float:
    """Merge one test's change, ``before`` to ``after``, into ``now``, which earlier tests left.

    ``names`` lead to the number, the nearest first. ``files`` may have the code that changes it.
    """
    for name in names:
        code = "\n".join(_statements(file, name) for file in files)
        again = rf"\b{re.escape(name)}\b"
        if extreme := re.search(rf"\b(max|min)\((?:[^()\n]|\([^()\n]*\))*{again}", code):
            return max(now, after) if extreme[1] == "max" else min(now, after)
        if re.search(rf"(?m)^[+-]=|{again}.* [+-] ", code):
            return now + (after - before)
    return after
