"""The steps that bring a process from nothing to its test. Every process takes them in this order.

    Interpreter -> Preload -> StartPytest -> Collect -> Build -> the test

torch takes seconds to import, and reads none of torch_xla's variables. So there are two ``Preload``
steps for them, with ``SetVariables`` between, and environments that differ only in those share one.

A lasting process, which runs the tests of many files, takes ``CollectAll`` as its last step.

A *layer* is a process that has stopped after some step. It is only a cache: a fork of it takes
the remaining steps, and gets the same result. So equal steps must mean equal processes, and a
layer is known by the steps that led to it. All but the first are sent to the process as commands.
"""

from dataclasses import dataclass, field
from typing import TypeAlias

from .cases import Cases, Drawn, Fingerprint
from .settings import Environment, Part

# A test's index in the pytest process, its file, the names that lead to it there, and its values.
# Under an env, the cases of its function are sent instead of values to run with.
Address: TypeAlias = tuple[int, str, tuple[str, ...], Fingerprint | None, Drawn | Cases | None]


@dataclass(frozen=True)
class Interpreter:
    """Start Python, with these changes to the environment."""

    env: Environment
    hash_seed: str
    early: Environment = ()  # what the file will set before it imports its framework


@dataclass(frozen=True)
class Preload:
    """Import pytest's plugins and these installed modules, ahead of the user's files."""

    modules: tuple[str, ...]
    framework: str | None = None  # if they are its packages, which stay hidden until asked for

    def __hash__(self) -> int:
        return hash((len(self.modules), self.framework))  # there may be thousands


@dataclass(frozen=True)
class SetVariables:
    """Complete the environment, with the variables that only the framework's last package reads."""

    env: Environment
    early: Environment = ()  # as in ``Interpreter``


@dataclass(frozen=True)
class StartPytest:
    """Load the conftest files, and start a session with the run's arguments."""

    imports_alone: bool  # the pytest process has only stand-ins for its tests
    rank: int | None = None  # ranks share nothing that the user's files make


@dataclass(frozen=True)
class Collect:
    """Import one file, and collect its tests."""

    file: str
    args: tuple[str, ...] | None = None
    devices: int | None = None  # on a CPU host, where the import may read their number


@dataclass(frozen=True)
class CollectAll:
    """Start pytest with the run's arguments, and let it collect as it would alone.

    It is never cached, since its session has to end in the process that ran the tests.
    """

    part: Part | None = None  # None: every file
    broken: tuple[tuple[str, str], ...] = ()  # collectors that crash or hang: each id, and how
    has_ranks: bool = False
    is_shown: bool = False  # what hooks print meanwhile. Later processes would only repeat it


@dataclass(frozen=True)
class PytestProcess:
    """Stands for all the steps above, as the pytest process has taken them for every file."""


@dataclass(frozen=True)
class Build:
    """Build a prefork fixture, as that test would."""

    name: str
    key: str
    test: Address = field(compare=False)
    keys: tuple[str, ...] = field(compare=False)  # of all that test's prefork fixtures


Taken: TypeAlias = Preload | SetVariables | StartPytest | Collect | CollectAll | Build
Step: TypeAlias = Interpreter | PytestProcess | Taken
Steps: TypeAlias = tuple[Step, ...]
