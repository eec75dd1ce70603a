"""A test's process: takes the place of pytest's reporters, and sends what they would be told."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable
from os import getpid
from typing import Any

import pytest

from .. import _events
from .._compat import applicable_xfail, is_subtest, junit_replaced, mute
from .._errors import ProcessCrashed, ProcessHung
from .._process import wire
from .._process.traces import Traces

_REPORTING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
)


class Stop(pytest.fail.Exception):  # type: ignore[name-defined,misc]
    """Raised in the test when the pytest process wants it to tear down and leave."""


def _classes(cls: type) -> tuple[tuple[str, str], ...]:
    return tuple((wire.text(base.__module__), base.__name__) for base in cls.__mro__)


class Relay:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._channel: wire.Channel | None = None
        self._pid = 0
        self.failed_rank: Callable[[], int | None] = lambda: None
        self._stopped_in: str | None = None
        # The logging plugin only labels live logs with the phase.
        keep = config.pluginmanager.get_plugin("logging-plugin")
        for hook in _REPORTING_HOOKS:
            mute(config, hook, lambda plugin: plugin is not keep)
        config.pluginmanager.register(self, "xla-isolate-relay")

    def connect(self, channel: wire.Channel, traces: Traces) -> None:
        self._channel, self.traces, self._pid = channel, traces, getpid()

    def is_a_copy(self) -> bool:
        """Whether this is a fork that the test made. Only the original speaks for the test."""
        return getpid() != self._pid

    def send(self, event: _events.Sent) -> None:
        if self._channel is None or self.is_a_copy():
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
            names = tuple(ours.__name__ for ours in (ProcessCrashed, ProcessHung) if ours in named)
            self.send(_events.Expects(names, wire.text(xfail.reason), bool(xfail.strict)))

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        error = call.excinfo.value if call.excinfo else None
        self._stopped_in = call.when if isinstance(error, Stop) else None
        if error is not None:
            self.send(
                _events.Raised(
                    call.when, _classes(type(error)), wire.text(error), self.failed_rank()
                )
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        config = self._config
        # This is where pytest fails a test for its failed subtests.
        config.hook.pytest_report_teststatus(report=report, config=config)
        try:
            data = config.hook.pytest_report_to_serializable(config=config, report=report)
        except Exception:
            report.longrepr = wire.text(report.longrepr)
            data = config.hook.pytest_report_to_serializable(config=config, report=report)
        subtest = is_subtest(report)
        self.send(_events.Report(report.when, self._outcome(report), subtest, wire.plain(data)))

    def _outcome(self, report: pytest.TestReport) -> str:
        if report.when == self._stopped_in:
            return "stopped"
        if report.skipped and hasattr(report, "wasxfail"):
            return "xfailed"
        if report.failed and isinstance(report.longrepr, str):
            return "xpassed" if report.longrepr.startswith("[XPASS(strict)]") else "failed"
        return wire.text(report.outcome)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        self.send(
            _events.Warned(
                _classes(warning_message.category),
                wire.text(warning_message.message),
                wire.text(warning_message.filename),
                int(warning_message.lineno or 0),
            )
        )


class _Properties(list[tuple[str, object]]):
    def __init__(self, relay: Relay, initial: Iterable[tuple[str, object]]) -> None:
        super().__init__(initial)
        self._relay = relay

    def append(self, pair: tuple[str, object]) -> None:
        super().append(pair)
        self._relay.send(_events.Recorded("property", wire.text(pair[0]), wire.plain(pair[1])))


class _Junit:
    """The part of pytest's junit writer that its fixtures use."""

    def __init__(self, relay: Relay, family: str) -> None:
        self._relay = relay
        self.family = family

    def add_global_property(self, name: str, value: object) -> None:
        self._relay.send(_events.Recorded("suite", wire.text(name), wire.text(value)))

    def node_reporter(self, _: Any) -> "_Junit":
        return self

    def add_attribute(self, name: str, value: object) -> None:
        self._relay.send(_events.Recorded("attribute", wire.text(name), wire.text(value)))
