"""Runs a real pytest on a small suite, and reads its terminal output and its junit XML."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

# Only a broken run comes near this: it turns a hang into a failure.
PATIENCE = 480

# Collecting garbage among pytest's and torch's objects would take a good part of a small run.
HEADER = '''\
import atexit, ctypes, gc, os, signal, subprocess, sys, threading, time, unittest, warnings
from pathlib import Path
import pytest; os.getsid(0) == os.getpid() and gc.freeze()  # only in the pytest process
from pytest_xla_isolate import *

def note(topic, *words):
    with open(Path(os.environ["SUITE"], topic + ".txt"), "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

def await_note(topic, count=1):
    path = Path(os.environ["SUITE"], topic + ".txt")
    while not path.exists() or path.read_text().count("\\n") < count:
        time.sleep(0.01)

def segfault():
    ctypes.string_at(0)

def hang():
    threading.Event().wait()

def wait_for_a_peer():
    """Its stack ends where that of a rank does which waits in torch.distributed."""
    exec(compile("time.sleep(999)", "/lib/torch/distributed/c10d.py", "exec"))

def hang_in_c():
    """Holds the GIL, and no signal handler gets to run."""
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)

'''

TORCH_XLA = """\
gc.disable()
import torch, torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
os.getsid(0) == os.getpid() and gc.freeze(); gc.enable()

"""


def slow(*values):
    """A case that repeats another in a slower mode, and runs only with ``--slow``."""
    return pytest.param(*values, marks=pytest.mark.slow)


def until(condition, what):
    limit = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < limit, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


class Run:
    def __init__(self, suite, args, env, **popen):
        stem = suite.path / f"run{next(suite.serials)}"
        self.log, self._xml = stem.with_suffix(".log"), stem.with_suffix(".xml")
        command = [*suite.prefix, sys.executable, "-m", "pytest", f"--junitxml={self._xml}", *args]
        with self.log.open("wb") as log:
            defaults = {
                "stdin": subprocess.DEVNULL,
                "stdout": log,
                "stderr": log,
                "cwd": suite.path,
            }
            self.process = subprocess.Popen(
                command,
                env={k: v for k, v in (suite.env | env).items() if v is not None},
                start_new_session=True,
                # A shell's background job ignores SIGINT, and so would pytest.
                **{"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
                | defaults
                | popen,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait(self):
        until(lambda: self.process.poll() is not None, f"pytest; see {self.log}")
        self.code = self.process.returncode
        assert "INTERNALERROR" not in self.output
        self.xml = ElementTree.parse(self._xml) if self._xml.exists() else None
        self.cases = list(self.xml.iter("testcase")) if self.xml else []
        self.outcomes = {}
        for case in self.cases:
            if self.outcomes.get(case.get("name")) not in ("failed", "error"):
                self.outcomes[case.get("name")] = _outcome(case)
        return self

    def expect(self, **outcomes):
        """Exactly these outcomes, and the exit code that goes with them."""
        assert self.outcomes == outcomes, self.output
        assert self.code == bool({"failed", "error"} & set(outcomes.values())), self.output
        return self

    def text(self, name):
        """The report of a test that did not pass."""
        return "\n".join(
            part.text or part.get("message")
            for case in self.cases
            if case.get("name") == name
            for part in case
            if part.tag in ("failure", "error", "skipped")
        )

    def properties(self, name):
        [case] = [case for case in self.cases if case.get("name") == name]
        return {prop.get("name"): prop.get("value") for prop in case.iter("property")}


def _outcome(case):
    for tag, outcome in (("failure", "failed"), ("error", "error")):
        if case.find(tag) is not None:
            return outcome
    if (skipped := case.find("skipped")) is None:
        return "passed"
    return "xfailed" if skipped.get("type") == "pytest.xfail" else "skipped"


class Suite(contextlib.AbstractContextManager):
    def __init__(self, path):
        self.path = path
        self.serials = itertools.count()
        self.prefix = []  # a command that runs pytest's
        # Short, because a Unix socket's path is limited.
        self._temporary = tempfile.TemporaryDirectory()
        self.tmp = Path(self._temporary.name)
        # With TOX_ENV_DIR, all suites would share one pytest cache.
        ours = ("TOX_", "PYTEST_", "COV_", "TPU_", "XLA_", "PYTHONUNBUFFERED")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | {
            "SUITE": str(path),
            "TMPDIR": str(self.tmp),
            "XLA_ISOLATE_SCRATCH_DIR": str(self.tmp),
            "COLUMNS": "160",
            "PJRT_DEVICE": "CPU",
            "XLA_ISOLATE_LOCK_DIR": str(path / "locks"),
            # Each test names the other plugins that it wants, which halves a run's start-up.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "-p pytest_xla_isolate",
        }
        self.ini()

    def __exit__(self, *_):
        try:
            self.wait_until_quiet(limit=15)
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._temporary.cleanup()

    def ini(self, text=""):
        (self.path / "pytest.ini").write_text("[pytest]\n" + textwrap.dedent(text))

    def write(self, *sources, name="test_it", xla=False):
        parts = [HEADER, TORCH_XLA if xla else "", *map(textwrap.dedent, sources)]
        (self.path / f"{name}.py").write_text("\n".join(parts))

    def start(self, *args, popen=None, **env):
        return Run(self, args, env, **(popen or {}))

    def run(self, *args, **env):
        return self.start(*args, **env).wait()

    def note(self, topic):
        (self.path / f"{topic}.txt").write_text("\n")

    def notes(self, topic):
        path = self.path / f"{topic}.txt"
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def await_note(self, topic, count=1):
        until(lambda: len(self.notes(topic)) >= count, f"the note {topic!r}")
        return self.notes(topic)

    def processes(self):
        """Those that this suite's runs started, known by a variable that they inherit."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SUITE") == str(self.path):
                    found.append(process)
        return found

    def wait_until_quiet(self, limit=PATIENCE):
        limit += time.monotonic()
        while left := self.processes():
            assert time.monotonic() < limit, f"processes left behind: {left}"
            time.sleep(0.02)
        assert not list(self.tmp.glob("xla-isolate-*"))
