"""A process that collects: which modules a file imports. Each is known by its path.

A second import of a module leaves no trace, so the answer is read from the source. It is asked
for only when some helper module has touched a generator.
"""

import ast
import itertools
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, FunctionType, ModuleType

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def under_way() -> frozenset[str]:
    """The modules whose top level led to this call."""
    found = set()
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            found.add(str(frame.f_globals.get("__file__")))
        frame = frame.f_back
    return frozenset(found)


def of_the_suite(skip: int = 0) -> dict[str, ModuleType]:
    """The imported modules that are not installed libraries, without the first ``skip``."""
    modules = itertools.islice(list(sys.modules.values()), skip, None)
    return {path: each for each in modules if (path := _path(each)) and _is_the_suites(path)}


def seen_in(module: ModuleType) -> set[str]:
    """The modules that its globals are, or were defined in. Much cheaper than its source."""
    values = list(vars(module).values())
    defined = (each.__module__ for each in values if type(each) in (type, FunctionType))
    return set(filter(None, map(_path, [*values, *map(sys.modules.get, defined)])))


def defines(kind: type) -> bool:
    """Whether one of the suite's modules defines the class."""
    name = vars(kind).get("__module__")
    path = _path(sys.modules.get(name)) if isinstance(name, str) else None
    return path is not None and _is_the_suites(path)


def _path(module: object) -> str | None:
    if not issubclass(type(module), ModuleType):
        return None
    path = object.__getattribute__(module, "__dict__").get("__file__")  # wakes no lazy module
    return path if isinstance(path, str) else None


def _is_the_suites(path: str) -> bool:
    return not ("-packages" + os.sep in path or path.startswith(_STANDARD_LIBRARY))


class ImportGraph:
    """Follows import statements through the suite's modules, and stops at a library."""

    def __init__(self) -> None:
        self._direct: dict[str, set[str]] = {}

    def reached_from(self, *files: str) -> set[str]:
        found, waiting = set(files), list(files)
        while waiting:
            file = waiting.pop()
            if file not in self._direct:
                self._direct[file] = set(_imported_by(Path(file)))
            new = self._direct[file] - found
            found |= new
            waiting += filter(_is_the_suites, new)
        return found


def _imported_by(file: Path) -> Iterator[str]:
    package = file.parent.parent if file.name == "__init__.py" else file.parent
    if (package / "__init__.py").exists():
        yield str(package / "__init__.py")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the import has given them already
            tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _resolve(alias.name, None)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            base = file.parents[node.level - 1] if node.level else None
            for alias in node.names:
                yield from _resolve(f"{node.module or ''}.{alias.name}".lstrip("."), base)


def _resolve(name: str, base: Path | None) -> Iterator[str]:
    """The module and the packages above it. ``base`` is where a relative import starts."""
    parts = name.split(".")
    for length in range(1, len(parts) + 1):
        if base is not None:
            stem = base.joinpath(*parts[:length])
            yield from filter(os.path.exists, (f"{stem}.py", str(stem / "__init__.py")))
        elif path := _path(sys.modules.get(".".join(parts[:length]))):
            yield path
