"""The pytest process, or xdist's controller: what is said and checked once, at the end.

It learns everything from reports, which are all that a controller sees.
"""

from collections import Counter
from collections.abc import Generator, Iterable
from typing import Any

import pytest

from .._devices import hosts
from .._fixtures import ISOLATED_HERE
from .._options import OPTIONS
from .facts import Facts, facts_on
from .rules import refuse_host, skip_is_allowed

_LISTED = 10  # without -v
_RUN = "xla-isolate::run"


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._hangs = 0
        self._ran: set[str] = set()
        self._hosts: dict[str, None] = {}
        self._notes: dict[str, None] = {}
        self._remarkable: dict[str, Facts] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if (facts := facts_on(report)) is None:
            return
        self._notes.update(dict.fromkeys(facts.notes))
        if facts.host:
            self._hosts[facts.host] = None
        self._count_hang(facts)
        # Only a test's last attempt counts.
        self._ran.discard(report.nodeid)
        self._remarkable.pop(report.nodeid, None)
        if facts.ran:
            self._ran.add(report.nodeid)
        if facts.idle or facts.doubt or facts.skip is not None or facts.lost_module is not None:
            self._remarkable[report.nodeid] = facts

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def _count_hang(self, facts: Facts) -> None:
        self._hangs += facts.hung
        if facts.hung and 0 < (most := self._config.stash[OPTIONS].max_hangs) <= self._hangs:
            self._session.shouldfail = reason = f"stopping after {most} timeouts (--xla-max-hangs)"
            if controller := self._config.pluginmanager.get_plugin("dsession"):
                controller.shouldstop = reason

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        config = self._config
        elsewhere = ISOLATED_HERE in config.stash or hasattr(config, "workerinput")
        if (
            not elsewhere
            and not config.option.collectonly
            and (problems := self._problems(session))
        ):
            fail_the_run(session, "\n".join(problems))
        return result

    def _problems(self, session: pytest.Session) -> list[str]:
        options, ran = self._config.stash[OPTIONS], len(self._ran)
        why = " (--xla-isolate=off isolates none)" if options.isolate == "off" else ""
        problems = [
            f"{name} was skipped with its isolated tests, which --xla-strict forbids: {reason}"
            for name, facts in self._remarkable.items()
            if (reason := facts.lost_module) is not None and not skip_is_allowed(reason, options)
        ]
        if ran < options.min_tests:
            problems.append(f"--xla-min-tests={options.min_tests}, but {_count(ran)} ran{why}")
        if not session.testsfailed:  # or the failed tests say it already
            if options.require and (refusal := refuse_host(hosts.host(), options)):
                problems.append(refusal)
            elif not ran and (options.strict or options.require):
                option = "--xla-strict" if options.strict else "--xla-require"
                problems.append(f"no isolated test ran{why}, which {option} forbids")
        return problems

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        def write(heading: str, entries: Iterable[str] = (), **colour: bool) -> None:
            lines = list(entries)
            shown = lines if self._config.option.verbose > 0 else lines[:_LISTED]
            terminalreporter.write_line(f"xla-isolate: {heading}", **colour)
            for line in shown:
                terminalreporter.write_line(f"  {line}")
            if more := len(lines) - len(shown):
                terminalreporter.write_line(f"  ... and {more} more; -v lists them")

        if self._hosts:
            write(f"{_count(len(self._ran))} ran on {' and '.join(self._hosts)}")
        each = sorted(self._remarkable.items())
        if skips := Counter(facts.skip for _, facts in each if facts.skip is not None):
            reasons = (f"{count}: {reason}" for reason, count in skips.most_common())
            write(f"{skips.total()} skipped", reasons, yellow=True)
        lists = {
            "skipped at collection": [
                f"{name}: {facts.lost_module}"
                for name, facts in each
                if facts.lost_module is not None
            ],
            "never used the device": [name for name, facts in each if facts.idle],
            "not proved to have run": [
                f"{name}: {facts.doubt}" for name, facts in each if facts.doubt
            ],
        }
        for heading, entries in lists.items():
            if entries:
                write(f"{len(entries)} {heading}", entries, yellow=True)
        for note in self._notes:
            write(note, yellow=True)


def _count(tests: int) -> str:
    return f"{tests} isolated test{'s' * (tests != 1)}"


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
