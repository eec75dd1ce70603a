"""The pytest process, or xdist's controller: says what was predicted, and what was not."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import pytest

from .._compat import is_subtest
from .in_the_test import CLASSES, COUNTS


class Summary:
    """A plugin that adds up the counts on the tests' reports."""

    def __init__(self, names: tuple[str, ...], on_a_tpu: bool) -> None:
        self._names = names
        self._on_a_tpu = on_a_tpu
        self._isolated: set[str] = set()
        self._left_out: set[str] = set()  # tests that ran in the pytest process
        self._skipped: set[str] = set()
        self._tests: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._checked: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._unchecked: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = report.nodeid
        if report.skipped and not (hasattr(report, "wasxfail") or is_subtest(report)):
            self._skipped.add(test)
        if report.when != "teardown":
            return
        if any(name == "xla_host" for name, _ in report.user_properties):
            self._isolated.add(test)
        elif test not in self._isolated:  # or it is a late error of one that was
            self._left_out.add(test)
        for name, framework, checked, unchecked in vars(report).pop(COUNTS, ()):
            self._tests[name, framework] |= {test} - self._skipped
            self._checked[name, framework].update(checked)
            self._unchecked[name, framework].update(unchecked)

    def problem(self) -> str | None:
        """Say why the run must fail, if no test was predicted because none was isolated."""
        if self._on_a_tpu or self._isolated or not self._left_out:
            return None
        return (
            "--xla-predict has checked nothing, because no test was isolated."
            " Add --xla-isolate=shared."
        )

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line, stands_out in self.lines():
            terminalreporter.write_line(f"xla-isolate: {line}", yellow=stands_out)

    def lines(self) -> Iterator[tuple[str, bool]]:
        if self._on_a_tpu:
            yield "--xla-predict does nothing on a real TPU", False
            return
        for name in self._names if self._isolated else ():
            keys = [key for key in CLASSES if key[0] == name]
            for key in filter(self._tests.get, keys):
                tests = len(self._tests[key])
                found = _listed(self._checked[key]) or "nothing to check"
                yield (
                    f"predicted {name} in {tests} {key[1]} test{'s' * (tests > 1)}: {found}",
                    False,
                )
                if unchecked := _listed(self._unchecked[key]):
                    yield f"could not predict {name} for {unchecked}", True
            if not any(map(self._tests.get, keys)):
                frameworks = " or ".join(framework for _, framework in keys)
                yield f"predicted no {name}: no test that finished had imported {frameworks}", True
        if self._isolated and self._left_out:
            yield f"predicted nothing for tests that are not isolated: {len(self._left_out)}", True


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{noun} ({count:,})" for noun, count in counts.most_common() if count)
