"""A test's process: the errors of threads that outlive its last test.

Plain pytest finds them during a later test, or as its session ends. Here neither is to come, and
they would only be printed, to a file that nobody reads.
"""

import threading
import traceback
import warnings
from collections.abc import Callable

import pytest

from .._compat import filtering_warnings, uncollected_thread_errors
from .._model import events
from .._process import wire


def watch(item: pytest.Item, send: Callable[[events.Sent], None]) -> None:
    """Turn each later error of a thread into pytest's warning, under that test's filters."""

    def warn(name: str, error: BaseException | None) -> None:
        text = f"Exception in thread {name}\n\n{''.join(traceback.format_exception(error))}"
        try:
            with filtering_warnings(item):
                warnings.warn(pytest.PytestUnhandledThreadExceptionWarning(text), stacklevel=1)
        except Warning:
            send(events.Trouble(wire.text(f"a thread that outlived the test failed\n\n{text}")))

    def hook(failure: threading.ExceptHookArgs) -> None:
        warn(failure.thread.name if failure.thread else "<unknown>", failure.exc_value)

    if item.config.pluginmanager.has_plugin("threadexception"):
        threading.excepthook = hook
        for error in uncollected_thread_errors(item.config):
            warn("<unknown>", error)
