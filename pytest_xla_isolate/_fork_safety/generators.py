"""Any process: the global random generators of ``random``, numpy and torch's CPU.

A fork has its parent's state. That is right after a seed. Without one, each new process would have
got its own from the OS. The state itself tells the two apart, so no function is wrapped, and no
library is imported to ask it.
"""

import abc
import contextlib
import enum
import random
import sys
from collections.abc import Hashable, Iterator
from typing import Any

_LEAST_FROM_THE_OS = 2**50  # a seed that was typed is shorter
_MOST_BLOCKS = 2000  # of 624 draws, that are retraced


class Use(enum.Enum):
    """What has been done to a generator since the OS seeded it."""

    NONE = enum.auto()
    DRAWN = enum.auto()
    SEEDED = enum.auto()


class _Generator(abc.ABC):
    """One library's global generator."""

    module: str

    @property
    def library(self) -> Any:
        return sys.modules[self.module]

    @abc.abstractmethod
    def state(self) -> Hashable: ...

    @abc.abstractmethod
    def use(self) -> Use: ...

    @abc.abstractmethod
    def seed_from_the_os(self) -> None: ...


class _Python(_Generator):
    """The generator of ``random``. It forgets its seed, so we replay draws to detect a new one."""

    module = "random"

    def __init__(self) -> None:
        self.origin = random.getstate()

    def state(self) -> Hashable:
        return random.getstate()

    def use(self) -> Use:
        if (state := random.getstate()) == self.origin:
            return Use.NONE
        retraced = random.Random(0)
        retraced.setstate(self.origin)
        for _ in range(_MOST_BLOCKS):
            if retraced.getstate()[1][:-1] == state[1][:-1]:  # the last is the place in the block
                return Use.DRAWN
            retraced.getrandbits(32 * 624)
        return Use.SEEDED

    def seed_from_the_os(self) -> None:
        self.origin = random.getstate()  # Python has done so, at the fork


class _NumPy(_Generator):
    """The generator behind ``numpy.random.rand``."""

    module = "numpy.random"

    def state(self) -> Hashable:
        return _pickled(self.library.get_state(legacy=False))

    def use(self) -> Use:
        bits = self.library.get_bit_generator()
        if getattr(bits.seed_seq, "entropy", 0) < _LEAST_FROM_THE_OS:  # seed() drops it
            return Use.SEEDED
        is_as_new = _pickled(type(bits)(bits.seed_seq).state) == _pickled(bits.state)
        return Use.NONE if is_as_new else Use.DRAWN

    def seed_from_the_os(self) -> None:
        self.library.set_bit_generator(type(self.library.get_bit_generator())())


def _pickled(state: object) -> bytes:
    import pickle  # as numpy has, and a run without it need not

    try:
        return pickle.dumps(state)
    except pickle.PickleError as error:
        raise TypeError(error) from None


class _Torch(_Generator):
    """torch's generator for the CPU. A device's belongs to the runtime, which no fork inherits."""

    module = "torch"

    def state(self) -> Hashable:
        return bytes(self.library.default_generator.get_state().tolist())

    def use(self) -> Use:
        if (seed := self.library.default_generator.initial_seed()) < _LEAST_FROM_THE_OS:
            return Use.SEEDED
        as_new = bytes(self.library.Generator().manual_seed(seed).get_state().tolist())
        return Use.NONE if as_new == self.state() else Use.DRAWN

    def seed_from_the_os(self) -> None:
        self.library.default_generator.seed()


# A suite may have put a mock under a library's name.
_MOCKED = contextlib.suppress(AttributeError, TypeError)


class Generators:
    """The generators of this process, as they were last seen."""

    def __init__(self) -> None:
        self._python = _Python()
        self._all = (self._python, _NumPy(), _Torch())
        self._states: dict[_Generator, Hashable] = {self._python: self._python.origin}
        self._seeded: set[_Generator] = set()

    def changes(self) -> Iterator[tuple[str, Use]]:
        """Yield the module and use of each generator that has changed since the last call."""
        for generator in self._all:
            with _MOCKED:
                if generator.module in sys.modules:
                    last, self._states[generator] = self._states.get(generator), generator.state()
                    if last != self._states[generator]:
                        use = generator.use()
                        (self._seeded.add if use is Use.SEEDED else self._seeded.discard)(generator)
                        yield generator.module, use

    def restore(self) -> None:
        """In a fork: keep what was seeded, and seed the rest from the OS."""
        for generator in self._all:
            if generator.module in sys.modules and generator not in self._seeded:
                with _MOCKED:
                    generator.seed_from_the_os()
                    self._states.pop(generator, None)
        if self._python in self._seeded:
            random.setstate(self._states[self._python])  # type: ignore[arg-type]


def seed_torch_from_the_os() -> None:
    _Torch().seed_from_the_os()
