"""A process that collects: generators that a module made for itself, and left unseeded."""

import random
import sys
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .patches import Patches
from .seeding import gives_a_seed

_LEAST_FROM_THE_OS = 2**64  # numpy takes 128 bits; a seed that was typed is shorter


class HeldGenerators:
    """Finds them among the globals of the suite's modules, and of their classes."""

    def __init__(self) -> None:
        # By id, since a subclass need not be hashable.
        self._unseeded = weakref.WeakValueDictionary[int, random.Random]()

    def watch(self, patches: Patches) -> None:
        patches.wrap([random.Random], "seed", self._seed)  # it does not remember its seed

    def _seed(self, real: Callable[..., Any], it: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if gives_a_seed(args, kwargs):
            self._unseeded.pop(id(it), None)
        else:
            self._unseeded[id(it)] = it
        return real(it, *args, **kwargs)

    def find(self, modules: dict[str, ModuleType]) -> dict[str, str]:
        """The path of each module that holds one, and the name that it has there."""
        numpy: Any = sys.modules.get("numpy.random")
        kinds = (random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
        return {
            path: name
            for path, module in modules.items()
            for name, value in _globals(module)
            if issubclass(type(value), kinds) and self._is_unseeded(value, numpy)
        }

    def _is_unseeded(self, value: Any, numpy: Any) -> bool:
        if isinstance(value, random.Random):
            return id(value) in self._unseeded
        if value is numpy.mtrand._rand:  # the global one
            return False
        entropy = getattr(getattr(value._bit_generator, "_seed_seq", None), "entropy", None)
        return isinstance(entropy, int) and entropy >= _LEAST_FROM_THE_OS


def _globals(module: ModuleType) -> Iterator[tuple[str, object]]:
    names = object.__getattribute__(module, "__dict__")
    for name, value in list(names.items()):
        yield name, value
        if issubclass(type(value), type) and vars(value).get("__module__") == names.get("__name__"):
            yield from ((f"{name}.{inner}", each) for inner, each in vars(value).items())
