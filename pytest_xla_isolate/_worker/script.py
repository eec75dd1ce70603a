"""Any process: a file that is one test, and runs as ``python file.py ARGS`` would run it."""

import builtins
import contextlib
import os
import sys
import traceback
import types
import unittest
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import pytest

from .._compat import exact_id
from .._config.markers import merged_keywords

MAIN = "__main__"


class ScriptFile(pytest.File):
    """A script's file, which is collected without being read."""

    def collect(self) -> Iterator["Script"]:
        yield Script.from_parent(self, name=MAIN)


class Script(pytest.Item):
    """A script as a test. Its body always ends the process, and the exit code decides."""

    def renamed(self, name: str) -> "Script":
        assert isinstance(self.parent, ScriptFile)
        copy = Script.from_parent(self.parent, name=name, nodeid=exact_id(self.parent, name))
        copy.own_markers[:] = self.own_markers
        return copy

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.name} {self.name}"

    def runtest(self) -> None:
        given = merged_keywords(self)
        start_as_a_program(str(self.path), given.get("args", ()))
        unittests = _UnittestWatch()
        try:
            with _standard_streams():
                _run_as_main(str(self.path))
            sys.exit(0)
        except SystemExit as leaving:
            if not isinstance(leaving.code, int | None):
                print(leaving.code, file=sys.stderr)
            # Since Python 3.12, unittest itself exits with 5 then.
            if leaving.code in (None, 0, 5) and (reason := unittests.why_none_ran()):
                pytest.skip(reason)
            raise
        except (Exception, pytest.skip.Exception, pytest.xfail.Exception) as error:
            ends_pytests_way = isinstance(error, unittest.SkipTest) or not isinstance(
                error, Exception
            )
            if not (ends_pytests_way or given.get("exitcode") == 1):
                raise
            traceback.print_exc()
            sys.exit(1)  # as Python does

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        excinfo.traceback = excinfo.traceback.cut(path=self.path)
        return excinfo.getrepr(style="short")


def start_as_a_program(path: str, args: tuple[str, ...]) -> None:
    sys.argv[:] = [os.path.relpath(path), *args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))


def parse_absl_flags() -> None:
    """Parse absl's flags as absltest.main() would. Until then its cases cannot make files."""
    flags = getattr(sys.modules.get("absl.flags"), "FLAGS", None)
    if flags is not None and not flags.is_parsed():
        flags(sys.argv, known_only=True)


def _run_as_main(path: str) -> None:
    """Unlike runpy, this leaves ``__main__`` in place for its threads and exit handlers."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


@contextlib.contextmanager
def _standard_streams() -> Iterator[None]:
    """Replace pytest's streams, which cannot be read or closed. Their descriptors stay captured."""
    pytests = sys.stdin, sys.stdout, sys.stderr
    own = sys.stdin, sys.stdout, sys.stderr = [
        open(fd, mode, buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        for fd, mode in enumerate("rww")
    ]
    try:
        yield
    finally:
        sys.stdin, sys.stdout, sys.stderr = pytests
        for stream in own:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()


class _UnittestWatch:
    """Sees what each ``unittest.main()`` of this process comes to."""

    def __init__(self) -> None:
        self._results: list[unittest.TestResult] = []
        self._passes = 0
        self._after(unittest.TestProgram, "runTests", self._note_program)
        self._after(unittest.TestResult, "addSuccess", self._note_pass)
        self._after(unittest.TestResult, "addSubTest", self._note_pass)  # never for a skipped one

    def why_none_ran(self) -> str | None:
        results = self._results
        if not results or self._passes:
            return None
        if any(result.expectedFailures or not result.wasSuccessful() for result in results):
            return None
        reasons = sorted({why for result in results for _, why in result.skipped})
        return ": ".join(["unittest.main() ran no test", *reasons[:1]])

    def _note_program(self, program: Any) -> None:
        self._results += [program.result] if hasattr(program, "result") else []

    def _note_pass(self, _: object) -> None:
        self._passes += 1

    @staticmethod
    def _after(cls: type, name: str, note: Callable[[Any], None]) -> None:
        method = getattr(cls, name)

        def noting(instance: object, *arguments: Any) -> Any:
            try:
                return method(instance, *arguments)
            finally:
                note(instance)

        setattr(cls, name, noting)
