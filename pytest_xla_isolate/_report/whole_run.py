"""The pytest process, or xdist's controller: holds the run as a whole to its options."""

from collections.abc import Generator
from typing import Any

import pytest

from .. import _role
from .._devices import discovery
from .._settings.options import OPTIONS
from . import summary
from .facts import facts_on
from .rules import refuse_host, skip_is_allowed
from .tally import Tally

_RUN = "xla-isolate::run"


class WholeRun:
    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._options = session.config.stash[OPTIONS]
        self._tally = Tally()

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if (facts := facts_on(report)) is None:
            return
        self._tally.add(report.nodeid, facts)
        if facts.hung and 0 < (most := self._options.max_hangs) <= self._tally.hangs:
            self._session.shouldfail = reason = f"stopping after {most} timeouts (--xla-max-hangs)"
            if controller := self._session.config.pluginmanager.get_plugin("dsession"):
                controller.shouldstop = reason

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        config = session.config
        sees_all = not (_role.is_a_test_process(config) or _role.is_an_xdist_worker(config))
        if sees_all and not config.option.collectonly and (problems := self._problems()):
            fail_the_run(session, "\n".join(problems))
        return result

    def _problems(self) -> list[str]:
        options, tally = self._options, self._tally
        why = " (--xla-isolate=off isolates none)" if options.isolate == "off" else ""
        problems = [
            f"{name} was skipped with its isolated tests, which --xla-strict forbids: {reason}"
            for name, facts in tally.remarkable.items()
            if (reason := facts.lost_module) is not None and not skip_is_allowed(reason, options)
        ]
        if tally.ran < options.min_tests:
            problems.append(f"--xla-min-tests={options.min_tests}, but {tally.describe_ran()}{why}")
        if not self._session.testsfailed:  # or the failed tests say it already
            if options.require and (refusal := refuse_host(discovery.host(), options)):
                problems.append(refusal)
            elif not tally.ran and (options.strict or options.require):
                option = "--xla-strict" if options.strict else "--xla-require"
                problems.append(f"no isolated test ran{why}, which {option} forbids")
        return problems

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        lines = list(summary.lines(self._tally, config.option.verbose > 0))
        if lines and self._session.testsfailed:
            terminalreporter.write_line("")  # or they read as the last failure's output
        for line, stands_out in lines:
            terminalreporter.write_line(line, yellow=stands_out)


def fail_the_run(session: pytest.Session, text: str) -> None:
    """As a failed test, so that the exit code, the terminal and junit XML all show it."""
    hook, location = session.config.hook, ("xla-isolate", None, "the run")
    session.testscollected += 1
    hook.pytest_runtest_logstart(nodeid=_RUN, location=location)
    for report in (
        pytest.TestReport(_RUN, location, {}, "passed", None, "setup"),
        pytest.TestReport(_RUN, location, {}, "failed", text, "call"),
        pytest.TestReport(_RUN, location, {}, "passed", None, "teardown"),
    ):
        hook.pytest_runtest_logreport(report=report)
    hook.pytest_runtest_logfinish(nodeid=_RUN, location=location)
