"""The process that runs a test: finds the test's own function behind its decorators."""

import ast
import functools
import inspect
import linecache
import unicodedata
import warnings
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import pytest

# These may run a translation of the function, and never the function itself.
_TRANSLATORS = ("numba", "torch._dynamo", "torch.jit", "tensorflow", "triton", "cython", "taichi")
_MAX_LAYERS = 200


class Body(NamedTuple):
    """A test's function, known by its names.

    A code object would not do: a decorator may recompile it, and another process has its own.
    """

    module: str
    file: str
    name: str

    def runs_in(self, frame: FrameType) -> bool:
        code = frame.f_code
        return (
            code.co_name == self.name
            and code.co_filename == self.file
            # hypothesis gives its wrapper the name and the file of the test.
            and frame.f_globals.get("__name__") == self.module
        )


def find(item: pytest.Item) -> Body | None:
    """The test's own function, or None for an item without one, such as a doctest."""
    if not isinstance(item, pytest.Function):
        return None
    name, chain = item.originalname, list(_layers(item.obj, _wrapped))
    for layers in (chain, _layers(item.obj, _held)):
        for layer in layers:
            if isinstance(layer, FunctionType) and _is_source_of(layer, name):
                return _body_of(layer)
    # A decorator has dropped the function, or this is a test that no `def` gave its name.
    owner = next((cls for cls in inspect.getmro(item.cls or object) if name in vars(cls)), None)
    module = inspect.getmodule(owner) if owner else item.module
    file = getattr(module, "__file__", None)
    if module and file and _is_decorated(file, owner.__name__ if owner else "", name):
        return Body(module.__name__, file, name)
    return _body_of(chain[-1]) if isinstance(chain[-1], FunctionType) else None


def translator(item: pytest.Item) -> str | None:
    """The library that may have compiled the body, if one of the test's wrappers is from one."""
    for layer in _layers(getattr(item, "obj", None), _held):
        module = (
            layer.__globals__.get("__name__")
            if inspect.isfunction(layer)
            else type(layer).__module__
        )
        if found := next((name for name in _TRANSLATORS if str(module).startswith(name)), None):
            return found
    return None


def _body_of(function: FunctionType) -> Body:
    code = function.__code__
    return Body(str(function.__globals__.get("__name__")), code.co_filename, code.co_name)


def _is_source_of(function: FunctionType, name: str) -> bool:
    return (
        function.__code__.co_name == name
        and "__file__" in function.__globals__
        and not hasattr(function, "hypothesis")
    )


def _layers(outermost: object, inner: Any) -> Iterator[object]:
    seen, queue = {id(outermost)}, [outermost]
    for layer in queue:
        yield layer
        for wrapped in inner(layer):
            if id(wrapped) not in seen and len(queue) < _MAX_LAYERS:
                seen.add(id(wrapped))
                queue.append(wrapped)


def _wrapped(layer: object) -> list[object]:
    """What a wrapper declares that it wraps."""
    if inspect.ismethod(layer):
        return [layer.__func__]
    if isinstance(layer, functools.partial):
        return [layer.func]
    # Statically: a mock or a lazy module has every attribute.
    if wrapped := inspect.getattr_static(layer, "__wrapped__", None):
        return [getattr(layer, "__wrapped__", wrapped)]
    handle = inspect.getattr_static(layer, "hypothesis", None)
    return [handle.inner_test] if hasattr(handle, "inner_test") else []


def _held(layer: object) -> list[object]:
    """What a wrapper declares that it wraps, and every other callable that it keeps."""
    if isinstance(layer, FunctionType):
        kept = [*(layer.__defaults__ or ()), *map(_contents, layer.__closure__ or ())]
    else:
        kept = list(getattr(layer, "__dict__", {}).values())
    return _wrapped(layer) + [
        value for value in kept if callable(value) and not inspect.isclass(value)
    ]


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _is_decorated(file: str, scope: str, name: str) -> bool:
    """Whether the file defines that function with a decorator.

    The text is searched first, since parsing is slow and most such names are generated.
    """
    text = unicodedata.normalize("NFKC", "".join(linecache.getlines(file)))  # as names are
    return name in text and (scope, name) in _decorated_definitions(file)


@functools.cache
def _decorated_definitions(file: str) -> set[tuple[str, str]]:
    """The class and the name of each function in a file that has a decorator."""
    try:
        with warnings.catch_warnings():  # the import has given them
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return set()
    return {
        (getattr(scope, "name", ""), node.name)
        for scope in ast.walk(tree)
        if isinstance(scope, ast.Module | ast.ClassDef)
        for node in scope.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.decorator_list
    }
