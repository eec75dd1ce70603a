"""Checks an installed copy of the plugin. Run it in an empty directory outside the checkout."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

files = {str(file) for file in importlib.metadata.files("pytest-xla-isolate")}
assert "pytest_xla_isolate/py.typed" in files
assert any(file.endswith("licenses/LICENSE") for file in files)

Path("pytest.ini").write_text("[pytest]\n")
Path("test_it.py").write_text("""
import os
import pytest_xla_isolate
from pytest_xla_isolate import xla_isolated, xla_spawn

@xla_isolated
def test_crash(): os.abort()

@xla_spawn(2, fresh=True)
def test_ranks(): assert "site-packages" in pytest_xla_isolate.__file__
""")
run = subprocess.run([sys.executable, "-m", "pytest", "-Werror"], capture_output=True, text=True)
assert "SIGABRT during call" in run.stdout, run.stdout + run.stderr
assert "1 failed, 1 passed" in run.stdout, run.stdout
print("The installed plugin ran a suite.")
