"""The pytest process: all that the controller knows of the run that it works for."""

import itertools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from .._diagnostics.report import Style
from .._fork_safety import ForkSafety
from .._model.attempt import Course
from .._model.baseline import Baseline
from .._model.job import Boot, Source
from .._model.settings import Options
from .._process.fork_server import Work
from .._process.line_coverage import Measurement
from .._process.loop import Loop
from .debug_log import DebugLog

_SCRATCH_VARIABLE = "XLA_ISOLATE_SCRATCH_DIR"


def _home_of_scratch() -> str:
    """A directory outside the tests' own temporary one, which they are free to empty."""
    if given := os.environ.get(_SCRATCH_VARIABLE):
        os.makedirs(given, exist_ok=True)
        return os.path.abspath(given)
    theirs = Path(tempfile.gettempdir()).resolve()
    for directory in ("/tmp", "/var/tmp"):
        if os.access(directory, os.W_OK) and not Path(directory).resolve().is_relative_to(theirs):
            return directory
    return tempfile.gettempdir()


class Directories:
    """Where the run's processes keep their files. Each is made when it is first needed."""

    def __init__(
        self, basetemp: Callable[[], Path | None], measurement: Measurement | None = None
    ) -> None:
        self._basetemp = basetemp
        self._measurement = measurement
        self._scratch = ""
        self._serials = itertools.count()

    def scratch(self) -> str:
        """Our private directory. It is removed at the end of the run, even after a kill."""
        if not self._scratch:
            self._scratch = tempfile.mkdtemp(prefix="xla-isolate-", dir=_home_of_scratch())
        os.makedirs(self._scratch, 0o700, exist_ok=True)  # a test may have removed it even there
        return self._scratch

    def temporary(self, name: str = "") -> str | None:
        """A path in pytest's base temporary directory, which outlasts the run. New by default."""
        base = self._basetemp()
        return f"{base}/xla-{name or next(self._serials)}" if base else None

    def close(self) -> None:
        if not self._scratch:
            return
        try:
            if self._measurement:
                self._measurement.gather(self._scratch)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)


@dataclass(frozen=True)
class Context:
    """The run, as the bridge describes it."""

    options: Options
    directories: Directories
    fork_safety: ForkSafety
    # Called in a fork of this process, for ranks or not. Its result is called in each server.
    become_a_layer: Callable[[bool], Callable[[], Work]]
    boot: Boot  # what a new interpreter needs to reach the state of such a fork
    environment: dict[str, str]  # of such an interpreter: ours, before any test module's import
    imported: Callable[[], Source]  # what this process has, once it has collected
    start_up_time: Callable[[], float]  # seconds beyond a test's deadline, for the steps before it
    notify: Callable[[str], None]  # tells the user at once
    notify_on_a_terminal: Callable[[str], None]
    terminal: tuple[int, ...] = (0, 1, 2)  # where uncaptured input and output go
    streams: tuple[int, ...] = ()  # those, and the files that capture them
    style: Style = Style()  # noqa: RUF009
    baseline: Baseline = Baseline()  # noqa: RUF009
    junit_family: str | None = None
    setup_only: bool = False
    stops_at_failures: bool = False  # as with -x
    log: DebugLog = field(default_factory=DebugLog)
    record: Callable[[Course], None] | None = None  # for --xla-trace
    loop: Loop = field(default_factory=Loop)
    interrupted: threading.Event = field(default_factory=threading.Event)  # by Ctrl-C
