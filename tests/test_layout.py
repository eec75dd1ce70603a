"""What tests share is in plain modules, so that each test file can be read and moved alone."""

import ast
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


def imported_test_files(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
    return [part for name in names for part in name.split(".") if part.startswith("test_")]


@pytest.mark.parametrize(
    "line", ["import tests.test_a", "from tests.test_a import b", "def f(): from . import test_a"]
)
def test_every_form_of_import_is_seen(line):
    assert imported_test_files(line) == ["test_a"]


def test_no_file_imports_a_test_file():
    imports = {path: imported_test_files(path.read_bytes()) for path in TESTS.rglob("*.py")}
    assert Path(__file__) in imports
    assert {path: names for path, names in imports.items() if names} == {}
