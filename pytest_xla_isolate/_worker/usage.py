"""A test's process and its workers: whether the device was used, and on which backend.

Each worker or fork leaves its own answer in a file. A process that cannot be asked makes
the answer unknown, never "no".
"""

import contextlib
import json
import multiprocessing.util
import os
import sys
import threading
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from .. import _frameworks
from .._frameworks.base import Framework, when_imported
from .._model import events
from .._model.costs import Costs
from .._process.tree import may_run_python

_KNOWN_FORKERS = ("multiprocessing.", f"{__name__.partition('.')[0]}.")

_FORKS = frozenset({"os.fork", "os.forkpty"})  # audit events
_STARTS = _FORKS | {"subprocess.Popen", "os.system", "os.posix_spawn"}


class UsageMeter:
    """Asks the frameworks of one process what they have done."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._before = 0
        self._unseen: str | None = None  # how the test could use the device out of our sight
        self._at_entry: int | None = None
        self._body_began_work: bool | None = None
        self._spent = Costs()
        self._ran_a_program = False
        self._terminated_a_pool = False
        self._runtime_was_started = False
        self._is_a_bare_fork = False  # the one that is under way
        self._looks_for_hidden_use = False
        self._worker: int | None = None  # the pid of the one that is to report
        for framework in _frameworks.ALL:
            when_imported(framework.module, framework.attach)
        when_imported("multiprocessing.pool", self._watch_pools)
        os.register_at_fork(
            before=self._before_a_fork,
            after_in_parent=self._after_a_fork,
            after_in_child=self._in_a_fork,
        )
        multiprocessing.util.register_after_fork(self, UsageMeter.report_at_exit)

    def look_for_hidden_use(self) -> None:
        """Watch for forks and programs that could use the device unseen.

        This slows all later code a little, so call it only before a test that may be called idle.
        """

        # Python calls this for every id(), and a method would take three times as long.
        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event not in _STARTS:
                return
            if event in _FORKS:
                caller = sys._getframe(1).f_globals.get("__name__", "")
                self._is_a_bare_fork = not caller.startswith(_KNOWN_FORKERS)
            else:
                self._ran_a_program |= may_run_python(*arguments[:2])

        if not self._looks_for_hidden_use:
            self._looks_for_hidden_use = True
            sys.addaudithook(audit)

    def _unseen_work(self) -> str | None:
        asked = _started() if self._looks_for_hidden_use else ()
        return next(filter(None, (framework.unseen_work() for framework in asked)), None)

    def _watch_pools(self) -> None:
        """Note when a pool terminates its workers. Whether they report in time is then chance."""
        pool: Any = sys.modules["multiprocessing.pool"].Pool
        terminate = pool._terminate_pool.__func__

        def noting(cls: type, tasks: Any, into: Any, out: Any, workers: Any, *rest: Any) -> None:
            processes = (worker for worker in workers if isinstance(worker, BaseProcess))
            self._terminated_a_pool |= any(process.exitcode is None for process in processes)
            terminate(cls, tasks, into, out, workers, *rest)

        pool._terminate_pool = classmethod(noting)

    def _before_a_fork(self) -> None:
        self._runtime_was_started = bool(_frameworks.started_runtime())

    def _after_a_fork(self) -> None:
        self._is_a_bare_fork = False

    def _in_a_fork(self) -> None:
        """Have a child of ``os.fork`` report in ``os._exit``, since it runs no exit handler."""
        is_bare, self._is_a_bare_fork = self._is_a_bare_fork, False
        if not is_bare or self._runtime_was_started:
            return
        pid, leave = os.getpid(), os._exit
        path = Path(self._directory, f"{pid}.usage")
        with contextlib.suppress(OSError):
            path.touch()

        def report_and_leave(status: int) -> NoReturn:
            try:
                if os.getpid() == pid:
                    self._report(path)
            finally:
                leave(status)

        os._exit = report_and_leave

    def report_at_exit(self) -> None:
        """Have a worker of multiprocessing report its use of the device as it ends.

        A worker that inherited a runtime does not: it cannot use that, and could hang if it asked.
        """
        pid = os.getpid()
        if self._runtime_was_started or self._worker == pid:  # forkserver's ask twice
            return
        self._worker = pid
        path = Path(self._directory, f"{pid}.usage")
        with contextlib.suppress(OSError):
            path.touch()
        # A worker ends by waiting for its threads. Its exit handlers come too late, and since
        # Python 3.12.4 so do multiprocessing's finalizers: JAX has dropped its runtime by then.
        join_threads = vars(threading)["_shutdown"]

        def join_and_report() -> None:
            vars(threading)["_shutdown"] = join_threads
            join_threads()
            if os.getpid() == pid:
                self._report(path)

        vars(threading)["_shutdown"] = join_and_report

    def _report(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            path.write_text(json.dumps(vars(self._own())))

    def _own(self) -> events.Used:
        frameworks = _frameworks.imported()
        started = _started()
        before, self._before = self._before, _work()
        body_began_work, self._body_began_work = self._body_began_work, None
        ran_a_program, self._ran_a_program = self._ran_a_program, False
        backends = {backend for framework in started if (backend := framework.backend())}
        unseen, self._unseen = self._unseen or self._unseen_work(), None
        is_unsure = ran_a_program or unseen is not None
        computed = self._before > before or (None if is_unsure else False)
        doubt = unseen if computed is None and not ran_a_program else None
        in_fixtures_only = bool(computed) and body_began_work is False and not is_unsure
        runtime = ", ".join(f"{framework.backend()} {framework.release()}" for framework in started)
        costs = tuple(_spent().since(self._spent))
        names = tuple(sorted(backends))
        ranks = {rank for framework in started if (rank := framework.rank()) is not None}
        by_rank = tuple((rank, costs) for rank in ranks)
        compiling = _frameworks.take_compiling()
        return events.Used(
            bool(frameworks),
            names,
            computed,
            in_fixtures_only,
            runtime,
            costs,
            doubt,
            by_rank,
            compiling,
        )

    def begin(self) -> None:
        """Start counting for a test, without the work of imports and of earlier tests."""
        self._spent, self._before, self._unseen = _spent(), _work(), self._unseen_work()

    def enter_body(self) -> None:
        self._at_entry = _begun()
        self._unseen = self._unseen or self._unseen_work()

    def leave_body(self) -> None:
        """Only the first call after ``enter_body`` counts."""
        if self._at_entry is not None:
            self._body_began_work, self._at_entry = _begun() > self._at_entry, None

    def read(self) -> events.Used:
        """What this process and its workers did since the last reading."""
        parts = [self._own(), events.UNKNOWN_USE] if self._terminated_a_pool else [self._own()]
        self._terminated_a_pool = False
        for name in os.listdir(self._directory):
            if name.endswith(".usage"):
                path = Path(self._directory, name)
                try:
                    parts.append(events.Used(**json.loads(path.read_text())))
                    path.unlink()
                except (OSError, ValueError):  # it was killed, or is still running
                    parts.append(events.UNKNOWN_USE)
        return events.Used.total(parts)


def _started() -> list[Framework]:
    return [framework for framework in _frameworks.imported() if framework.runtime_started()]


def _work() -> int:
    return sum(sum(framework.work()) for framework in _started())


def _begun() -> int:
    return sum(framework.work().begun for framework in _started())


def _spent() -> Costs:
    return Costs.total(framework.spent() for framework in _frameworks.imported())
