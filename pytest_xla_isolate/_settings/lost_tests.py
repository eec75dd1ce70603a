"""The pytest process: tests that were meant to be isolated, and would quietly not be."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

import pytest

from .markers import ISOLATED, SPAWN
from .options import Options


def would_have_held_one(collector: pytest.Collector, options: Options) -> bool:
    """For a module or package that was skipped at import, so only its text can tell."""
    if options.isolate == "all":
        return True
    own = "|".join(map(re.escape, options.isolate_markers))
    pattern = re.compile(
        rf"^[^#\n]*\b({ISOLATED}|{SPAWN}" + (rf"|mark\.({own})" if own else "") + r")\b", re.M
    )
    files = list(collector.path.rglob("*.py")) if collector.path.is_dir() else [collector.path]
    for path in files:
        text = _code_of(path)
        if pattern.search(text):
            return True
        # A marker may come under another name from a module of the suite: `tpu = xla_spawn(8)`.
        for module in re.findall(r"(?m)^(?:from|import) \.*([\w.]+)", text):
            for directory in path.parents:
                source = _code_of(directory / f"{module.replace('.', '/')}.py")
                names = re.findall(rf"(?m)^(\w+) = .*\b(?:{ISOLATED}|{SPAWN})\b", source)
                if any(re.search(rf"\b{name}\b", text) for name in names):
                    return True
    return False


def _code_of(path: Path) -> str:
    try:
        text = path.read_text(errors="replace")
    except OSError:
        return ""
    return re.sub(r"(?m)^from pytest_xla_isolate import (\([^)]*\)|.*)", _aliases, text)


def _aliases(statement: re.Match[str]) -> str:
    """An import alone marks nothing, unless it renames a marker, which we then cannot follow."""
    return statement[0] if " as " in statement[0] else ""


def misspellings(names: Iterable[str], config: pytest.Config) -> dict[str, str]:
    """The unregistered markers that nearly spell one of ours, each with the right spelling."""
    registered = {re.split(r"[:(]", line)[0].strip() for line in config.getini("markers")}
    return {
        name: close[0]
        for name in set(names) - registered
        # Without the "x", it is more likely the suite's own: "isolated", "spawned".
        if "x" in name.lower()
        and (close := difflib.get_close_matches(name.lower(), (ISOLATED, SPAWN), 1, 0.8))
    }
