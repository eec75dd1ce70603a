"""A test's process: has JAX's CPU backend multiply as a TPU does, and notes the lines that did.

A program is rewritten on its way to the compiler. So nothing more is traced, lowered or compiled,
and the key of the persistent cache is that of the rewritten program.

A later test may run the same program, so its lines are noted whenever it runs. A cached call stays
in C++, which calls Python only to rebuild custom nodes of the result. We give it one to rebuild.
"""

import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax._src import compiler, tree_util
from jax._src.interpreters import pxla
from jax._src.lib import _jax

from .._frameworks.user_lines import call_site
from . import jax_rounding
from .prediction import Prediction

Line = tuple[str, int]

_START = os.path.join(os.getcwd(), "")
_NOT_THE_USERS = (
    "<",
    os.path.join(Path(__file__).parents[1], ""),
    *(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "scripts")),
)
# Without it, a location has the stack of whichever test first traced that function.
_LOCATIONS_ARE_FRESH = hasattr(_jax, "TracebackScope")
_MOST_LINES = 10
_ADVICE = """\
For float32, pass precision="highest", or use `with jax.default_matmul_precision("highest"):`.
That is slower on a TPU. If the rounding does no harm, widen the test's tolerance instead."""
_MEANINGS = {
    "bfloat16": "rounded to bfloat16, about 3 digits",
    "three passes": "rounded to two bfloat16 each, about 5 digits",
    "given as bfloat16": "bfloat16 already, so no precision= can help",
}


class _Program:
    """What is known of an executable that has products."""

    def __init__(self, survey: jax_rounding.Survey) -> None:
        self.checked, self.unchecked = survey.checked, survey.unchecked
        self.lines = _rounded_lines(survey) if survey.rounded else []


class _Result:
    """A node of a pytree, which JAX replaces with its only child when it rebuilds the tree."""

    def __init__(self, program: _Program) -> None:
        self.program = program


class JaxPrecision(Prediction):
    """Rounds the inputs of JAX's products as a TPU does, and remembers the lines that ran them."""

    title = "TPU precision"
    preface = "This test multiplied matrices as a TPU does.\n"

    def __init__(self) -> None:
        super().__init__()
        # By id, since an executable has no weak references. Each compile overwrites its entry.
        self._programs: dict[int, _Program | None] = {}
        self._counted: set[_Program] = set()
        self._runs: dict[tuple[_Program, Line | str], None] = {}
        jax_rounding.try_out()
        self._rewrite_programs()
        self._watch_python()
        self._watch_cached_calls()

    def _rewrite_programs(self) -> None:
        theirs = compiler.compile_or_get_cached
        if "compiler.compile_or_get_cached(" not in inspect.getsource(pxla):
            raise LookupError("it does not compile with compile_or_get_cached")

        @functools.wraps(theirs)
        def compile_with_rounding(backend: Any, module: Any, *rest: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            survey = jax_rounding.Survey(module)
            if survey.rounded:
                module = jax_rounding.with_rounding(module)
            executable = theirs(backend, module, *rest, **keywords)
            has_products = survey.checked or survey.unchecked
            self._programs[id(executable)] = _Program(survey) if has_products else None
            return executable

        compiler.compile_or_get_cached = compile_with_rounding

    def _watch_python(self) -> None:
        theirs = pxla.ExecuteReplicated.__call__

        @functools.wraps(theirs)
        def run(runner: Any, *arguments: Any) -> Any:
            __tracebackhide__ = True
            if program := self._programs.get(id(runner.xla_executable)):
                self._note(program)
            return theirs(runner, *arguments)

        pxla.ExecuteReplicated.__call__ = run

    def _watch_cached_calls(self) -> None:
        theirs, registry = pxla.MeshExecutableFastpathData, tree_util.dispatch_registry
        if theirs._fields[:2] != ("xla_executable", "out_pytree_def"):
            raise LookupError("its cached calls have other fields")

        def rebuild(program: _Program, children: Any) -> Any:
            self._note(program)
            return children[0]

        def describe(executable: Any, result: Any, *rest: Any) -> Any:
            if program := self._programs.get(id(executable)):
                result = registry.flatten(_Result(program))[1].compose(result)
            return theirs(executable, result, *rest)

        registry.register_node(_Result, lambda node: ([0], node.program), rebuild, None)
        pxla.MeshExecutableFastpathData = describe

    def _note(self, program: _Program) -> None:
        if program not in self._counted:
            self._counted.add(program)
            self.checked.update(program.checked)
            self.unchecked.update(program.unchecked)
        if program.lines:
            caller = next((line for line in _stack() if _is_the_users(line[0])), None)
            self._runs[program, caller or call_site()] = None

    def begin_test(self) -> None:
        self._counted.clear()
        self._runs.clear()

    def explain(self, error: BaseException | None) -> str | None:
        found: dict[str, dict[Line | str, Line | str]] = {}
        for program, caller in list(self._runs):
            for how, line in program.lines:
                found.setdefault(how, {}).setdefault(line or caller, caller)
        if not found:
            return None
        text = []
        for how, lines in found.items():
            text.append(f"The inputs here were {_MEANINGS[how]}:")
            for place, caller in list(lines.items())[-_MOST_LINES:]:
                text.append(f"  {_shown(place)}")
                if caller != place:
                    text.append(f"    run by {_shown(caller)}")
            if len(lines) > _MOST_LINES:
                text.append(f"  and earlier lines: {len(lines) - _MOST_LINES}")
        return "\n".join([*text, _ADVICE])


def _rounded_lines(survey: jax_rounding.Survey) -> list[tuple[str, Line | None]]:
    """Return how a program rounds, and at which lines. None means the line that runs it."""
    outside = set(_stack())  # a location goes on to the lines that ran the program first

    def lines(function: str, location: str) -> set[Line | None]:
        for line in _lines_in(location) if _LOCATIONS_ARE_FRESH else ():
            if _is_the_users(line[0]) and line not in outside:
                return {line}
        return callers(function)

    @functools.cache
    def callers(function: str) -> set[Line | None]:
        return {line for call in survey.calls[function] for line in lines(*call)} or {None}

    found = {(how, line) for how, *place in survey.rounded for line in lines(*place)}
    return sorted(found, key=lambda pair: (pair[0], pair[1] or ("", 0)))


def _stack() -> Iterator[Line]:
    for frame, number in traceback.walk_stack(sys._getframe()):
        yield frame.f_code.co_filename, number


def _lines_in(location: str) -> Iterator[Line]:
    """Yield the file and line of each frame in an MLIR location, innermost first.

    MLIR writes unusual bytes as a backslash and two hexadecimal digits.
    """
    for file, number in re.findall(rb'"([^"]*)":(\d+):', location.encode()):
        raw = re.sub(rb"\\([0-9A-F]{2})", lambda match: bytes([int(match[1], 16)]), file)
        yield os.fsdecode(raw), int(number)


@functools.cache
def _is_the_users(file: str) -> bool:
    """Whether a file is the user's own. In a library's model, the calling line says more."""
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return not is_installed and not file.startswith(_NOT_THE_USERS)


def _shown(line: Line | str) -> str:
    if isinstance(line, str):
        return line
    return f"{line[0].removeprefix(_START)}:{line[1]}: {linecache.getline(*line).strip()}"
