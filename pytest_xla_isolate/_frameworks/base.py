"""Any process: what the plugin asks of a framework, and how it waits for one to be imported.

We never import a framework to ask about it: one that is not imported has done nothing.
"""

import abc
import contextlib
import importlib.abc
import importlib.util
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .._model.costs import Costs

if TYPE_CHECKING:
    from .._model.job import Placement

Release = tuple[int, int]
NEW_FUNCTION = "it is a new function object each time. Define it once"  # why it was traced
Graph = Callable[[], str]  # gives its text, in HLO


class Spend(Protocol):
    """A callback for one cost: its field of ``Costs``, the amount, and on what and why."""

    def __call__(self, name: str, count: int, what: str, why: str = "") -> None: ...


class KnownError(NamedTuple):
    """An error whose text says more than it seems to."""

    fragment: str  # a regular expression, for one line
    meaning: str
    remedy: str


class Work(NamedTuple):
    """Numbers that grow when the device computes."""

    begun: int = 0
    ended: int = 0


class World(NamedTuple):
    """The devices that a rank can reach."""

    size: int
    backend: str
    why: str = ""  # the likely reason, if it differs from the planned world

    def difference(self, planned: "World") -> str | None:
        if (self.size, self.backend) == (planned.size, planned.backend):
            return None
        return (
            f"the runtime's world is {self.size} on {self.backend}, but {planned.size} on"
            f" {planned.backend} was planned{f': {self.why}' if self.why else ''}"
        )


class RankRuntime:
    """A framework's part in one test process: the ranks that it hosts, and their devices.

    This base class starts no runtime, and leaves the ranks to the test.
    """

    def __init__(self, placement: "Placement") -> None:
        self.placement = placement
        self.ranks = placement.ranks  # a real runtime may number them otherwise
        self.size = placement.size
        self.notes: list[str] = []  # for the summary

    def world(self) -> World | None:
        """The runtime's world. None if it has not started, or if we did not set up the ranks."""
        return None

    def wrong_world(self) -> str | None:
        world, placement = self.world(), self.placement
        planned = World(placement.size * (placement.devices or 1), placement.backend)
        return world and world.difference(planned)

    def close(self, together: bool) -> None:
        """The process is about to exit. ``together``: so are all the other ranks'."""

    def enter_thread(self, rank: int) -> None:
        """Give the calling thread that rank's device."""

    def begin_phase(self, name: str) -> None:
        """Setup, call or teardown is about to run."""

    def end_phase(self, rank: int, error: BaseException | None) -> BaseException | None:
        """The error to report, given the one that was raised: a collective's may come late."""
        return error

    def leave(self, rank: int) -> None:
        """This rank's thread is done, while another of the process may go on."""

    def await_work(self) -> None:
        """Wait for unread work, so that a stuck collective hangs in its own test and rank."""

    def end_round(self) -> None:
        """Called before and after teardown, so that its collectives never meet a body's."""


