"""The pytest process: finds each job a base that is safe to fork for it.

The usual one is a fork of this process. Jobs with ``env=``, and all jobs once that one is unsafe
or lost, get a base that began as a new interpreter and collected only their files. If that
turns out unsafe too, each file gets its own, so a file that starts the runtime at import slows
down only itself. A base may also be unfit for just one file, or for its tests with ranks.
"""

import contextlib
import functools
from collections.abc import Sequence

from .._devices import discovery
from .._fork_safety import Objection
from .._model.job import Job
from .._model.settings import Environment
from .._process import forking
from .._process.client import CannotFork, ForkServer, Pool, Program
from .context import Context
from .interpreters import Interpreters, patience

_MOST_LIVE = 4  # that began as interpreters; each holds a framework of its own

_Key = tuple[Environment, tuple[str, ...]]  # and the files that it collects
_Kind = tuple[str, bool]  # a file, and whether the test has ranks


class ForkServers:
    """The bases for files that the pytest process has imported, and their servers.

    Only the fork of the pytest process is made at once: later, that will have run tests.
    """

    def __init__(self, context: Context, interpreters: Interpreters, jobs: Sequence[Job]) -> None:
        self.notes: dict[str, None] = {}  # for the summary
        self._context = context
        self._scratch = context.directories.scratch
        self._interpreters = interpreters
        self._last_job = {(job.settings.env, job.file): job.index for job in jobs}
        self._for_ranks = discovery.host().simulated or any(
            job.settings.spawn or job.settings.devices for job in jobs
        )
        self._usual: Pool | None = None
        self._others: dict[_Key, Pool] = {}  # the least recently used first
        self._unsafe: dict[_Key, str] = {}
        self._refused: dict[_Key, dict[_Kind, str]] = {}
        start = context.options.start
        self._forks = context.options.forks
        self._culprits = context.fork_safety.by_file if start == "auto" else {}
        files: dict[Environment, dict[str, None]] = {}
        # Asked now, so that the forks inherit the answers.
        asked = {kind_of(job) for job in jobs if self._forks and not job.settings.fresh}
        objections = {kind: context.fork_safety.objection(*kind) for kind in asked}
        self._objections: dict[_Kind, Objection | None] = objections if start == "auto" else {}
        usual = []
        for job in jobs:
            objection = self._objections.get(kind_of(job))
            if job.settings.fresh or job.file in self._culprits or (objection and objection.final):
                continue
            if self.is_usual(job):
                usual.append(job)
            files.setdefault(job.settings.env, {})[job.file] = None
        self._files = {env: tuple(paths) for env, paths in files.items()}
        # Those that only their neighbours' imports keep from the usual server.
        self._displaced = tuple(
            sorted(
                {file for (file, _), each in self._objections.items() if each and not each.final}
            )
        )
        for hazard in self._culprits.values() if jobs else ():
            self._note(f"the pytest process cannot be forked, which costs an import: {hazard}")
        if self._forks and usual:
            self._fork_this_process(sum(not job.batch for job in usual))

    def _fork_this_process(self, forks: int) -> None:
        prepare = functools.partial(self._context.prepare_base, self._for_ranks)
        inherited = forking.prepare(many_forks=forks >= forking.MANY)
        # Each test tries again, and fails with the cause.
        with contextlib.suppress(OSError, CannotFork):
            base = ForkServer.forked(self._scratch(), prepare, inherited)
            self._usual = Pool.of(base.once_ready(patience(0), self._context.pause))

    def _note(self, text: str) -> None:
        self.notes[text] = None

    def for_job(self, job: Job) -> tuple[Pool, Program | None]:
        """With what it is to execute, if a fork will not do. Raises OSError."""
        if self._forks and not job.settings.fresh and (server := self._to_fork(job)):
            return server, None
        return self._interpreters.test_processes(files=(job.file,))

    def is_usual(self, job: Job) -> bool:
        """Whether a fork of the pytest process can run it."""
        plain = not (job.settings.env or job.settings.fresh or job.source or self._culprits)
        return plain and not self._objections.get(kind_of(job))

    def _to_fork(self, job: Job) -> Pool | None:
        env, kind = job.settings.env, kind_of(job)
        objection = self._objections.get(kind)
        if self._usual and not env and not objection and self._usual.is_alive():
            return self._usual
        reason = self._culprits.get(None) or self._culprits.get(job.file)
        together = self._files.get(env, ())
        if objection and objection.final:
            reason = reason or objection.reason
        elif objection:
            together = tuple(file for file in self._displaced if file in together)
            self._note(
                f"some tests need another fork server, at an import's cost: {objection.reason}"
            )
        for files in () if reason else (together, (job.file,)):
            key = env, files
            if key not in self._unsafe and kind not in self._refused.get(key, ()):
                try:
                    server = self._other(key, job)
                except CannotFork as error:
                    self._unsafe[key] = str(error)
                else:
                    self._refused[key] = server.refused
                    if kind not in server.refused:
                        return server
            reason = self._unsafe.get(key) or self._refused[key][kind]
        self._note(f"some tests start in new interpreters, which is much slower: {reason}")
        return None

    def _other(self, key: _Key, job: Job) -> Pool:
        server = self._others.pop(key, None)
        if server is None or not server.is_alive():
            if server is not None:
                server.close()
            self._make_room(job)
            env, files = key
            server = self._interpreters.base(
                env, job.settings.timeout, files=files, for_ranks=self._for_ranks
            )
        self._others[key] = server
        return server

    def _make_room(self, job: Job) -> None:
        """Never at the cost of a second import: a server that has jobs to come stays."""
        for key in list(self._others):
            env, files = key
            last = max(self._last_job.get((env, file), -1) for file in files) if files else -1
            if (
                len(self._others) >= _MOST_LIVE
                and last < job.index
                and not self._others[key].in_use
            ):
                self._others.pop(key).close()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for server in filter(None, [self._usual, *self._others.values()]):
                stack.callback(server.close)


def kind_of(job: Job) -> _Kind:
    return job.file, job.settings.spawn and job.settings.nprocs != 1
