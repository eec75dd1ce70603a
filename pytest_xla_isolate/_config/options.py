"""Any process: the command line and the ini file, as one validated value per run."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

from .._compat import ini_value
from .._devices.discovery import discover
from .._model.hosts import SIMULATED
from .._model.settings import LOCK_DIR_VARIABLE, MAX_JOBS, Options
from . import values

NO_XDIST_IN_A_POD = "the hosts of a pod must run their tests in one order, so xdist cannot be used"


class _Option(NamedTuple):
    """How one option is declared and read."""

    parse: Callable[[object], Any]
    metavar: str | None  # None: in the ini file only. "": takes no value
    help: str
    variable: str = ""  # read after the command line, and before the ini file


_OPTIONS = {
    "isolate": _Option(
        values.one_of("marked", "all", "imports", "shared", "off"),
        "marked|shared|all|imports|off",
        "Which tests get a process of their own; with shared, the rest share one (default: marked)",
    ),
    "rules": _Option(values.path, "FILE", "Settings for tests whose files stay unedited, in TOML"),
    "isolate_markers": _Option(
        values.marker_names, None, "Existing markers that count as xla_isolated"
    ),
    "start": _Option(
        values.one_of("auto", "fork", "fresh"),
        "auto|fork|fresh",
        "Start a test as a fork, or in a new interpreter (default: auto, fork when that is safe)",
    ),
    "jobs": _Option(
        values.auto_or(values.number(1, MAX_JOBS)),
        "N|auto",
        "How many isolated tests may run at once (default: 1)",
    ),
    "prefork": _Option(values.words, None, "Existing fixtures that count as xla_prefork"),
    "timeout": _Option(
        values.seconds, "SECONDS", "Deadline of an isolated test; 0 for none (default: 600)"
    ),
    "lock_dir": _Option(
        values.path,
        "DIR",
        "Where runs on this host take turns (default: /tmp/pytest-xla-isolate)",
        LOCK_DIR_VARIABLE,
    ),
    "lock_timeout": _Option(
        values.seconds, "SECONDS", "Longest wait for the device (default: 3600)"
    ),
    "simulate": _Option(
        values.host_name(*SIMULATED), "HOST", "Simulate a TPU host, such as v3-8, on the CPU"
    ),
    "collectives": _Option(
        values.one_of("lazy", "eager"),
        "lazy|eager",
        "CPU ranks run a collective with its graph, as a TPU does, or at once (default: lazy)",
    ),
    "predict": _Option(
        values.some_of("precision", "lowering"),
        "precision,lowering|all",
        "Fail on the CPU as a TPU would: by its rounding, or for what it cannot lower",
    ),
    "cache": _Option(values.path, "DIR", "Keep JAX's compiled programs here, for later tests too"),
    "cache_size": _Option(values.size, "SIZE", "The most that they may take (default: 2 GiB)"),
    "require": _Option(
        values.one_of("TPU", "CPU"),
        "TPU",
        "Fail unless the host and each isolated test's backend are this",
    ),
    "strict": _Option(
        values.switch,
        "",
        "Fail for isolated tests that skip or never use the device, and any test that never ran",
    ),
    "allow_skip": _Option(
        values.patterns, None, "Regular expressions for the skip reasons that --xla-strict allows"
    ),
    "allow_unproved": _Option(
        values.lines, None, "Tests that --xla-strict accepts without proof that they ran, by id"
    ),
    "pod": _Option(
        values.addresses, "H0,H1,...", "The hosts of a slice (default: TPU_WORKER_HOSTNAMES)"
    ),
    "pod_index": _Option(
        values.number(0), "I", "This host's place among them (default: TPU_WORKER_ID)"
    ),
    "pod_port": _Option(
        values.number(1, 65535), "P", "The port on host 0 where they meet (default: 29470)"
    ),
    "pod_timeout": _Option(
        values.seconds,
        "SECONDS",
        "How long a host may be silent; ten times that to arrive (default: 60)",
    ),
    "max_hangs": _Option(values.number(0), "N", "Stop the run after this many timeouts"),
    "bisect": _Option(
        values.switch, "", "Find the earlier tests that made a test fail in a shared process"
    ),
    "logs": _Option(values.path, "DIR", "Keep each process's output and stack dumps here"),
    "trace": _Option(values.path, "FILE", "Write a timeline of the run, for Perfetto"),
    "doctor": _Option(values.switch, "", "Run no test: show the host, and who holds its device"),
    "min_tests": _Option(values.number(0), "N", "Fail if fewer isolated tests than this ran"),
    "costs": _Option(values.number(0), "N", "Show the N tests that compile most; 0 for all"),
    "baseline": _Option(values.path, "FILE", "Fail a test that exceeds its counts in this file"),
    "baseline_update": _Option(
        values.switch, "", "Write the counts of the tests that pass into the baseline"
    ),
}


def _flag(name: str) -> str:
    return "--xla-" + name.replace("_", "-")


def declare_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("xla-isolate", "process isolation for XLA tests")
    for name, option in _OPTIONS.items():
        parser.addini(f"xla_{name}", option.help, default="")
        if option.metavar:
            group.addoption(_flag(name), metavar=option.metavar, help=option.help)
        elif option.metavar == "":
            group.addoption(_flag(name), action="store_const", const=True, help=option.help)


def read_options(config: pytest.Config, command_line: object) -> Options:
    parsed = {}
    for name, option in _OPTIONS.items():
        # The source's name, the directory that a path in it is relative to, and its value.
        here, there = config.invocation_params.dir, (config.inipath or config.rootpath / "_").parent
        sources = (
            (_flag(name), here, getattr(command_line, f"xla_{name}", None)),
            (option.variable, here, os.environ.get(option.variable) or None),
            (f"xla_{name}", there, ini_value(config, f"xla_{name}")),
        )
        for source, base, value in sources:
            if value is not None:
                try:
                    parsed[name] = option.parse(value)
                except ValueError as error:
                    raise pytest.UsageError(f"{source}={value!r}: {error}") from None
                if option.parse is values.path:
                    parsed[name] = os.path.normpath(base / parsed[name])
                break
    if parsed.get("baseline_update") and "baseline" not in parsed:
        raise pytest.UsageError("--xla-baseline-update needs --xla-baseline=FILE")
    return _with_jobs(_with_a_pod(Options(**parsed), command_line), config, command_line)


def _with_a_pod(options: Options, command_line: object) -> Options:
    pod, index = options.pod, options.pod_index
    if not pod:
        pod = values.words(os.environ.get("TPU_WORKER_HOSTNAMES", ""))  # also set on single hosts
        if len(pod) > 1 and not options.simulate and discover(os.environ).kind != "TPU":
            pod = ()
    elif len(pod) > 1 and _starts_xdist(command_line):
        raise pytest.UsageError(f"--xla-pod: {NO_XDIST_IN_A_POD}")
    if index is None and len(pod) > 1 and os.environ.get("TPU_WORKER_ID", "").strip().isdecimal():
        index = int(os.environ["TPU_WORKER_ID"])
    if (index is None and len(pod) > 1) or (index or 0) >= max(len(pod), 1):
        raise pytest.UsageError(
            f"--xla-pod-index={index}: expected a place among --xla-pod's {len(pod)} hosts, from 0"
        )
    if options.pod_timeout < 1:
        raise pytest.UsageError("--xla-pod-timeout: expected 1 second or more")
    if len(pod) < 2:
        return options._replace(pod=(), pod_index=None)
    return options._replace(pod=pod, pod_index=index, pod_was_given=bool(options.pod))


def _starts_xdist(command_line: object) -> bool:
    given = vars(command_line)
    if (count := given.get("numprocesses")) is not None:
        return bool(count)
    return bool(given.get("tx")) and (given.get("distload") or given.get("dist", "no") != "no")


def _with_jobs(options: Options, config: pytest.Config, command_line: object) -> Options:
    def given(*names: str) -> bool:
        return any(getattr(command_line, name, None) for name in names)

    xdist = _starts_xdist(command_line) or hasattr(config, "workerinput")
    if given("usepdb", "trace") or (options.jobs == "auto" and (xdist or options.pod)):
        return options._replace(jobs=1)
    if options.jobs != 1 and (xdist or options.pod):
        why = "xdist already runs tests at once" if xdist else "a pod runs one test at a time"
        raise pytest.UsageError(f"--xla-jobs={options.jobs}: {why}. Add --xla-jobs=1.")
    return options
