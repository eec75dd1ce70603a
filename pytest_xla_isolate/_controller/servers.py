"""The pytest process: says which base each job is forked from, for all slots."""

import contextlib
import threading
from collections.abc import Hashable, Sequence

from .._devices.hosts import Host
from .._model.job import Job
from .._process.client import Pool, Program
from .context import Context
from .fork_servers import ForkServers
from .interpreters import Interpreters
from .module_servers import ModuleServers


class Servers:
    """Every base and fork server of the run. Hold ``lock`` to find a pool, or to take from one."""

    def __init__(self, context: Context) -> None:
        self.lock = threading.Lock()
        self._context = context
        self._interpreters = Interpreters(context)
        self._imported_here = ForkServers(context, self._interpreters, ())
        self._modules = ModuleServers(context, self._interpreters)

    @property
    def notes(self) -> list[str]:
        return [*self._imported_here.notes, *self._modules.notes]

    def plan(self, jobs: Sequence[Job]) -> None:
        """Call this before any test has run in this process: it may be forked now."""
        imported_here = [job for job in jobs if job.source is None]
        self._imported_here = ForkServers(self._context, self._interpreters, imported_here)

    def find(self, job: Job, host: Host) -> tuple[Pool, Program | None]:
        """With what its servers are to execute, if a fork will not do. Raises OSError."""
        self._context.pause(0)
        if job.source is None:
            return self._imported_here.for_job(job)
        return self._modules.for_job(job, job.source, host)

    def origin(self, job: Job) -> Hashable:
        """Equal for jobs whose processes can be forks of one. None if it needs one of its own."""
        settings = job.settings
        if settings.fresh or not self._context.options.forks:
            return None
        if job.source is None:
            return "usual" if self._imported_here.is_usual(job) else (settings.env, job.file)
        return (
            None if job.source.hazard else (settings.env, job.file, settings.args, settings.devices)
        )

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for each in (self._interpreters, self._modules, self._imported_here):
                stack.callback(each.close)
