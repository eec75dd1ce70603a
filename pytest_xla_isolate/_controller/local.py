"""The pytest process: a job's processes on this host, as a participant of its group."""

import os
import signal
from collections.abc import Iterable
from time import monotonic

from .._diagnostics import evidence, known_errors
from .._model import events
from .._model.job import Command
from .._process import snapshot, tree
from .._process.children import Children, Lost
from .._process.fork_server import Reaped
from .._process.kernel import OomKills
from .._process.memory import MemoryLimit
from .._process.traces import Traces
from .waiting import Standstill, WaitDetector

_CHECK_MEMORY = 0.1
_CHECK_CRASHES = 0.5
_REMOVED = (
    "something removed {}, which held the test's output and stacks\n\n"
    "Set XLA_ISOLATE_SCRATCH_DIR to a directory that the tests leave alone."
)


class LocalProcesses:
    """Yields what the processes send, and what can only be seen from outside them."""

    def __init__(
        self,
        children: Children,
        limit: MemoryLimit | None,
        oom: OomKills,
        on_a_tpu: bool,
        has_peers: bool,
    ) -> None:
        self.children = children
        self.size = len(children.members)
        self._oom = oom
        self._waits = WaitDetector(on_a_tpu)
        self._limit = limit
        self._has_peers = has_peers
        self._over_the_limit = False
        self._crashed: set[int] = set()  # pids
        self._memory_due = self._crashes_due = 0.0

    @property
    def traces(self) -> list[Traces]:
        return [member.traces for member in self.children.members]

    @property
    def gone(self) -> bool:
        """Whether the processes and all their descendants have ended."""
        return self.children.gone

    def running(self) -> list[int]:
        return [index for index, member in enumerate(self.children.members) if member.running]

    def begin(self) -> None:
        """A job begins."""
        self._oom.mark()
        self._memory_due = monotonic() + _CHECK_MEMORY
        self._crashes_due = monotonic() + _CHECK_CRASHES

    def send(self, *commands: Command) -> None:
        for index in range(self.size):
            self.children.send(index, *commands)

    def receive(self) -> events.Log:
        log = self._translate(self.children.poll())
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

    async def record_stacks(self) -> None:
        await snapshot.take(list(zip(self.traces, self.children.trees(), strict=True)))

    async def standstill(self, processes: list[int]) -> Standstill | None:
        """Whether all of these wait, as far as can be told from this look and the earlier ones."""
        chosen = {self.children.members[index].pid: self.traces[index] for index in processes}
        found = [
            (chosen[process.pid], process)
            for process in self.children.processes()
            if process.pid in chosen
        ]
        return self._waits.standstill(await snapshot.peek(found), monotonic())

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
        for index, message in news:
            match message:
                case Reaped(code=code, peak=peak):
                    log += self.kernel_kills(index) if code == -signal.SIGKILL else []
                    code = self._true_code(index, code)
                    if code and not os.path.isdir(directory := self.traces[index].directory):
                        log.append((index, events.Trouble(_REMOVED.format(directory))))
                    if code and self._has_peers and self._has_lost_a_peer(index):
                        log.append((index, events.LostAPeer()))
                    log.append((index, events.Exited(code, peak)))
                case Lost(reason):
                    log.append((index, events.Trouble(f"lost the test's process: {reason}")))
                case events.MemoryUsed():
                    if self._limit and self._limit.is_exceeded_with(index, message):
                        log += self._exceeded(self._limit)
                case events.Finished():
                    log += [(index, message), *self._stuck_workers(index)]
                case _:
                    log.append((index, message))
        return log

    def _exceeded(self, limit: MemoryLimit) -> events.Log:
        said, self._over_the_limit = self._over_the_limit, True
        over = () if said else enumerate(limit.added)
        return [(index, events.OverLimit(limit.limit, added)) for index, added in over]

    def _has_lost_a_peer(self, index: int) -> bool:
        stderr = evidence.gather(self.traces[index], None, with_dumps=False).stderr
        return known_errors.aborts_for_a_peer(stderr)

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
