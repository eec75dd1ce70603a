"""Any process: copies a value from a test's process to the pytest process.

Plain pickle will not do. Loading a tensor there would start the runtime, loading most other
objects would import something, and a copy of a ``Popen`` would act on a pid that is long gone. So
only data is copied: the standard library's values, and the objects of the suite and its plugins.
Anything else arrives as a ``NotCopied``, which shows as text and refuses every other use.
"""

import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import pytest

from .._model.libraries import is_installed

_DATA_MODULES = frozenset(
    "argparse array collections datetime decimal enum fractions pathlib re uuid zoneinfo".split()  # noqa: SIM905
)
_DATA_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, bytearray, range}
    | {list, tuple, dict, set, frozenset, types.SimpleNamespace}
)
_REPORT_MODULES = ("_pytest.reports", "_pytest._code.code", "_pytest.nodeid")
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)  # pickle writes only their names


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def loaded(module: str, name: str) -> Any:
    """What a dotted name stands for, or None. Unlike ``getattr``, this never imports."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def file_of(module: str) -> str:
    return loaded(module, "__file__") or ""


def is_the_suites(module: str) -> bool:
    """Whether a module is the user's own, and neither Python's nor an installed one."""
    package, file = package_of(module), file_of(module)
    is_other = package in sys.stdlib_module_names or package == package_of(__name__)
    return bool(file) and not is_other and not is_installed(file)


def _refuse(description: str) -> NoReturn:
    raise pytest.UsageError(
        f"a plugin or conftest.py used {description}, which an isolated test had left for it. That"
        " stayed in the test's process: only plain data comes back. Store a number, a string or a"
        " list in its place, or run with --xla-isolate=off."
    )


class _NotCopiedClass(type):
    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"the class {cls.__name__}")


class NotCopied(metaclass=_NotCopiedClass):
    """A value that stayed in the test's process. The name of its class says what it was."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __format__(self, _: str) -> str:
        return repr(self)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        _refuse(repr(self))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def __eq__(self, other: object) -> bool:
        return other is self or self._refuse()

    __hash__ = object.__hash__
    __bool__ = __call__ = __float__ = __int__ = __iter__ = __len__ = __getitem__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse


def was_copied(value: object) -> bool:
    return not isinstance(value, NotCopied | _NotCopiedClass)


@functools.cache
def _not_copied(name: str) -> Any:
    return _NotCopiedClass(name, (NotCopied,), {})


def dump(
    value: object,
    packages: Collection[str] = (),
    reference_to: Callable[[object], object] = lambda _: None,
) -> bytes:
    """Serialize a value. Objects of ``packages`` count as data.

    ``reference_to`` gives a name for each object that both sides have.
    """
    file = io.BytesIO()
    _Pickler(file, packages, reference_to).dump(value)
    return file.getvalue()


def load(
    data: bytes,
    packages: Collection[str] = (),
    follow: Callable[[Any], object] = lambda _: None,
) -> Any:
    """Rebuild a value. ``follow`` finds what a reference names, or raises LookupError."""
    return _Unpickler(data, packages, follow).load()


class _Pickler(pickle.Pickler):
    """Writes data as it is, and of anything else a reference or the name of its class."""

    def __init__(
        self, file: io.BytesIO, packages: Collection[str], reference_to: Callable[[object], object]
    ) -> None:
        super().__init__(file)
        self._packages = packages
        self._reference_to = reference_to

    def persistent_id(self, value: Any) -> object:
        reference, kind = self._reference_to(value), type(value)
        if reference is None and (kind in _DATA_TYPES or self._is_data(value)):
            return None
        named = value if issubclass(kind, _NAMED) else kind
        return f"{named.__module__}.{named.__qualname__}", reference

    def reducer_override(self, value: Any) -> Any:
        """Pickle would ask a new, empty object for ``__setstate__``, and so run ``__getattr__``."""
        kind: Any = type(value)
        if issubclass(kind, type) or not hasattr(kind, "__getattr__"):
            return NotImplemented
        with pytest.MonkeyPatch.context() as patch:
            # Before Python 3.11, so would the search for ``__getstate__``.
            if not hasattr(kind, "__getstate__") and kind.__reduce__ is object.__reduce__:
                patch.setattr(kind, "__getattr__", object.__getattribute__)
            parts = value.__reduce_ex__(4)
        if isinstance(parts, str) or hasattr(kind, "__setstate__"):
            return parts
        return (*(*parts, None, None, None)[:5], _set_state)

    def _is_data(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, _NAMED):
            return loaded(value.__module__, value.__qualname__) is value
        package = package_of(kind.__module__)
        if package == "numpy":
            return isinstance(value, sys.modules[package].generic | sys.modules[package].dtype)
        if issubclass(kind, BaseException):  # many cannot be made again from their arguments
            return kind.__module__ == "builtins"
        if package in _DATA_MODULES or kind.__module__ in _REPORT_MODULES:
            return True
        is_own = package in self._packages or is_the_suites(kind.__module__)
        if hasattr(kind, "__del__"):  # a copy would release what it never held
            return False
        return is_own and self._is_data(kind) and not _extends_a_library(kind, self._packages)


def _set_state(value: object, state: Any) -> None:
    for attributes in state if isinstance(state, tuple) else (state,):  # a pair has the slots
        for name, attribute in (attributes or {}).items():
            object.__setattr__(value, name, attribute)


def _extends_a_library(kind: type, packages: Collection[str]) -> bool:
    """Whether a base class is a library's. Such an object, like a model or a thread, is no data."""
    plain = (*packages, *_DATA_MODULES, "abc", "builtins", "typing")
    modules = {base.__module__ for base in kind.__mro__}
    return any(package_of(name) not in plain and not is_the_suites(name) for name in modules)


class _Unpickler(pickle.Unpickler):
    """Imports only what is known to be harmless."""

    def __init__(
        self, data: bytes, packages: Collection[str], follow: Callable[[Any], object]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._harmless = {*packages, *_DATA_MODULES, "numpy"}
        self._follow = follow

    def persistent_load(self, key: tuple[str, object]) -> object:
        name, reference = key
        try:
            return _not_copied(name)() if reference is None else self._follow(reference)
        except LookupError:
            return _not_copied(name)()

    def find_class(self, module: str, name: str) -> Any:
        try:
            if package_of(module) in self._harmless and not is_the_suites(package_of(module)):
                importlib.import_module(module)
            return functools.reduce(getattr, name.split("."), sys.modules[module])
        except (AttributeError, ImportError, KeyError):
            return _not_copied(f"{module}.{name}")