class Framework(abc.ABC):
    """A library that drives a device."""

    module: str
    packages: tuple[str, ...]  # its import brings these, each after those before it
    read_at_import: tuple[str, ...] = ()  # prefixes of the variables that its native code reads
    read_last: tuple[str, ...] = ()  # of those, the ones that only its last package reads
    tested: tuple[Release, Release] | None = None  # the oldest that works, and the newest tried
    known_errors: tuple[KnownError, ...] = ()
    lost_a_peer: tuple[str, ...] = ()  # regular expressions for what its runtime says then
    rank_is_a_process = False  # with any number of devices, and not one device
    waits_for_peers_in: str  # part of the path of the code in which a rank waits for the others

    def __init__(self) -> None:
        # For the summary: the "milliseconds" that a cache could save, and what ours has done.
        self.compiling: Counter[str] = Counter()
        self.graphs: list[Graph] = []  # those compiled so far, if XLA's dumps would not have all

    def is_installed(self) -> bool:
        """This imports nothing."""
        return self.module in sys.modules or bool(importlib.util.find_spec(self.module))

    def release(self) -> str:
        """Such as "torch_xla 2.9.0", without the label of a build."""
        version = str(getattr(sys.modules[self.module], "__version__", ""))
        return f"{self.module} {version.partition('+')[0]}"

    @abc.abstractmethod
    def runtime_started(self) -> bool: ...

    @abc.abstractmethod
    def runtime_starters(self) -> tuple[object, list[str]]:
        """A module, and the names of its functions through which Python starts the runtime."""

    @abc.abstractmethod
    def backend(self) -> str | None:
        """Such as "TPU". Asked only once the runtime has started."""

    @abc.abstractmethod
    def attach(self) -> None:
        """Called once in each test's process, after the import."""

    @abc.abstractmethod
    def work(self) -> Work:
        """The device's work so far. Asked only once the runtime has started."""

    def unseen_work(self) -> str | None:
        """How the device could be used without ``work`` growing. Asked only with a runtime."""
        return None

    @abc.abstractmethod
    def costs(self) -> Costs:
        """The total costs, counted at least since the first call of this or of ``attach``."""

    def spent(self) -> Costs:
        """Return its costs, even if no runtime is up: it may have traced, or have stopped one.

        One that is merely imported must not make the other framework's counts unknown. But its
        compiles are unknown only if a test has disabled their count, and so they stay unknown.
        """
        if self.runtime_started():
            return self.costs()
        with contextlib.suppress(Exception):  # a suite may have put a mock in its place
            costs = self.costs()
            return Costs(*(count or 0 for count in costs))._replace(compiles=costs.compiles)
        return Costs()

    def pending_work(self) -> str:
        """A text for the graph that is traced and has not run, if any. This changes nothing.

        Asked only once the runtime has started.
        """
        return ""

    def has_compiled(self, work: str) -> bool:
        """Whether the graph with that text from ``pending_work`` is known to be in the cache."""
        return False

    @abc.abstractmethod
    def rank(self) -> int | None:
        """This process's rank, if there are several. Asked only once the runtime has started."""

    @abc.abstractmethod
    def watch_costs(self, spend: Spend) -> None:
        """From now on, call ``spend`` on the user's own stack, where it can. Called only once."""

    @abc.abstractmethod
    def watched_settings(self) -> dict[str, Callable[[], Mapping[str, object]]]:
        """By module: what reads the settings that a test may leak, once that has been imported."""

    @abc.abstractmethod
    def compute_something(self) -> None:
        """Run a small program that no test would compile, and raise if the device fails.

        Called in a new thread, and only once the runtime has started.
        """

    def forget_programs(self) -> None:
        """Have the next call of each function traced and compiled again."""
        return  # a lazy framework traces every call

    def finds_its_chips(self) -> bool:
        """Whether a rank that it starts on a whole host confines itself. This imports nothing."""
        return False

    def shares_its_counts(self) -> bool:
        """Whether the calling thread is one of several ranks of this process."""
        return False

    @abc.abstractmethod
    def cpu_variables(self, devices: int | None) -> dict[str, str]:
        """The variables that keep its runtime on the CPU, and give it that many devices."""

    def follow(self, variables: Mapping[str, str | None]) -> None:
        """Make our changes to the environment take effect, even after the framework's import."""
        return  # a runtime that reads them as it starts

    def shortfall(self) -> str | None:
        """Why it has fewer devices than it was asked for. Asked once the runtime has started."""
        return None

    def keep_on_the_cpu(self) -> None:
        """Make the runtime use the CPU, in case this process goes on to start it."""
        os.environ.update(self.cpu_variables(None))

    @abc.abstractmethod
    def prepare_fork_server(self, for_ranks: bool) -> None:
        """Called in a fork server, which has dropped all exit handlers, even if not imported."""

    @abc.abstractmethod
    def device(self) -> Any:
        """The calling rank's device. This imports the framework."""

    def start_ranks(self, placement: "Placement") -> RankRuntime:
        """Called in each test's process before its first test, imported or not."""
        return RankRuntime(placement)


Action = Callable[[], None]


def when_imported(name: str, action: Action) -> None:
    """Call ``action`` once the module has been imported, which may be now."""
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher(importlib.abc.MetaPathFinder):
    """Waits for one module to be imported."""

    def __init__(self, name: str, action: Action) -> None:
        self._name = name
        self._action = action
        self._looking = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._looking:
            return None
        self._looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._looking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._done)
        return spec

    def _done(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action()


class _Loader(importlib.abc.Loader):
    """The module's real loader, with a call after it."""

    def __init__(self, real: Any, done: Action) -> None:
        self._real = real
        self._done = done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        self._done()
