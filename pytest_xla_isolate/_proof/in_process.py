"""The pytest process, under ``--xla-strict``: the proof of entry for tests that run here."""

from collections.abc import Generator

import pytest

from .._compat import failure_repr
from .._errors import NEVER_RAN
from .._report.facts import Facts
from .witness import Witness

_WITNESS = pytest.StashKey[Witness]()


class InProcessProof:
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        witness = Witness(item)
        try:
            with witness.watching():
                return (yield)
        finally:
            item.stash[_WITNESS] = witness  # only now: a subtest's report must not find it

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (witness := item.stash.get(_WITNESS, None)) is None:
            return report
        del item.stash[_WITNESS]
        if report.passed and witness.applies and not witness.entered:
            if witness.doubt:
                Facts(isolated=False, doubt=witness.doubt).attach(report)
            else:
                vars(report).pop("wasxfail", None)
                report.outcome, report.longrepr = "failed", failure_repr(item, NEVER_RAN)
        return report
