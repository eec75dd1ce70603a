"""A test's process: takes the place of pytest's reporters, and sends what they would be told."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable
from os import getpid
from typing import Any

import pytest

from .._compat import (
    applicable_xfail,
    crash_of,
    is_strict_xpass,
    junit_replaced,
    mute,
    subtest_label,
    traceback_text,
)
from .._config import state
from .._diagnostics.known_errors import is_secondary
from .._errors import CollectiveError, ProcessCrashed, ProcessHung
from .._model import events
from .._other_plugins import errors, homes
from .._process import wire
from .._process.traces import Traces
from .teardown import SharedTeardown

_REPORTING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
)


class Stop(pytest.fail.Exception):  # type: ignore[name-defined,misc]
    """Raised in the test when the pytest process wants it to tear down and leave."""


def _is_followed_at_once(event: events.Sent) -> bool:
    """Whether another event follows this one, with none of the test's code in between."""
    if isinstance(event, events.Report):
        return event.status == "passed" and event.subtest is None
    return isinstance(event, events.Gathered | events.Used)


class EventReporter:
    """A plugin that sends reports, and this process's other events, to the pytest process."""

    def __init__(self, config: pytest.Config, teardown: SharedTeardown) -> None:
        self._config = config
        self._teardown = teardown
        self._channel: wire.Channel | None = None
        self._pid = 0
        self.at_the_prompt = False
        self.has_failed = False  # the present test, even if as expected
        self.failed_reports = 0  # of the present test
        self.failed_rank: Callable[[], int | None] = lambda: None
        self._stopped_in: str | None = None
        self._shared_error_in: str | None = None
        self._in_place_of_a_traceback: str | None = None
        # The logging plugin only labels live logs with the phase.
        keep = {id(config.pluginmanager.get_plugin("logging-plugin"))}
        if state.HAS_THE_PLUGINS in config.stash:
            plugins = config.pluginmanager.get_plugins()
            keep |= {id(plugin) for plugin in plugins if homes.goes_with_the_tests(config, plugin)}
            keep.add(id(config.pluginmanager.get_plugin("session")))  # which counts failures
        for hook in _REPORTING_HOOKS:
            mute(config, hook, lambda plugin: id(plugin) not in keep)
        config.pluginmanager.register(self, "xla-isolate-reporter")

    def connect(self, channel: wire.Channel, traces: Traces) -> None:
        self._channel, self.traces, self._pid = channel, traces, getpid()

    def tell_no_plugin(self) -> None:
        """Keep all later reports from other plugins, which may write down each result at once."""
        for hook in _REPORTING_HOOKS:
            mute(self._config, hook, lambda plugin: plugin is not self)

    def is_a_copy(self) -> bool:
        """Whether this is a fork that the test made. Only the original speaks for the test."""
        return getpid() != self._pid

    def send(self, event: events.Sent) -> None:
        if self._channel is None or self.is_a_copy():
            return
        if isinstance(event, events.Phase):
            self.at_the_prompt = False
        elif isinstance(event, events.Debugging):
            self.at_the_prompt = event.at_the_prompt
        if _is_followed_at_once(event):
            self._channel.send_with_the_next(event)
            return
        try:
            self._channel.send(event)
        except OSError as error:
            with contextlib.suppress(OSError), open(self.traces.stderr, "a") as stderr:
                stderr.write(f"xla-isolate: the descriptor for reports was closed: {error}\n")
            os._exit(os.EX_IOERR)

    def as_junit(self, family: str) -> contextlib.AbstractContextManager[None]:
        return junit_replaced(self._config, _Junit(self, family))

    def begin(self, item: pytest.Item) -> None:
        self.has_failed, self.failed_reports = False, 0
        # Sent as they are recorded, because a crash loses the report that would carry them.
        item.user_properties = _Properties(self, item.user_properties)
        self.expectations(item)

    def expectations(self, item: pytest.Item) -> None:
        try:
            xfail = applicable_xfail(item)
        except (Exception, pytest.fail.Exception):
            return  # pytest reports the broken condition itself
        if xfail and not self._config.option.runxfail:
            named = xfail.raises if isinstance(xfail.raises, tuple) else (xfail.raises,)
            reason, strict = wire.text(xfail.reason), bool(xfail.strict)
            self.send(events.Expects(reason, strict, ProcessCrashed in named, ProcessHung in named))

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        error = call.excinfo.value if call.excinfo else None
        self._stopped_in = call.when if isinstance(error, Stop) else None
        says_where = isinstance(error, CollectiveError) and error.says_where
        self._in_place_of_a_traceback = str(error).partition("\n")[2] if says_where else None
        self._shared_error_in = None
        if error is not None and call.when != "collect":
            classes, message = errors.classes_of(type(error)), wire.text(error)
            secondary, rank = is_secondary(classes, message), self.failed_rank()
            shared = self._teardown.is_to_blame(call.when, error)
            self._shared_error_in = call.when if shared else None
            whole = errors.dump(error) if hasattr(item, "execution_count") else b""
            self.send(events.Raised(call.when, classes, message, rank, secondary, whole, shared))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        config = self._config
        if report.when == self._shared_error_in and vars(report).pop("wasxfail", None) is not None:
            report.outcome = "failed"
        # This is where pytest fails a test for its failed subtests.
        config.hook.pytest_report_teststatus(report=report, config=config)
        try:
            data = config.hook.pytest_report_to_serializable(config=config, report=report)
        except Exception:
            report.longrepr = wire.text(report.longrepr)
            data = config.hook.pytest_report_to_serializable(config=config, report=report)
        data, status = wire.plain(data), self._status(report)
        self.has_failed |= status in ("failed", "xfailed")
        self.failed_reports += report.failed and status != "xfailed"
        text = traceback_text(report) if report.failed else ""
        path, line, message = crash_of(data, wire.text(text))
        if report.failed and self._in_place_of_a_traceback:
            path, line, text = self._in_place_of_a_traceback, 0, self._in_place_of_a_traceback
        event = events.Report(
            when=report.when,
            status=status,
            subtest=subtest_label(report, data),
            message=data["wasxfail"] if status == "xfailed" else message,
            location=(path, line),
            text=wire.text(text),
            sections=tuple(data.pop("sections")),
            data=data,
        )
        self.send(event)

    def _status(self, report: pytest.TestReport) -> events.Status:
        if report.when == self._stopped_in:
            return "stopped"
        if report.passed:
            return "passed"
        if hasattr(report, "wasxfail"):  # pytest counts no failure then, even one that a hook made
            return "xfailed"
        if report.skipped:
            return "skipped"
        return "xpassed" if is_strict_xpass(report) else "failed"

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        self.send(warned(warning_message))


def warned(warning: warnings.WarningMessage) -> events.Warned:
    classes, text = errors.classes_of(warning.category), wire.text(warning.message)
    return events.Warned(classes, text, wire.text(warning.filename), int(warning.lineno or 0))


class _Properties(list[tuple[str, object]]):
    """An item's ``user_properties``, which sends each as it is recorded."""

    def __init__(self, reporter: EventReporter, initial: Iterable[tuple[str, object]]) -> None:
        super().__init__(initial)
        self._reporter = reporter

    def append(self, pair: tuple[str, object]) -> None:
        super().append(pair)
        self._reporter.send(events.Recorded("property", wire.text(pair[0]), wire.plain(pair[1])))


class _Junit:
    """The part of pytest's junit writer that its fixtures use."""

    def __init__(self, reporter: EventReporter, family: str) -> None:
        self._reporter = reporter
        self.family = family

    def add_global_property(self, name: str, value: object) -> None:
        self._reporter.send(events.Recorded("suite", wire.text(name), wire.text(value)))

    def node_reporter(self, _: Any) -> "_Junit":
        return self

    def add_attribute(self, name: str, value: object) -> None:
        self._reporter.send(events.Recorded("attribute", wire.text(name), wire.text(value)))
