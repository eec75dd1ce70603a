"""The pytest process: finds the tests that exist only under the ``env`` that they ask for.

It collects under its own environment, so it would never run them, and nobody would miss them.
Each process that collects under an ``env`` says which tests it has. Where no test leads to such a
process, the file is listed for that purpose.
"""

import ast
import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pytest

from .._config import keywords, state
from .._config.markers import environments_of, merged_keywords, original_names
from .._config.values import SettingsError
from .._model import events
from .._model.settings import Environment

PLUGIN = "xla-isolate-unseen"


class Unseen:
    """A plugin that notes the files that were collected whole."""

    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._config = session.config
        self._started: dict[str, list[pytest.Collector]] = defaultdict(list)  # by id
        self._whole: dict[Path, list[pytest.Collector]] = defaultdict(list)
        self._skipped: set[Path] = set()
        self._failed: set[Path] = set()

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if not isinstance(collector, pytest.Session | pytest.Directory):
            self._started[collector.nodeid].append(collector)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """pytest reports no file that it only searched for a node id."""
        for collector in self._started.get(report.nodeid, ()):
            if report.failed:
                self._failed.add(collector.path)
            if report.skipped:
                self._skipped.add(collector.path)
            if isinstance(collector.parent, pytest.Session | pytest.Directory):
                self._whole[collector.path].append(collector)

    def _files(self) -> dict[Path, list[pytest.Collector]]:
        if self._config.getoption("lf", False):  # it collects less
            return {}
        return {path: own for path, own in self._whole.items() if path not in self._failed}

    def to_list(self) -> list[tuple[pytest.Collector, Environment]]:
        """The files that are given an environment for which they have no test here."""
        config, files = self._config, self._files()
        if config.stash[state.OPTIONS].isolate == "off" or not sys.platform.startswith("linux"):
            return []
        if getattr(config, "workerinput", {}).get("workerid", "gw0") != "gw0":
            return []  # one of xdist's workers is enough
        given: dict[Path, dict[Environment, None]] = defaultdict(dict)
        for collectors in self._started.values():
            for collector in collectors:
                given[collector.path] |= dict.fromkeys(_environments(collector))
        for path in self._skipped:
            given[path] |= dict.fromkeys(_written_in(path))
        items: dict[Path, list[pytest.Item]] = defaultdict(list)
        for item in config.stash.get(state.COLLECTED, []):
            items[item.path].append(item)
        selected = {item.path for item in self._session.items}
        deselected = tuple(config.getoption("deselect", None) or ())
        found = []
        for path, (*_, file) in files.items():
            is_deselected = items[path] and path not in selected
            if not any(given[path]) or is_deselected or f"{file.nodeid}::".startswith(deselected):
                continue
            seen = {env for item in items[path] for env in _environments(item)}
            if config.stash[state.OPTIONS].isolate == "imports":
                seen.update(environments_of(file))
            found += [(file, env) for env in given[path] if env and env not in seen]
        return found

    def failure(self, collected: Sequence[events.Collected]) -> str | None:
        """The text of the run's failure, if there are such tests."""
        if not collected:
            return None
        directory, files = self._config.invocation_params.dir, self._files()
        known = set()
        for item in [*self._config.stash[state.COLLECTED], *self._session.items]:
            names = original_names(item)
            listed = getattr(getattr(item, "node", None), "name", names[-1])  # a hook may rename it
            known |= {(item.path, names), (item.path, (*names[:-1], listed))}
        unseen = {
            "::".join((os.path.relpath(found.file, directory), *names)): None
            for found in collected
            for names in found.tests
            if Path(found.file) in files and (Path(found.file), names) not in known
        }
        if not unseen:
            return None
        listed = "".join(f"\n  {name}" for name in unseen)
        return (
            f"these tests exist only under their env, so they were never collected:{listed}"
            "\n\nGive their file that env in a rule, and run with --xla-isolate=imports. Or define"
            " them under every environment, with skipif where they cannot run."
        )


def _environments(node: pytest.Item | pytest.Collector) -> list[Environment]:
    with contextlib.suppress(SettingsError):  # its tests fail with that
        env = merged_keywords(node).get("env", ())
        return env if isinstance(env, list) else [env]
    return []


def _written_in(path: Path) -> list[Environment]:
    """In the ``pytestmark`` of a module that skipped itself, so that only its text can tell."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []
    assigned = {ast.unparse(s.targets[0]): s.value for s in statements if isinstance(s, ast.Assign)}
    found: list[Environment] = []
    for node in ast.walk(assigned["pytestmark"]) if "pytestmark" in assigned else ():
        if isinstance(node, ast.keyword) and node.arg == "env":
            with contextlib.suppress(ValueError, TypeError):
                written = ast.literal_eval(assigned.get(ast.unparse(node.value), node.value))
                env = keywords.OF_ISOLATED["env"](written)
                found += env if isinstance(env, list) else [env]
    return found
