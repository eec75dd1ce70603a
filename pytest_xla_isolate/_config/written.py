"""The process that imports a file: reads our markers in its text.

Unlike the imported module, the text also has the tests that this import did not define. Names are
looked up in the module, so a marker or a value may come from another file. Nothing is evaluated.
"""

import ast
import contextlib
import fnmatch
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from .._model.cases import Names
from .._model.listing import Written
from . import keywords, state, values
from .markers import ISOLATED, SPAWN

_KEYWORDS = ("env", "devices")
_UNKNOWN = object()


def written_in(config: pytest.Config, path: Path, is_skipped: bool) -> list[Written]:
    """The file's conditional tests, ``env`` and ``devices``. ``is_skipped``: at its import."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        text = path.read_bytes() if path.suffix == ".py" else b""
        patterns = [*config.getini("python_classes"), *config.getini("python_functions")]
        file = _File(config.stash.get(state.GLOBALS, {}).get(path, {}), patterns)
        is_ruled = state.RULES in config.stash and config.stash[state.RULES].may_match_in(path)
        has_keywords = is_skipped or file.names_a_marker(text)
        if is_ruled or has_keywords:
            return [*file.read(text, is_skipped, has_keywords)]
    return []


class _File:
    """A file's text, with the names that its import has defined."""

    def __init__(self, defined: dict[str, object], patterns: list[str]) -> None:
        self._defined = defined
        self._patterns = patterns  # of the names that pytest collects
        self._test_cases: set[str] = set()  # unittest's, which it collects under any name
        self._assigned: dict[str, ast.expr] = {}  # also after the line at which it skipped

    def names_a_marker(self, text: bytes) -> bool:
        return any(map(self._is_a_marker, {*re.findall(r"[\w.]+", text.decode(errors="replace"))}))

    def read(self, text: bytes, is_skipped: bool, has_keywords: bool) -> Iterator[Written]:
        with warnings.catch_warnings():  # the import has given them
            warnings.simplefilter("ignore")
            module = ast.parse(text)
        assignments = (node for node in module.body if isinstance(node, ast.Assign))
        self._assigned = {ast.unparse(node.targets[0]): node.value for node in assignments}
        # In a skipped module's pytestmark, our marker may have any name.
        marks = set(ast.walk(self._assigned.get("pytestmark", ast.Pass()))) if is_skipped else ()
        for names, part, is_conditional in _parts(module):
            if names and self._is_a_test_case(_dotted(part)):  # a class's bases come first
                self._test_cases.add(names[-1])
            is_a_test = bool(names) and all(map(self._is_collected, names))
            if is_a_test and is_conditional:  # its class, its file or a rule may give it a keyword
                yield Written(names, True, None, [], None)
            for node in ast.walk(part) if has_keywords else ():
                for keyword, given in self._keywords(node, node in marks):
                    found = self._parsed(keyword, given)
                    yield Written(names, is_a_test and is_conditional, keyword, *found)

    def _is_a_test_case(self, name: str) -> bool:
        case, found = getattr(sys.modules.get("unittest"), "TestCase", ()), self._find(name)
        is_one = issubclass(type(found), type) and issubclass(found, case)
        return is_one or name.endswith("TestCase") or name in self._test_cases

    def _is_collected(self, name: str) -> bool:
        matches = (name.startswith(p) or fnmatch.fnmatch(name, p) for p in self._patterns)
        return name.lower().startswith("test") or name in self._test_cases or any(matches)

    def _keywords(self, node: ast.AST, is_ours: bool) -> list[tuple[str, Any]]:
        """The keywords of the marker that a node names or calls. Each is a value or its node."""
        given: dict[Any, Any] = {}
        if isinstance(node, ast.Name | ast.Attribute):
            given = mark.kwargs if (mark := self._mark(_dotted(node))) else {}
        if isinstance(call := self._resolved(node), ast.Call) and not given:
            name = _dotted(self._resolved(call.func))
            if is_ours or self._is_a_marker(name):
                given = {keyword.arg: keyword.value for keyword in call.keywords}
        return [(keyword, given[keyword]) for keyword in _KEYWORDS if keyword in given]

    def _parsed(self, keyword: str, given: Any) -> tuple[list[Any], str | None]:
        try:
            value = self._find(_dotted(given)) if isinstance(given, ast.expr) else given
            value = ast.literal_eval(self._resolved(given)) if value is _UNKNOWN else value
            return [] if value is None else values.each(keywords.OF_ISOLATED[keyword](value)), None
        except (ValueError, TypeError):  # also for a name that leads to a property
            return [], ast.unparse(given) if isinstance(given, ast.expr) else None

    def _resolved(self, node: ast.AST) -> Any:
        return self._assigned.get(node.id, node) if isinstance(node, ast.Name) else node

    def _is_a_marker(self, name: str) -> bool:
        name = name.removesuffix(".with_args")
        return name.endswith((ISOLATED, SPAWN)) or self._mark(name) is not None

    def _mark(self, name: str) -> Any:
        is_a_mark = issubclass(type(found := self._find(name)), pytest.MarkDecorator)
        return found if is_a_mark and found.name in (ISOLATED, SPAWN) else None

    def _find(self, name: str) -> Any:
        first, *attributes = name.split(".")
        found = self._defined.get(first, _UNKNOWN)
        for attribute in attributes if first in self._defined else ():
            found = _attribute(found, attribute)
        return found


def _attribute(owner: object, name: str) -> object:
    """Look an attribute up without running its owner's code. A proxy could load its target."""
    with contextlib.suppress(Exception):  # such as for a class that cannot be hashed
        is_a_proxy = any("__class__" in vars(kind) for kind in type(owner).__mro__[:-1])
        return _UNKNOWN if is_a_proxy else inspect.getattr_static(owner, name, _UNKNOWN)
    return _UNKNOWN


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _parts(
    parent: ast.AST, names: Names = (), is_conditional: bool = False
) -> Iterator[tuple[Names, ast.AST, bool]]:
    """Each function or other expression, its names, and whether an ``if`` or the like is above."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield (*names, node.name), node, is_conditional
        elif isinstance(node, ast.expr):
            yield names, node, is_conditional
        elif isinstance(node, ast.ClassDef):
            yield from _parts(node, (*names, node.name), is_conditional)
        else:
            yield from _parts(node, names, is_conditional or hasattr(node, "body"))
