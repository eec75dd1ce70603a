"""The pytest process: all that is known of one attempt at a test."""

from collections.abc import Sequence
from dataclasses import dataclass

import pytest

from .. import _events
from .._compat import load_report
from .causes import Broken, Died, Failed, Hung
from .evidence import Evidence
from .ranks import Names
from .verdict import Verdict

Section = tuple[str, str]  # a title and a text


@dataclass(frozen=True)
class Attempt:
    item: pytest.Item
    log: _events.Log
    verdict: Verdict
    evidence: Sequence[Evidence]  # by process
    names: Names
    began: float  # by the wall clock
    notes: Sequence[str] = ()  # for the summary
    earlier: int = 0  # tests that ran in the same processes before it
    kept: str | None = None  # the directory with its whole output

    @property
    def processes(self) -> range:
        return range(len(self.evidence))

    @property
    def full_trace(self) -> bool:
        return bool(self.item.config.getoption("fulltrace", False))

    @property
    def may_be_an_earlier_tests_doing(self) -> bool:
        """Wider fixtures and exit handlers run with the last test of a process."""
        return self.earlier > 0 and any(
            (
                isinstance(cause, Died | Hung | Broken)
                and cause.phase in ("start", "teardown", "exit")
            )
            or (isinstance(cause, Failed) and cause.report.when == "teardown")
            for _, cause in self.verdict.causes
        )

    def sent(self, process: int) -> list[_events.Report]:
        return [e for index, e in self.log if index == process and isinstance(e, _events.Report)]

    def load(self, sent: _events.Report) -> pytest.TestReport:
        # A new interpreter may know the test by another id, as it is given other paths.
        return load_report(self.item.config, sent.data | {"nodeid": self.item.nodeid})

    def reported_sections(self, process: int, when: str | None) -> list[Section]:
        """Up to the end of a phase. Each report repeats its predecessors' sections."""
        sections = []
        for report in self.sent(process):
            if not report.subtest:
                sections = report.data["sections"]
                if report.when == when:
                    break
        return list(sections)

    def sections(self, process: int, when: str | None) -> list[Section]:
        """Those, and for teardown also what was written after the last report."""
        sections, left = self.reported_sections(process, when), self.evidence[process]
        rest = {"stdout": left.stdout, "stderr": left.stderr} if when == "teardown" else {}
        return sections + [
            (f"Captured {name} teardown", text) for name, text in rest.items() if text
        ]

    def streams(self, process: int) -> list[Section]:
        """All of a process's output, stream by stream."""
        streams: dict[str, str] = {}
        for title, text in self.sections(process, "teardown"):
            stream = title.rpartition(" ")[0] or title
            streams[stream] = streams.get(stream, "") + (
                text if text.endswith("\n") else text + "\n"
            )
        return list(streams.items())

    def by_rank(self, sections: list[list[Section]]) -> list[Section]:
        """Label each process's sections, the first cause's first. Equal ones are given once."""
        if len(sections) == 1:
            return sections[0]
        writers: dict[Section, list[int]] = {}
        for index in dict.fromkeys([*(index for index, _ in self.verdict.causes), *self.processes]):
            for section in sections[index]:
                writers.setdefault(section, []).append(index)
        return [(title + self.names.suffix(who), text) for (title, text), who in writers.items()]
