"""The pytest process: a job's processes on this host, as a participant of its group."""

import contextlib
import os
import signal
from collections.abc import Iterable, Sequence
from time import monotonic

from .._model import events
from .._model.job import Job, Placement, Quit, Run
from .._model.settings import LOCK_DIR_VARIABLE
from .._process import snapshot, tree
from .._process.client import Children, Lost
from .._process.fork_server import Reaped
from .._process.kernel import OomKills
from .._process.memory import MemoryLimit
from .._process.traces import Traces
from .allocator import Allocation
from .context import Context
from .fork_servers import ForkServers
from .interpreters import Interpreters
from .module_servers import ModuleServers
from .waiting import WaitDetector

_CHECK_MEMORY = 0.1
_CHECK_CRASHES = 0.5


class LocalProcesses:
    """Yields what the processes send, and what can only be seen from outside them."""

    def __init__(
        self, children: Children, memory_limit: int | None, oom: OomKills, on_a_tpu: bool
    ) -> None:
        self.children = children
        self.size = len(children.members)
        self._oom = oom
        self._waits = WaitDetector(on_a_tpu)
        self._limit = MemoryLimit(memory_limit, children) if memory_limit else None
        self._over_the_limit = False
        self._crashed: set[int] = set()  # pids
        self._memory_due = self._crashes_due = 0.0

    @property
    def traces(self) -> list[Traces]:
        return [member.traces for member in self.children.members]

    @property
    def gone(self) -> bool:
        """Their descendants too."""
        return self.children.gone

    def running(self) -> list[int]:
        return [index for index, member in enumerate(self.children.members) if member.running]

    def send(self, command: Run | Quit) -> None:
        if isinstance(command, Run):
            self._oom.mark()
            self._memory_due = monotonic() + _CHECK_MEMORY
            self._crashes_due = monotonic() + _CHECK_CRASHES
        self.children.send_all(command)

    def receive(self, timeout: float) -> events.Log:
        log = self._translate(self.children.poll(timeout))
        now = monotonic()
        if now >= self._crashes_due:
            self._crashes_due = now + _CHECK_CRASHES
            self._finish_stuck_crashes()
        if self._limit and now >= self._memory_due and self.running():
            self._memory_due = now + _CHECK_MEMORY
            log += self._exceeded(self._limit) if self._limit.is_exceeded() else []
        return log

    def signal(self, processes: Iterable[int], number: int) -> None:
        self.children.signal(processes, number)

    def record_stacks(self) -> None:
        snapshot.take(list(zip(self.traces, self.children.trees(), strict=True)))

    def wait_for_peers(self, processes: list[int]) -> bool:
        """Whether all of these do, as far as can be told from this look and the earlier ones."""
        chosen = {self.children.members[index].pid: self.traces[index] for index in processes}
        found = [
            (chosen[each.pid], each) for each in self.children.processes() if each.pid in chosen
        ]
        return self._waits.all_wait(snapshot.peek(found), monotonic())

    def kill(self) -> None:
        tree.send(self.children.processes(), signal.SIGKILL)

    def are_dying(self) -> bool:
        return bool(self.running()) and any(map(tree.is_alive, self.children.processes()))

    def abandon(self, reason: str) -> events.Log:
        return self._translate(self.children.abandon(reason))

    def kernel_kills(self, process: int) -> events.Log:
        return [(process, events.KernelKilled())] if self._oom.any_since_the_mark() else []

    def _translate(self, news: list[tuple[int, events.Sent | Lost | Reaped]]) -> events.Log:
        log: events.Log = []
        for index, each in news:
            match each:
                case Reaped(code=code, peak=peak):
                    log += self.kernel_kills(index) if code == -signal.SIGKILL else []
                    log.append((index, events.Exited(self._true_code(index, code), peak)))
                case Lost(reason):
                    log.append((index, events.Trouble(f"lost the test's process: {reason}")))
                case events.MemoryUsed(pid, resident, held):
                    if self._limit and self._limit.is_exceeded_with(index, pid, resident, held):
                        log += self._exceeded(self._limit)
                case events.Finished():
                    log += [(index, each), *self._stuck_workers(index)]
                case _:
                    log.append((index, each))
        return log

    def _exceeded(self, limit: MemoryLimit) -> events.Log:
        said, self._over_the_limit = self._over_the_limit, True
        each = () if said else enumerate(limit.added)
        return [(index, events.OverLimit(limit.limit, added)) for index, added in each]

    def _true_code(self, index: int, code: int) -> int:
        # While one thread was recording its crash, another may have exited, or we may have.
        member = self.children.members[index]
        fault = member.traces.fault(member.pid) if member.pid else None
        return -fault if fault else code

    def _finish_stuck_crashes(self) -> None:
        """End any process that had crashed at the last look too: its handler is stuck."""
        for traces in self.traces:
            for pid in traces.pids():
                if fault := traces.fault(pid):
                    if pid in self._crashed and tree.exists(pid):
                        tree.send((p for p in self.children.processes() if p.pid == pid), fault)
                    self._crashed.add(pid)

    def _stuck_workers(self, index: int) -> events.Log:
        """A worker whose crash handler of ours got stuck may have looked alive to the test."""
        member = self.children.members[index]
        return [
            (index, events.Trouble(f"a process that the test started crashed (pid {pid})"))
            for pid in member.traces.pids()
            if pid != member.pid and member.traces.is_stuck_in_a_crash(pid)
        ]


