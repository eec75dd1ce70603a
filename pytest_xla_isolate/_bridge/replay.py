"""The pytest process: does here what a test did to the run from its own process."""

import contextlib
import sys
import warnings
from collections.abc import Sequence

import pytest

from .._compat import failure_repr, has_fixtures_up, junit_case, junit_writer, tear_down
from .._config import state
from .._model import events
from .._model.attempt import Attempt
from .._other_plugins.errors import stand_in
from .._process import wire


def replay(item: pytest.Item, attempt: Attempt) -> None:
    """Repeat a test's warnings, junit entries, failures without a report, and requests to stop."""
    replay_warnings(item, attempt)
    junit = junit_writer(item.config)
    for _, event in attempt.log:
        match event:
            case events.Recorded("attribute", name, value):
                junit_case(item.config, item).add_attribute(name, value)
            # A session fixture records it again in each process.
            case events.Recorded("suite", name, value):
                if (name, value) not in junit.global_properties:
                    junit.add_global_property(name, value)
            case events.EndsRun("shouldfail" | "shouldstop" as how, reason):
                setattr(item.session, how, reason)
            # Otherwise that count is among the data that plugins have gathered.
            case events.CountedFailures(n) if item.config.stash[state.OPTIONS].isolate == "shared":
                item.session.testsfailed += n


def exit_if_asked(log: events.Log) -> None:
    for _, event in log:
        if isinstance(event, events.EndsRun) and event.how == "exit":
            pytest.exit(event.reason, event.returncode or None)  # never 0: the test has failed


def replay_warnings(node: pytest.Item | pytest.Collector, attempt: Attempt) -> None:
    warn_of_leftovers(node, attempt.leftovers)
    warned: dict[events.Warned, int] = {}
    for index, event in attempt.log:
        # What every rank warns of is said once.
        if isinstance(event, events.Warned) and warned.setdefault(event, index) == index:
            _warn(node, _warning(node.config, event), event.filename, event.lineno)


def _warning(config: pytest.Config, event: events.Warned) -> BaseException:
    (module, name), *_ = event.classes
    if module in sys.modules or not state.is_an_xdist_worker(config):
        return stand_in(event.classes, event.message)
    # xdist's controller would import the module of its class.
    known = tuple(named for named in event.classes if named[0] in sys.modules)
    return stand_in(known, f"{name}: {event.message}")


def warn_of_leftovers(
    node: pytest.Item | pytest.Collector, leftovers: Sequence[tuple[int, str]]
) -> None:
    if leftovers:
        who, line = ("test", node.location[1]) if isinstance(node, pytest.Item) else ("import", 0)
        listed = "".join(f"\n  pid {pid}: {command[:200]}" for pid, command in leftovers[:10])
        message = wire.text(f"the {who} left processes behind, which were killed:{listed}")
        _warn(node, pytest.PytestWarning(message), str(node.path), (line or 0) + 1)


def _warn(
    node: pytest.Item | pytest.Collector, warning: BaseException, filename: str, lineno: int
) -> None:
    # Not warnings.warn: the filters have been applied, and "error" would raise outside the test.
    assert isinstance(warning, Warning)
    message = warnings.WarningMessage(warning, type(warning), filename, lineno)
    when, nodeid = ("runtest", node.nodeid) if isinstance(node, pytest.Item) else ("collect", "")
    node.ihook.pytest_warning_recorded.call_historic(
        kwargs={"warning_message": message, "nodeid": nodeid, "when": when, "location": None}
    )


def tear_down_here(
    item: pytest.Item, nextitem: pytest.Item | None, teardown: pytest.TestReport
) -> None:
    """Finalize the fixtures that in-process tests left up, and that ``nextitem`` cannot use."""
    if not has_fixtures_up(item.session):
        return
    capture = item.config.pluginmanager.get_plugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
        call = pytest.CallInfo.from_call(
            lambda: tear_down(item.session, nextitem),
            "teardown",
            reraise=(pytest.exit.Exception, KeyboardInterrupt),
        )
    own = pytest.TestReport.from_item_and_call(item, call)
    teardown.sections += own.sections
    if own.failed and teardown.failed:
        both = f"{teardown.longreprtext}\n\nAnd in the pytest process:\n\n{own.longreprtext}"
        teardown.longrepr = failure_repr(item, both)
    elif own.failed:
        teardown.outcome, teardown.longrepr = "failed", own.longrepr
