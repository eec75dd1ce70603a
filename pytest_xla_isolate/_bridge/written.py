"""The process that collects: reads our markers in a file's text.

Unlike the imported module, the text also has the tests that this import did not define.
"""

import ast
import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .._config import keywords
from .._config.markers import ISOLATED, SPAWN
from .._model.cases import Names, function_of

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


class WrittenKeyword:
    """The values that the markers in one file give to one keyword."""

    def __init__(self, keyword: str, path: Path, is_skipped: bool) -> None:
        """``is_skipped``: whether the module skipped itself at import."""
        self._keyword = keyword
        try:
            text = path.read_bytes() if path.suffix == ".py" else b""
            is_worth_it = keyword.encode() in text and (b"xla_" in text or is_skipped)
            with warnings.catch_warnings():  # the import has given them
                warnings.simplefilter("ignore")
                self._module = ast.parse(text if is_worth_it else b"")
        except (OSError, SyntaxError, ValueError):
            self._module = ast.parse("")
        self._assigned = {
            ast.unparse(node.targets[0]): node.value
            for node in self._module.body
            if isinstance(node, ast.Assign)
        }
        # In a skipped module's pytestmark, our marker may have any name.
        pytestmark = self._assigned.get("pytestmark", ast.Pass())
        self._of_the_module = set(ast.walk(pytestmark)) if is_skipped else set()

    def literals(self, asked: Sequence[Names]) -> list[Any]:
        """The valid values that need no computing, for the tests that the run asks for."""
        parts: list[ast.AST] = [self._module]
        if () not in asked:
            outermost = {function_of(names)[0] for names in asked}
            parts = [n for n in ast.walk(self._module) if getattr(n, "name", None) in outermost]
        found = []
        for value in self._values_in(parts):
            with contextlib.suppress(ValueError, TypeError):
                parsed = keywords.OF_ISOLATED[self._keyword](ast.literal_eval(value))
                found += parsed if isinstance(parsed, list) else [parsed]
        return found

    def computed_for_missing_tests(self, collected: Iterable[Names]) -> dict[Names, str]:
        """Map each conditional test that was not collected to the expression for its value.

        An expression that a collected test also has is left out, since its value is known.
        """
        if not self._module.body:
            return {}
        present = {function_of(names)[:n] for names in collected for n in range(1, len(names) + 1)}
        known, missing = set(), {}
        for names, decorators, is_conditional in _definitions(self._module):
            for value in self._values_in(decorators):
                try:
                    ast.literal_eval(value)
                except (ValueError, TypeError):
                    if names in present:
                        known.add(ast.unparse(value))
                    elif is_conditional and all(n.lower().startswith("test") for n in names):
                        missing[names] = ast.unparse(value)
        return {names: text for names, text in missing.items() if text not in known}

    def _values_in(self, parts: Sequence[ast.AST]) -> Iterator[ast.expr]:
        for node in (node for part in parts for node in ast.walk(part)):
            call = self._resolved(node) if isinstance(node, ast.expr) else node
            if not isinstance(call, ast.Call):
                continue
            for given in (given for given in call.keywords if given.arg == self._keyword):
                marker = ast.unparse(self._resolved(call.func))
                if call in self._of_the_module or marker.endswith((ISOLATED, SPAWN)):
                    yield self._resolved(given.value)

    def _resolved(self, node: ast.expr) -> ast.expr:
        return self._assigned.get(node.id, node) if isinstance(node, ast.Name) else node


def _definitions(
    parent: ast.AST, outer: Names = (), is_conditional: bool = False
) -> Iterator[tuple[Names, list[ast.expr], bool]]:
    """Each class and function, its decorators, and whether it is under an ``if`` or the like."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, _FUNCTIONS | ast.ClassDef):
            yield (*outer, node.name), node.decorator_list, is_conditional
        if isinstance(node, ast.ClassDef):
            yield from _definitions(node, (*outer, node.name), is_conditional)
        elif not isinstance(node, _FUNCTIONS | ast.expr):
            yield from _definitions(node, outer, is_conditional=True)
