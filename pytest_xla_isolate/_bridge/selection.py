"""The pytest process: which tests are isolated, and which would quietly not be, though meant to."""

import re
from collections.abc import Generator
from pathlib import Path

import pytest

from .._config.markers import ISOLATED, SPAWN
from .._config.state import OPTIONS, RULES
from .._model.facts import Facts
from .._model.settings import Options, Settings
from . import summary


def meets_other_hosts(config: pytest.Config, isolated: dict[pytest.Item, Settings]) -> bool:
    """A pod that only the environment names is met only for the sake of an xla_spawn test."""
    options = config.stash[OPTIONS]
    wanted = options.pod_was_given or any(settings.spawn for settings in isolated.values())
    return bool(options.pod) and wanted and options.isolate != "off"


class Refusals:
    """A plugin that fails the tests that cannot run. It is registered only if there are any."""

    def __init__(self, refused: dict[pytest.Item, str]) -> None:
        self._refused = refused

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item in self._refused:
            pytest.fail(self._refused[item], pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item in self._refused:
            summary.attach(Facts(incomplete=True), report)
        return report


def would_have_held_one(collector: pytest.Collector, options: Options) -> bool:
    """Whether a skipped module or package has an isolated test, as far as its text tells."""
    rules = collector.config.stash.get(RULES, None)
    if options.isolates_all or (rules and rules.may_match_in(collector.path)):
        return True
    own = "|".join(map(re.escape, options.isolate_markers))
    pattern = re.compile(
        rf"^[^#\n]*\b({ISOLATED}|{SPAWN}" + (rf"|mark\.({own})" if own else "") + r")\b", re.M
    )
    files = list(collector.path.rglob("*.py")) if collector.path.is_dir() else [collector.path]
    for path in files:
        text = _code_of(path)
        if pattern.search(text):
            return True
        # A marker may come under another name from a module of the suite: `tpu = xla_spawn(8)`.
        for module in re.findall(r"(?m)^(?:from|import) \.*([\w.]+)", text):
            for directory in path.parents:
                source = _code_of(directory / f"{module.replace('.', '/')}.py")
                names = re.findall(rf"(?m)^(\w+) = .*\b(?:{ISOLATED}|{SPAWN})\b", source)
                if any(re.search(rf"\b{name}\b", text) for name in names):
                    return True
    return False


def _code_of(path: Path) -> str:
    try:
        text = path.read_text(errors="replace")
    except OSError:
        return ""
    return re.sub(r"(?m)^from pytest_xla_isolate import (\([^)]*\)|.*)", _aliases, text)


def _aliases(statement: re.Match[str]) -> str:
    """An import alone marks nothing, unless it renames a marker, which we then cannot follow."""
    return statement[0] if " as " in statement[0] else ""
