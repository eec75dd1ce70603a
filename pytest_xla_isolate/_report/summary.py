"""The pytest process, or xdist's controller: what is said once, at the end of the run.

It learns everything from reports, which are all that a controller sees.
"""

from typing import Any

import pytest

# The attribute of an isolated test's teardown report that holds our facts about it.
FACTS = "xla_isolate"


class Summary:
    def __init__(self) -> None:
        self._notes: dict[str, None] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if facts := getattr(report, FACTS, None):
            self._notes.update(dict.fromkeys(facts["notes"]))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for note in self._notes:
            terminalreporter.write_line(f"xla-isolate: {note}", yellow=True)
