"""A process that collects: what each import does to one global generator.

A draw shows as a change of state. A seed need not, since two files may set the same one, so the
functions that seed are wrapped.
"""

import sys
from collections.abc import Callable, Hashable
from typing import Any

from . import imports
from .generators import Generator
from .patches import Patches


class Stretch:
    """The generator's use from one seed, or from the start of an import, to the next seed."""

    def __init__(self, start: Hashable, seeded: bool, importing: frozenset[str]) -> None:
        self.start = self.end = start
        self.seeded = seeded  # and not from the OS
        self.importing = importing  # the modules whose import set the seed
        self.drew = False
        self.suite_drew = False  # and not just a framework, as it was imported


class Use:
    """What one import did. Its first stretch goes on from whatever earlier imports had left."""

    def __init__(self, start: Hashable) -> None:
        self.first = self.last = Stretch(start, False, frozenset())
        self.stretches = [self.first]


class SeedWatcher:
    """Follows one generator from the moment that its library is imported."""

    def __init__(self, generator: Generator, patches: Patches) -> None:
        self._generator = generator
        self._last_seed = generator.last_seed()
        self._use = Use(generator.state())
        owners = [generator.library, *map(sys.modules.get, generator.aliases)]
        for name in generator.seeders:
            patches.wrap(owners, name, self._seed)
        patches.wrap(owners, generator.setter, self._set_state)

    def take(self) -> Use | None:
        """What has happened since the last call, if anything."""
        self.catch_up()
        use = self._use
        if len(use.stretches) == 1 and not use.first.drew:
            return None
        self._use = Use(use.last.end)
        return use

    def catch_up(self, by_the_suite: bool = True) -> None:
        state = self._generator.state()
        if self._generator.last_seed() != self._last_seed:
            self._begin(seeded=True)
        elif state != self._use.last.end:
            self._use.last.end, self._use.last.drew = state, True
            self._use.last.suite_drew |= by_the_suite

    def _begin(self, seeded: bool) -> None:
        self._last_seed = self._generator.last_seed()
        self._use.last = Stretch(self._generator.state(), seeded, imports.under_way())
        self._use.stretches.append(self._use.last)

    def _seed(self, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self.catch_up()
        result = real(*args, **kwargs)
        self._begin(seeded=gives_a_seed(args, kwargs))
        return result

    def _set_state(self, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self.catch_up()
        result = real(*args, **kwargs)
        use, state = self._use, self._generator.state()
        known = [each for each in use.stretches if state in (each.start, each.end)]
        # A state that we never saw was saved between two draws, or else it is a seed.
        known = known or [each for each in use.stretches if each.drew][:1]
        if known:
            self._last_seed = self._generator.last_seed()
            use.last = known[0]
            use.last.end = state
            for undone in use.stretches[use.stretches.index(use.last) + 1 :]:
                undone.importing = frozenset()
        else:
            self._begin(seeded=True)
        return result


def gives_a_seed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (args[0] if args else kwargs.get("a", kwargs.get("seed"))) is not None