class Launcher:
    """Starts a slot's processes, some ahead of their job, and gives each its placement."""

    def __init__(self, context: Context) -> None:
        self._interpreters = Interpreters(context)
        self._servers = ForkServers(context, self._interpreters, ())
        self._modules = ModuleServers(context, self._interpreters)
        self._context = context
        self._directories = context.directories
        self._oom = OomKills()
        self._spare: Children | None = None

    @property
    def notes(self) -> list[str]:
        return [*self._servers.notes, *self._modules.notes]

    def plan(self, jobs: Sequence[Job]) -> None:
        """Call this before any test has run in this process: it may be forked now."""
        imported_here = [job for job in jobs if job.source is None]
        self._servers = ForkServers(self._context, self._interpreters, imported_here)

    def launch(self, job: Job, allocation: Allocation) -> LocalProcesses:
        """Raises OSError."""
        scratch, plan = self._directories.scratch(), allocation.plan
        # One each, or a session fixture's mktemp(numbered=False) would work only once.
        temporary = [self._directories.temporary() for _ in plan.ranks]
        # A pytest run inside the test is already covered by the test's lease.
        nested = {LOCK_DIR_VARIABLE: os.path.join(scratch, "nested-locks")}
        changes = [nested | own | dict(job.settings.env) for own in allocation.variables]
        if (children := self._take_spare(job, len(changes))) is None:
            if job.source is None:
                server, program = self._servers.for_job(job)
            else:
                server, program = self._modules.for_job(job, job.source, allocation.host)
            children = Children(server, scratch, changes, program, events.Sent)
        children.server.hold(allocation.lease.descriptors)
        for index, ranks in enumerate(plan.ranks):
            placement = Placement(
                pytest_pid=os.getpid(),
                # The rest of env= has been set before the imports, which may have changed it since.
                changes={
                    name: changes[index][name] for name in nested | allocation.variables[index]
                },
                basetemp=temporary[index],
                junit_family=self._context.junit_family,
                backend=allocation.host.kind,
                spawned=plan.spawn,
                ranks=ranks,
                size=plan.size,
                process=index,
                processes=len(plan.ranks),
                devices=plan.devices,
                hosts=plan.hosts,
                dumps_graphs=job.has_a_budget,
                collectives=self._context.options.collectives,
                directory=allocation.directory or children.directory,
            )
            children.send(index, placement)
        return LocalProcesses(
            children, job.settings.memory_limit, self._oom, allocation.host.kind == "TPU"
        )

    def fork_ahead(self, like: LocalProcesses) -> None:
        """For the next job, while this one runs. A fork touches no device before its placement."""
        if like.size >= (os.cpu_count() or 1):
            return  # no core is idle, so it would only slow this job down
        if not self._spare and (server := self._servers.spare(beside=like.children.server)):
            with contextlib.suppress(OSError):  # the next job will meet it again
                scratch = self._directories.scratch()
                self._spare = Children(server, scratch, [{}] * like.size, None, events.Sent)

    def _take_spare(self, job: Job, size: int) -> Children | None:
        spare, self._spare = self._spare, None
        if spare is None:
            return None
        if len(spare.members) == size and self._servers.is_usual(job) and spare.is_intact():
            return spare
        spare.discard()
        return None

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for each in (self._interpreters, self._modules, self._servers):
                stack.callback(each.close)
            if self._spare is not None:
                self._spare.discard()
