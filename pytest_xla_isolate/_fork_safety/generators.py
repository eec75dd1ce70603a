"""Any process: the global random generators behind one class. None is imported to ask it."""

import abc
import pickle
import sys
from collections.abc import Hashable
from typing import Any


class Generator(abc.ABC):
    """One library's global generator."""

    module: str
    seeders: tuple[str, ...]  # functions that take a seed; without one they ask the OS
    setter: str  # the function that takes a whole state
    aliases: tuple[str, ...] = ()  # other modules that have the same functions

    @property
    def library(self) -> Any:
        return sys.modules.get(self.module)

    @abc.abstractmethod
    def state(self) -> Hashable: ...

    @abc.abstractmethod
    def set_state(self, state: Any) -> None: ...

    def seed_from_the_os(self) -> None:
        self.library.seed()

    def last_seed(self) -> int | None:
        """Where the generator remembers it. That shows a seed which no function of ours saw."""
        return None


class _Python(Generator):
    """The standard library's."""

    module, seeders, setter = "random", ("seed",), "setstate"

    def state(self) -> Hashable:
        state: Hashable = self.library.getstate()
        return state

    def set_state(self, state: Any) -> None:
        self.library.setstate(state)

    def seed_from_the_os(self) -> None:
        """Python does so at each fork."""


class _NumPy(Generator):
    """The one behind ``numpy.random.rand``."""

    module, seeders, setter = "numpy.random", ("seed",), "set_state"

    def state(self) -> Hashable:
        return pickle.dumps(self.library.get_state(legacy=False))

    def set_state(self, state: Any) -> None:
        self.library.set_state(pickle.loads(state))


class _Torch(Generator):
    """The CPU's. A device's generator belongs to the runtime, which no fork inherits."""

    module, seeders, setter = "torch", ("manual_seed", "seed"), "set_rng_state"
    aliases = ("torch.random",)

    def state(self) -> Hashable:
        return bytes(self.library.default_generator.get_state().tolist())

    def set_state(self, state: Any) -> None:
        torch = self.library
        torch.default_generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def seed_from_the_os(self) -> None:
        self.library.default_generator.seed()

    def last_seed(self) -> int | None:
        return int(self.library.default_generator.initial_seed())


ALL: tuple[Generator, ...] = (_Python(), _NumPy(), _Torch())
