"""The pytest process: what the user is told at once, and not in a test's report."""

import os
import sys

import pytest

from .. import _role


def say(item: pytest.Item, text: str) -> None:
    line = f"xla-isolate: {item.nodeid}: {text}"
    terminal = item.config.pluginmanager.get_plugin("terminalreporter")
    if terminal is None or _role.is_an_xdist_worker(item.config):
        print(f"\n{line}", file=sys.stderr, flush=True)  # an xdist worker has only stderr
    else:
        terminal.write_line(line, yellow=True)
        terminal.flush()


def say_on_a_terminal(item: pytest.Item, text: str) -> None:
    if os.isatty(2 if _role.is_an_xdist_worker(item.config) else 1):
        say(item, text)
