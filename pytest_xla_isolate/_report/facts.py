"""The pytest process: what the summary needs to know of one test. It travels on a report."""

from collections.abc import Sequence
from typing import NamedTuple

import pytest

_ATTRIBUTE = "xla_isolate"


class Facts(NamedTuple):
    isolated: bool = True
    host: str = ""
    ran: bool = False
    skip: str | None = None
    hung: bool = False
    idle: bool = False  # it passed without using the device
    doubt: str | None = None  # why its entry could not be proved
    lost_module: str | None = None  # why a module with isolated tests was skipped
    notes: Sequence[str] = ()

    def attach(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        setattr(report, _ATTRIBUTE, self._asdict())  # a dict, so that xdist can send it


def facts_on(report: pytest.TestReport | pytest.CollectReport) -> Facts | None:
    fields = getattr(report, _ATTRIBUTE, None)
    return Facts(**fields) if fields else None
