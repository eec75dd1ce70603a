"""The pytest process, and each of xdist's: puts the spans of the run on their tracks."""

import contextlib
import itertools
import os
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import pytest

from .._config import state
from .._model.attempt import Course
from .._model.job import Goal
from .._model.secrets import Secrets
from .._model.settings import MAX_JOBS
from . import file, spans
from .spans import Span

# The numbers of tracks, in whose order they are shown. A job's processes follow its first.
_PYTEST, _PER_JOB = 1, 100
_BESIDE = _PER_JOB * (MAX_JOBS + 1)
_PROBLEM = "xla_trace_problem"  # a key of xdist's workerinput
_ORIGINALS = time.monotonic, os.getpid  # taken before a test can patch them


class Trace:
    """The plugin that writes the trace. A failure to write changes no verdict."""

    def __init__(self, config: pytest.Config, path: str) -> None:
        """Raises UsageError if the file cannot be started."""
        self._path = path
        self._pid = os.getpid()
        self._secrets = Secrets(os.environ.items())
        self._named: set[int] = set()
        self._lanes: list[float] = []  # when the last span in each ended
        self._problem: str | None = getattr(config, "workerinput", {}).get(_PROBLEM)
        self._descriptor: int | None = None
        try:
            if not state.is_an_xdist_worker(config):
                self._descriptor = file.begin(path)
                config.add_cleanup(self._end)
        except file.InUse:  # as by the run whose test has started this one
            self._problem = "another run is writing that file"
        except OSError as error:
            raise pytest.UsageError(f"--xla-trace={path}: {error}") from None
        name = getattr(config, "workerinput", {}).get("workerid", "pytest")
        self._write([self._entry("M", "process_name", args={"name": name})])

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Keep xdist's workers out of a file that this process cannot write."""
        node.workerinput[_PROBLEM] = self._problem

    def add(self, course: Course) -> None:
        job = course.job
        secrets = self._secrets.and_those_of(job.settings.env)
        whole = Span(spans.title(course), course.marks[0][1], course.ended)
        about = {"outcome": course.verdict} if job.goal is Goal.TEST and course.verdict else {}
        if job.goal is Goal.TEST:
            first, name = _PER_JOB * (course.slot + 1), f"job {course.slot + 1}"
        else:  # several may be made for one job at once
            lane = self._lane_for(whole)
            first, name = _BESIDE + _PER_JOB * lane, f"other process {lane + 1}"
        entries: list[dict[str, object]] = []
        for process, ranks in enumerate(course.ranks or [()]):
            track = first + process
            entries += self._naming(track, f"{name}, rank {process}" if process else name)
            own = about | ({"ranks": ", ".join(map(str, ranks))} if ranks else {})
            entries += self._spans(track, [whole], secrets, own)
            entries += self._spans(track, spans.stages(course, process), secrets)
        self._write(entries)

    def _lane_for(self, span: Span) -> int:
        lanes = self._lanes
        lane = next(n for n in itertools.count() if n == len(lanes) or lanes[n] <= span.start)
        lanes[lane : lane + 1] = [span.end]
        return lane

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with self._here("collection"):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        with self._here(item.nodeid):
            return (yield)

    @contextlib.contextmanager
    def _here(self, name: str) -> Iterator[None]:
        """Record the block as a span of the pytest process. Forks record nothing."""
        monotonic, getpid = _ORIGINALS
        track, start = _PYTEST, monotonic()
        try:
            yield
        finally:
            if getpid() == self._pid:
                entries = self._spans(track, [Span(name, start, monotonic())], self._secrets)
                self._write([*self._naming(track, "pytest"), *entries])

    def _naming(self, track: int, name: str) -> list[dict[str, object]]:
        if track in self._named:
            return []
        self._named.add(track)
        return [self._entry("M", "thread_name", tid=track, args={"name": name})]

    def _spans(
        self, track: int, found: Iterable[Span], secrets: Secrets, about: object = None
    ) -> list[dict[str, object]]:
        entries = []
        for name, start, end in found:
            since, until = int(1e6 * start), int(1e6 * end)
            entry = self._entry("X", secrets.hide(name), tid=track, ts=since)
            entries.append(entry | {"dur": until - since} | ({"args": about} if about else {}))
        return entries

    def _entry(self, kind: str, name: str, **more: object) -> dict[str, object]:
        return {"ph": kind, "name": name, "pid": self._pid, **more}

    def _write(self, entries: list[dict[str, object]]) -> None:
        try:
            if self._problem is None:
                file.append(self._path, entries)
        except OSError as error:
            self._problem = str(error)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._problem:
            line = f"xla-isolate: the trace {self._path} could not be written: {self._problem}"
        else:
            line = f"xla-isolate: the trace is in {self._path}; Perfetto opens it"
        terminalreporter.write_line(line, yellow=bool(self._problem))

    def _end(self) -> None:
        if self._descriptor is not None and os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                file.end(self._path, self._descriptor)
