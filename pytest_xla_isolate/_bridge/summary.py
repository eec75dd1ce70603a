"""The pytest process, or xdist's controller: the run as a whole, and our part of its summary.

It learns everything from reports, which are all that a controller sees.
"""

import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from .._config import state
from .._devices import discovery
from .._model.facts import Facts
from .._other_plugins import snapshots

if TYPE_CHECKING:
    from .costs import RunCosts

_CUT_SHORT = (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
_RUN = "xla-isolate::run"
_FACTS = "xla_isolate"  # an attribute of a report
_OURS = "xla_own_failure"  # an attribute of a failed report
_LISTED = 10  # without -v
_AGAIN_AND_AGAIN = 3
_WORTH_A_CACHE = 10, 0.25  # seconds of compiling, and their share of the tests' time
BISECTED = 5  # failures
_FROM_A_WORKER = "xla-isolate::bisected"
_OVERRULED = (
    "xla-isolate: a hook chose exit code 0, but it is 1: {} failed in a way that"
    " pytest_runtest_makereport does not see."
)
_Report = TypeVar("_Report", pytest.TestReport, pytest.CollectReport)
_BISECTIONS = pytest.StashKey[list[tuple[float, list[str]]]]()


def attach(facts: Facts, report: pytest.TestReport | pytest.CollectReport) -> None:
    setattr(report, _FACTS, facts._asdict())  # a dict, so that xdist can send it


def as_our_own(report: _Report) -> _Report:
    """Note a failure that pytest did not make, and that ``pytest_runtest_makereport`` never saw."""
    setattr(report, _OURS, True)
    return report


def say(config: pytest.Config, text: str) -> None:
    """Tell the user at once, and not in a test's report."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal is None or state.is_an_xdist_worker(config):
        print(f"\nxla-isolate: {text}", file=sys.stderr, flush=True)  # a worker has only stderr
    else:
        terminal.write_line(f"xla-isolate: {text}", yellow=True)
        terminal.flush()


def add_bisected(config: pytest.Config, failed_at: float, lines: list[str]) -> None:
    """Keep what ``--xla-bisect`` has found for one test, for the summary."""
    if state.is_an_xdist_worker(config):
        vars(config)["workeroutput"].setdefault(_FROM_A_WORKER, []).append((failed_at, lines))
    else:
        config.stash.setdefault(_BISECTIONS, []).append((failed_at, lines))


class Tally:
    """The facts of all tests so far."""

    def __init__(self) -> None:
        self.hangs = 0
        self.incomplete = False
        self.hosts: dict[str, None] = {}
        self.notes: dict[str, None] = {}
        self.remarkable: dict[str, Facts] = {}
        self.slow_fixtures: dict[str, list[float]] = {}
        self._ran: set[str] = set()

    def add(self, nodeid: str, facts: Facts) -> None:
        self.hangs += facts.hung
        self.incomplete |= facts.incomplete
        self.notes.update(dict.fromkeys(facts.notes))
        for name, seconds in facts.slow_fixtures:
            self.slow_fixtures.setdefault(name, []).append(seconds)
        if facts.host:
            self.hosts[facts.host] = None
        # Only a test's last attempt counts.
        self._ran.discard(nodeid)
        self.remarkable.pop(nodeid, None)
        if facts.ran:
            self._ran.add(nodeid)
        skipped = facts.skip is not None or facts.lost_module is not None
        if skipped or facts.idle or facts.idle_body or facts.maybe_idle or facts.doubt:
            self.remarkable[nodeid] = facts

    @property
    def ran(self) -> int:
        return len(self._ran)

    def describe_ran(self) -> str:
        return f"{self.ran} isolated test{'s' * (self.ran != 1)} ran"


class WholeRun:
    """A plugin that holds the run to its options, and writes the summary."""

    def __init__(self, session: pytest.Session, costs: "RunCosts | None") -> None:
        self.checks: list[Callable[[], str | None]] = []  # more reasons to fail the run
        self._session = session
        self._of_workers: dict[str, None] = {}  # why xdist's workers have failed the run
        self._options = session.config.stash[state.OPTIONS]
        self._tally = Tally()
        self._costs = costs
        self._compiling = session.config.stash.setdefault(state.COMPILING, Counter())
        self._seconds = 0.0  # of all tests
        self._own_failure = ""  # the first such test

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if isinstance(report, pytest.CollectReport) and self._options.isolate == "imports":
            self._tally.incomplete |= report.failed  # its import may have crashed
        self._seconds += getattr(report, "duration", 0)
        if report.failed and hasattr(report, _OURS):
            self._own_failure = self._own_failure or report.nodeid
        if (fields := getattr(report, _FACTS, None)) is None:
            if self._costs and getattr(report, "when", None) == "teardown" and report.passed:
                self._costs.add_unisolated(report.nodeid)
            return
        facts = Facts(**fields)
        if not state.is_an_xdist_worker(self._session.config):
            delattr(report, _FACTS)  # pytest keeps every report
        self._tally.add(report.nodeid, facts)
        if self._costs:
            self._costs.add(report.nodeid, facts)
        for name, count in facts.compiling:
            self._compiling[name] += count
        if facts.hung and 0 < (most := self._options.max_hangs) <= self._tally.hangs:
            self._session.shouldfail = reason = f"stopping after {most} timeouts (--xla-max-hangs)"
            if controller := self._session.config.pluginmanager.get_plugin("dsession"):
                controller.shouldstop = reason

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._of_workers |= dict.fromkeys(getattr(node, "workeroutput", {}).get(_RUN, ()))
        # xdist calls this twice for a worker that was interrupted.
        for failed_at, lines in getattr(node, "workeroutput", {}).pop(_FROM_A_WORKER, ()):
            add_bisected(self._session.config, failed_at, lines)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if session.config.option.collectonly or not state.sees_the_whole_run(session.config):
            return (yield)
        try:
            result = yield
        finally:  # also after -x or Ctrl-C
            try:
                if self._costs:
                    self._costs.save()
            except (OSError, pytest.UsageError) as error:
                fail_the_run(session, f"the baseline could not be written: {error}")
        if problems := [*self._of_workers, *self._problems()]:
            fail_the_run(session, "\n".join(problems))
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Generator[None, object, object]:
        config = self._session.config
        is_cut_short = self._tally.incomplete or exitstatus in _CUT_SHORT
        if exitstatus == pytest.ExitCode.USAGE_ERROR:
            snapshots.keep_unused(config)
        elif is_cut_short and not state.is_an_xdist_worker(config):
            self._tally.notes |= dict.fromkeys(snapshots.keep_unused(config))
        return (yield)

    def exit_code(self, chosen: int) -> int:
        """The run's exit code. A hook that excuses the failures it knows may not know of ours."""
        config = self._session.config
        excuses_all = config.getoption("suppress_tests_failed_exit_code", False)
        if chosen or excuses_all or not (state.sees_the_whole_run(config) and self._own_failure):
            return chosen
        print(_OVERRULED.format(self._own_failure), file=sys.stderr)
        return pytest.ExitCode.TESTS_FAILED

    def _problems(self) -> list[str]:
        options, tally = self._options, self._tally
        why = " (--xla-isolate=off isolates none)" if options.isolate == "off" else ""
        problems = [
            f"{name} was skipped with its isolated tests, which --xla-strict forbids: {reason}"
            for name, facts in tally.remarkable.items()
            if (reason := facts.lost_module) is not None and not options.allows_skip(reason)
        ]
        problems += filter(None, (check() for check in self.checks))
        if tally.ran < options.min_tests:
            problems.append(f"--xla-min-tests={options.min_tests}, but {tally.describe_ran()}{why}")
        if not self._session.testsfailed:  # or the failed tests say it already
            if options.require and (refusal := options.refuse_host(discovery.host())):
                problems.append(refusal)
            elif not tally.ran and (options.strict or options.require):
                option = "--xla-strict" if options.strict else "--xla-require"
                problems.append(f"no isolated test ran{why}, which {option} forbids")
        return problems

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        lines = list(_lines(self._tally, self._costs, config.option.verbose > 0))
        (least, share), seconds = _WORTH_A_CACHE, self._compiling["milliseconds"] / 1000
        if not self._options.cache and seconds >= max(least, share * self._seconds):
            advice = "--xla-cache=DIR would save most of that in later runs"
            lines.append((f"xla-isolate: JAX compiled for {seconds:.0f} s. {advice}", False))
        if bisected := sorted(config.stash.get(_BISECTIONS, []))[:BISECTED]:
            lines.append((f"xla-isolate: {len(bisected)} bisected", True))
            lines += ((f"  {line}", False) for _, found in bisected for line in found)
        if lines and self._session.testsfailed:
            terminalreporter.write_line("")  # or they read as the last failure's output
        for line, stands_out in lines:
            terminalreporter.write_line(line, yellow=stands_out)


def fail_the_run(session: pytest.Session, text: str) -> None:
    """Report a failed test for the run itself, which the exit code and junit XML then show."""
    if state.is_an_xdist_worker(session.config):  # which may report only the test that it runs
        vars(session.config)["workeroutput"].setdefault(_RUN, []).append(text)
        return
    hook, location = session.config.hook, ("xla-isolate", None, "the run")
    session.testscollected += 1
    hook.pytest_runtest_logstart(nodeid=_RUN, location=location)
    for report in (
        pytest.TestReport(_RUN, location, {}, "passed", None, "setup"),
        as_our_own(pytest.TestReport(_RUN, location, {}, "failed", text, "call")),
        pytest.TestReport(_RUN, location, {}, "passed", None, "teardown"),
    ):
        hook.pytest_runtest_logreport(report=report)
    hook.pytest_runtest_logfinish(nodeid=_RUN, location=location)


def _lines(tally: Tally, costs: "RunCosts | None", verbose: bool) -> Iterator[tuple[str, bool]]:
    """The lines of our summary, each with whether it is to stand out."""
    if tally.hosts:
        yield f"xla-isolate: {tally.describe_ran()} on {' and '.join(tally.hosts)}", False
    for heading, entries in _lists(tally, costs):
        yield f"xla-isolate: {heading}", True
        shown = entries if verbose else entries[:_LISTED]
        yield from ((f"  {entry}", False) for entry in shown)
        if more := len(entries) - len(shown):
            yield f"  ... and {more} more; -v lists them", False
    yield from ((line, False) for line in (costs.lines() if costs else ()))
    yield from ((f"xla-isolate: {note}", True) for note in tally.notes)


def _lists(tally: Tally, costs: "RunCosts | None") -> Iterator[tuple[str, list[str]]]:
    remarkable = sorted(tally.remarkable.items())
    if skips := Counter(facts.skip for _, facts in remarkable if facts.skip is not None):
        yield f"{skips.total()} skipped", [f"{n}: {reason}" for reason, n in skips.most_common()]
    lists = {
        "skipped at collection": [
            f"{name}: {facts.lost_module}"
            for name, facts in remarkable
            if facts.lost_module is not None
        ],
        "never used the device (idle_ok=True allows that)": [
            name for name, facts in remarkable if facts.idle
        ],
        "used the device only in fixtures (idle_ok=True allows that)": [
            name for name, facts in remarkable if facts.idle_body
        ],
        "not proved to have used the device (idle_ok=True allows that)": [
            f"{name}: {facts.maybe_idle}" for name, facts in remarkable if facts.maybe_idle
        ],
        "slow, and built for each test (@xla_prefork builds a session fixture once)": [
            f"{name}: {len(times)} times, {sum(times):.0f} s in all"
            for name, times in tally.slow_fixtures.items()
            if len(times) >= _AGAIN_AND_AGAIN
        ],
        "not proved to have run": [
            f"{name}: {facts.doubt}" for name, facts in remarkable if facts.doubt
        ],
    }
    for heading, entries in [*lists.items(), *(costs.lists() if costs else ())]:
        if entries:
            yield f"{len(entries)} {heading}", entries
