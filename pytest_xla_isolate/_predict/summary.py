"""The pytest process, or xdist's controller: says what was predicted, and what was not."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import pytest

from .._config import state
from .in_the_test import CLASSES, COUNTS


class Summary:
    """A plugin that adds up the counts on the tests' reports."""

    def __init__(self, config: pytest.Config, on_a_tpu: bool) -> None:
        self._config = config
        self._names = config.stash[state.OPTIONS].predict
        self._on_a_tpu = on_a_tpu
        self._left_out = 0  # tests that ran in the pytest process
        self._tests: Counter[tuple[str, str]] = Counter()
        self._checked: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._unchecked: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._has_isolated = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "teardown" or state.is_an_xdist_worker(self._config):
            return
        is_isolated = any(name == "xla_host" for name, _ in report.user_properties)
        self._has_isolated |= is_isolated
        self._left_out += not is_isolated
        for name, framework, checked, unchecked in vars(report).pop(COUNTS, ()):
            self._tests[name, framework] += 1
            self._checked[name, framework].update(checked)
            self._unchecked[name, framework].update(unchecked)

    def problem(self) -> str | None:
        """Why the run must not look green."""
        if self._on_a_tpu or self._has_isolated or not self._left_out:
            return None
        return (
            "--xla-predict has checked nothing, because no test was isolated."
            " Add --xla-isolate=shared."
        )

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line, stands_out in self._lines():
            terminalreporter.write_line(f"xla-isolate: {line}", yellow=stands_out)

    def _lines(self) -> Iterator[tuple[str, bool]]:
        if self._on_a_tpu:
            yield "--xla-predict does nothing on a real TPU", False
            return
        for name in self._names if self._has_isolated else ():
            keys = [key for key in CLASSES if key[0] == name]
            for key in filter(self._tests.__contains__, keys):
                tests, found = self._tests[key], _listed(self._checked[key]) or "nothing to check"
                yield (
                    f"predicted {name} in {tests} {key[1]} test{'s' * (tests > 1)}: {found}",
                    False,
                )
                if unchecked := _listed(self._unchecked[key]):
                    yield f"could not predict {name} for {unchecked}", True
            if not any(map(self._tests.__contains__, keys)):
                frameworks = " or ".join(framework for _, framework in keys)
                yield f"predicted no {name}: no test that finished had imported {frameworks}", True
        if self._has_isolated and self._left_out:
            yield f"predicted nothing for tests that are not isolated: {self._left_out}", True


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{noun} ({count:,})" for noun, count in counts.most_common() if count)
