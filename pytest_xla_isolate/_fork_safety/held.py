"""A process that collects: generators that a module made for itself, and left unseeded."""

import itertools
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, FunctionType, GetSetDescriptorType, MethodType, ModuleType
from typing import Any

from . import imports
from .patches import Patches
from .seeding import gives_a_seed

_LEAST_FROM_THE_OS = 2**64  # numpy takes 128 bits; a seed that was typed is shorter
_LEAST_IN_TORCH = 2**47  # torch takes 53 bits or more, and its default seed has 46
_DEPTH, _WIDTH = 2, 32  # of the search inside a global, which may be a whole data set


class HeldGenerators:
    """Finds them among the globals of the suite's modules, and a little way inside those."""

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
        torch = getattr(sys.modules.get("torch._C"), "Generator", None)
        kinds += (torch,) if isinstance(torch, type) else ()
        return {
            path: name
            for path, module in modules.items()
            for name, held in _globals(module)
            for value in _within(held, _DEPTH)
            if issubclass(type(value), kinds) and self._is_unseeded(value, numpy)
        }

    def _is_unseeded(self, value: Any, numpy: Any) -> bool:
        if isinstance(value, random.Random):
            return id(value) in self._unseeded and value is not vars(random).get("_inst")
        if hasattr(value, "initial_seed"):
            is_global = value is sys.modules["torch._C"].default_generator
            return not is_global and bool(value.initial_seed() >= _LEAST_IN_TORCH)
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


def _within(value: object, depth: int) -> Iterator[object]:
    yield value
    if depth:
        for part in list(itertools.islice(_parts(value), _WIDTH)):
            yield from _within(part, depth - 1)


def _parts(value: Any) -> Iterable[object]:
    """Runs none of the value's own code, which could wake a lazy object."""
    kind = type(value)
    if kind in (MethodType, BuiltinMethodType):
        return [value.__self__]
    if kind is FunctionType:
        return [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if issubclass(kind, dict):
        return dict.values(value)
    for sequence in (list, tuple):
        if issubclass(kind, sequence):
            return sequence.__iter__(value)
    if imports.defines(kind):
        for base in kind.__mro__:
            if type(slot := vars(base).get("__dict__")) is GetSetDescriptorType:
                return _parts(slot.__get__(value))
    return ()
