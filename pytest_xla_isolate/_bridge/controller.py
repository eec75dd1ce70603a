"""The pytest process: describes the run to the controller, of which it has one."""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import pytest

from .. import _frameworks
from .._compat import (
    capture_descriptors,
    debug_writer,
    get_basetemp,
    junit_writer,
    terminal_descriptors,
)
from .._config import state
from .._controller.context import Context, Directories
from .._controller.debug_log import DebugLog, variables_text
from .._controller.scheduler import Scheduler
from .._devices import discovery
from .._diagnostics.report import Style
from .._model import hosts
from .._model.baseline import Baseline
from .._model.job import Boot, Source
from .._process import wire
from .._process.fork_server import Work
from .._process.line_coverage import Measurement, do_not_warn
from .._worker.preload import installed_modules
from .._worker.steps import Worker
from . import summary

# A process may take twice as long as this one took to start and collect, and this much more.
_LEAST_START_UP, _MOST_START_UP = 5.0, 180.0
_SCHEDULER = pytest.StashKey[Scheduler]()


def scheduler_of(session: pytest.Session) -> Scheduler:
    """The session's scheduler, which is made when the first job needs it."""
    if _SCHEDULER not in session.stash:
        scheduler = session.stash[_SCHEDULER] = Scheduler(_context(session))
        session.config.add_cleanup(scheduler.close)
    return session.stash[_SCHEDULER]


def _context(session: pytest.Session) -> Context:
    config = session.config
    junit = junit_writer(config)
    pytest_cov = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    measurement = None if pytest_cov else Measurement.find()
    if pytest_cov:
        do_not_warn(pytest_cov.cov)  # as it does itself for xdist

    def notify_on_a_terminal(text: str) -> None:
        if os.isatty(2 if state.is_an_xdist_worker(config) else 1):
            summary.say(config, text)

    def become_a_layer(for_ranks: bool) -> Callable[[], Work]:
        return Worker.of_the_pytest_process(session, boot, for_ranks).prepare_a_server

    def start_up_time() -> float:
        seconds = _LEAST_START_UP + round(2 * config.stash.get(state.COLLECTED_IN, 0))
        return min(seconds, _MOST_START_UP)

    boot = _boot(config, measurement)
    trace: Any = config.pluginmanager.get_plugin("xla-isolate-trace")
    return Context(
        options=config.stash[state.OPTIONS],
        directories=Directories(functools.partial(get_basetemp, config), measurement),
        fork_safety=config.stash[state.FORK_SAFETY],
        become_a_layer=become_a_layer,
        boot=boot,
        environment=config.stash[state.ENVIRONMENT],
        imported=functools.cache(lambda: config.stash.get(state.IMPORTED, None) or _imported()),
        start_up_time=start_up_time,
        notify=functools.partial(summary.say, config),
        notify_on_a_terminal=notify_on_a_terminal,
        terminal=tuple(terminal_descriptors(config)),
        streams=(*terminal_descriptors(config), *capture_descriptors(config)),
        style=Style(
            root=config.invocation_params.dir,
            full_trace=bool(config.getoption("fulltrace", False)),
        ),
        baseline=config.stash.get(state.BASELINE, Baseline()),
        junit_family=junit and junit.family,
        setup_only=bool(config.getoption("setuponly", False)),
        stops_at_failures=bool(config.getoption("maxfail", 0)),
        log=_debug_log(config),
        record=trace and trace.add,
    )


def _debug_log(config: pytest.Config) -> DebugLog:
    if not (write := debug_writer(config, "xla-isolate")):
        return DebugLog()
    began = time.monotonic()
    log = DebugLog(
        lambda line: write(f"{time.monotonic() - began:.3f} {wire.text(line)}"), os.environ
    )
    options = config.stash[state.OPTIONS]
    given = {k: v for k, v in options._asdict().items() if v != options._field_defaults[k]}
    releases = ", ".join(framework.release() for framework in _frameworks.imported())
    log(f"the host is {discovery.host()}; options: {given}; imported: {releases or 'no framework'}")
    ours = (
        pair for pair in sorted(os.environ.items()) if pair[0].startswith(_frameworks.VARIABLES)
    )
    log(f"variables: {variables_text(ours)}")
    return log


def _imported() -> Source:
    framework = _frameworks.first_imported()
    return Source(framework, at_import=True, libraries=installed_modules())


def _boot(config: pytest.Config, measurement: Measurement | None) -> Boot:
    invocation, options = config.invocation_params, vars(config.option)
    return Boot(
        args=[os.fspath(argument) for argument in invocation.args],
        plugins=[plugin for plugin in invocation.plugins or () if isinstance(plugin, str)],
        argv=[str(argument) for argument in sys.argv],
        sys_path=[str(entry) for entry in sys.path],
        directory=str(invocation.dir),
        host=hosts.to_plain(discovery.host()),
        # Plugins such as pytest-randomly draw one when they start.
        seeds={k: v for k, v in options.items() if k.endswith("seed") and type(v) is int},
        workerinput=wire.plain(getattr(config, "workerinput", None)),
        coverage=measurement.settings if measurement else None,
    )
