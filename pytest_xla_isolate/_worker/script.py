"""Any process: a file that is one test, and runs as ``python file.py ARGS`` would run it."""

import builtins
import os
import sys
import types
import unittest
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import pytest

from .._compat import exact_id
from .._config.markers import merged_keywords


class ScriptFile(pytest.File):
    """Collected without being read."""

    def collect(self) -> Iterator["Script"]:
        yield Script.from_parent(self, name="__main__")


class Script(pytest.Item):
    """Its body always ends the process, and the exit code decides."""

    def renamed(self, name: str) -> "Script":
        assert isinstance(self.parent, ScriptFile)
        copy = Script.from_parent(self.parent, name=name, nodeid=exact_id(self.parent, name))
        copy.own_markers[:] = self.own_markers
        return copy

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.name} {self.name}"

    def runtest(self) -> None:
        given = merged_keywords(self)
        results = _note_unittest_results()
        start_as_a_program(str(self.path), given.get("args", ()))
        try:
            _run_as_main(str(self.path))
            sys.exit(0)
        except SystemExit as leaving:
            if not isinstance(leaving.code, int | None):
                print(leaving.code, file=sys.stderr)
            # Since Python 3.12, unittest itself exits with 5 then.
            if leaving.code in (None, 0, 5) and results and not any(map(_ran_a_test, results)):
                reasons = sorted({why for result in results for _, why in result.skipped})
                pytest.skip(": ".join(["unittest.main() ran no test", *reasons[:1]]))
            raise
        except Exception:
            if given.get("exitcode") != 1:  # which is how Python ends then
                raise
            sys.exit(1)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        excinfo.traceback = excinfo.traceback.cut(path=self.path)
        return excinfo.getrepr(style="short")


def start_as_a_program(path: str, args: tuple[str, ...]) -> None:
    sys.argv[:] = [os.path.relpath(path), *args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))


def _run_as_main(path: str) -> None:
    """Unlike runpy, this leaves ``__main__`` in place for its threads and exit handlers."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _note_unittest_results() -> list[unittest.TestResult]:
    results = []
    run_tests = unittest.TestProgram.runTests

    def noting(program: unittest.TestProgram) -> None:
        try:
            run_tests(program)
        finally:
            if hasattr(program, "result"):
                results.append(program.result)

    unittest.TestProgram.runTests = noting  # type: ignore[method-assign,assignment]
    return results


def _ran_a_test(result: unittest.TestResult) -> bool:
    # A skipped subtest, class or module is in the list too, but has not been counted.
    skipped = [
        test for test, _ in result.skipped if type(test).__module__.split(".")[0] != "unittest"
    ]
    return result.testsRun > len(skipped) or not result.wasSuccessful()
