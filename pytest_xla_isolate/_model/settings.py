"""What the user asked for, validated: of the whole run, and of one test."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from .hosts import Host

DEFAULT_TIMEOUT = 600.0
MAX_JOBS = 128
LOCK_DIR_VARIABLE = "XLA_ISOLATE_LOCK_DIR"

Environment = tuple[tuple[str, str | None], ...]  # sorted; None unsets
# What rules give a file as a whole: its env, its args, and whether it has ranks. Files that agree
# in these are collected together.
Part = tuple[Environment, tuple[str, ...] | None, bool]


class Options(NamedTuple):
    """The command line and the ini file."""

    isolate: Literal["marked", "all", "imports", "shared", "off"] = "marked"
    isolate_markers: tuple[str, ...] = ()
    rules: str | None = None  # the file
    start: Literal["auto", "fork", "fresh"] = "auto"
    jobs: int | Literal["auto"] = 1
    prefork: tuple[str, ...] = ()
    timeout: float | None = None
    lock_dir: str | None = None
    lock_timeout: float = 3600.0
    simulate: str | None = None
    collectives: Literal["lazy", "eager"] | None = None  # None: lazy, where that is possible
    predict: tuple[str, ...] = ()
    cache: str | None = None  # the directory
    cache_size: int = 2 * 1024**3  # bytes
    require: str | None = None
    strict: bool = False
    allow_skip: tuple[str, ...] = ()
    allow_unproved: tuple[str, ...] = ()
    min_tests: int = 0
    max_hangs: int = 0
    bisect: bool = False
    logs: str | None = None
    trace: str | None = None  # the file
    doctor: bool = False
    costs: int | None = None
    baseline: str | None = None  # the file
    baseline_update: bool = False
    pod: tuple[str, ...] = ()  # none, or two hosts and more
    pod_index: int | None = None
    pod_port: int = 29470
    pod_timeout: float = 60.0
    pod_was_given: bool = False

    @property
    def any_for_this_run(self) -> bool:
        """Whether any option is set but a lock directory or a pod, which may be machine-wide."""
        return self._replace(lock_dir=None, pod=(), pod_index=None) != Options()

    @property
    def isolates_all(self) -> bool:
        return self.isolate in ("all", "imports", "shared")

    @property
    def forks(self) -> bool:
        return self.start != "fresh"

    def allows_skip(self, reason: str) -> bool:
        return not self.strict or any(re.search(pattern, reason) for pattern in self.allow_skip)

    def refuse_unproved(self, nodeid: str, doubt: str) -> str | None:
        """The reason, if a test may not pass without proof that it ran."""
        if not self.strict or selector(self.allow_unproved).match(nodeid):
            return None
        return (
            f"not proved to have run, which --xla-strict forbids: {doubt}\n\n"
            f"If you know that it runs, accept it in the ini file:\n  xla_allow_unproved = {nodeid}"
        )

    def refuse_host(self, host: Host) -> str | None:
        """The reason, if this is not the host that ``--xla-require`` asks for."""
        found = host.kind == "CPU" or host.chips > 0
        if self.require is None or (host.kind == self.require and found):
            return None
        return f"--xla-require={self.require}, but the host is {host}"


class Settings(NamedTuple):
    """One test's marker keywords, with the run's defaults filled in."""

    marked: bool = True  # not isolated merely by --xla-isolate=all
    spawn: bool = False
    nprocs: int | None = None  # None: every device of the host
    framework: str | None = None  # of the ranks. None: the default
    devices: int | None = None
    timeout: float = DEFAULT_TIMEOUT  # 0: none
    call_timeout: float = 0  # pytest-timeout's func_only: a limit on the body alone
    env: Environment = ()
    fresh: bool = False
    scope: Literal["function", "class", "module", "session"] = "function"
    idle_ok: bool = False
    memory_limit: int | None = None  # bytes
    exitcode: int | None = None
    resets_tpu: bool = False
    script: bool = False
    args: tuple[str, ...] | None = None  # of a script, or of a module that expects to be one

    @property
    def lasts(self) -> bool:
        """Whether the test's process goes on from file to file."""
        return self.scope == "session" and self.expected_exit is None

    @property
    def of_the_process(self) -> "Settings":
        """The settings that tests must agree on to share a process, so not deadlines or proofs."""
        return self._replace(timeout=0, call_timeout=0, idle_ok=False, marked=False)

    @property
    def expected_exit(self) -> int | None:
        """The code that the body must end its process with."""
        return 0 if self.script and self.exitcode is None else self.exitcode


def selector(globs: Iterable[str]) -> re.Pattern[str]:
    """Matches the id of a test if a glob names it, or its directory, file, class or function.

    ``*`` and ``?`` are the only wildcards, since ids have brackets of their own.
    """
    either = "|".join(re.escape(glob.rstrip("/")) for glob in globs) or "(?!)"
    either = either.replace(r"\*", ".*").replace(r"\?", ".")
    return re.compile(rf"({either})($|/|::|\[)", re.DOTALL)
