"""A test's process: installs the predictions, and adds what they know to the test's reports."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Generator
from typing import Any

import pytest

from .. import _frameworks
from .._config import state
from .._frameworks.base import when_imported
from .._process import spawned_children, wire
from .._worker.script import Script
from .prediction import Prediction

COUNTS = "xla_predict"  # an attribute of a teardown report
# Each prediction's module and class, by its name and framework. The module imports the framework.
CLASSES = {
    ("precision", "jax"): ("jax_precision", "JaxPrecision"),
    ("precision", "torch_xla"): ("torch_precision", "TorchPrecision"),
    ("lowering", "jax"): ("jax_lowering", "JaxLowering"),
}

# A framework is patched once, even if its process runs pytest again.
_installed: dict[tuple[str, str], Prediction | None] = {}
_problems: list[str] = []
_for_ever = contextlib.ExitStack()


def install(names: tuple[str, ...]) -> None:
    """Have each of the named predictions installed as soon as its framework is imported."""
    for key in [key for key in CLASSES if key[0] in names and key not in _installed]:
        _installed[key] = None
        when_imported(key[1], functools.partial(_make, *key))
    _for_ever.enter_context(spawned_children.calling("predict", _in_a_child, lambda: (names,)))


def _make(name: str, framework: str) -> None:
    module, kind = CLASSES[name, framework]
    try:
        _installed[name, framework] = getattr(
            importlib.import_module(f"{__package__}.{module}"), kind
        )()
    except Exception as error:  # raised here, it could be taken for a missing framework, and skip
        release = _frameworks.by_module(framework).release()
        _problems.append(f"--xla-predict={name} does not work with {release}: {error}")


def _in_a_child(names: tuple[str, ...]) -> None:
    """Install them in a child of multiprocessing. Only the parent reports a failure to patch."""
    install(names)


class InTheTest:
    """The plugin for ``--xla-predict``. It acts only in a test's process, not in pytest's own."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._install = functools.cache(functools.partial(install, names))
        # What there was to explain before a test began, since it may use the results.
        self._at_import: dict[Prediction, str] | None = None
        self._in_fixtures: dict[str, dict[Prediction, str]] = {}

    def start(self, config: pytest.Config) -> None:
        """Install the predictions as pytest starts, and drop what a plugin has compiled already."""
        if not state.is_a_test_process(config):
            return
        self._install()
        for (_, module), prediction in _active().items():
            if (framework := _frameworks.by_module(module)).runtime_started():
                framework.forget_programs()  # or tests would run them as they were compiled
                prediction.unchecked["what a plugin computed as pytest started"] += 1

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if state.is_a_test_process(item.config):
            self._install()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, object, object]:
        __tracebackhide__ = True
        _refuse_if_broken()
        if self._at_import is None:
            self._at_import = _explanations()
        for prediction in _active().values():
            prediction.begin_test()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        before = _explanations()
        try:
            return (yield)
        finally:
            self._in_fixtures[fixturedef.argname] = dict(_explanations().items() - before.items())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        """Print the sections for a script that exits with an error, which has no failed report."""
        __tracebackhide__ = True
        try:
            return (yield)
        except SystemExit as leaving:
            if leaving.code and isinstance(item, Script):
                for title, text in self._sections(item, leaving):
                    print(f"{f' {title} ':-^80}\n{text}", file=sys.stderr)
            raise

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not state.is_a_test_process(item.config):
            return report
        _refuse_if_broken()
        if report.failed:
            for title, text in self._sections(item, call.excinfo.value if call.excinfo else None):
                _add_a_section(report, title, wire.text(text))
        if call.when == "teardown":
            counts = [(*key, *_take_counts(found)) for key, found in _active().items()]
            setattr(report, COUNTS, counts)
        return report

    def _sections(self, item: pytest.Item, error: BaseException | None) -> list[tuple[str, str]]:
        """Return each prediction's title and text, about the test or else what preceded it."""
        own = _explanations(error)
        earlier = {"at import": self._at_import or {}} | {
            f"in the fixture {name}": self._in_fixtures.get(name, {})
            for name in getattr(item, "fixturenames", ())
        }
        return [(found.title, found.preface + text) for found, text in own.items()] + [
            (f"{found.title}, {where}", text)
            for where, texts in earlier.items()
            for found, text in texts.items()
            if found not in own
        ]


def _active() -> dict[tuple[str, str], Prediction]:
    return {key: found for key, found in _installed.items() if found}


def _explanations(error: BaseException | None = None) -> dict[Prediction, str]:
    return {found: text for found in _active().values() if (text := found.explain(error))}


def _refuse_if_broken() -> None:
    if _problems:
        pytest.exit("\n".join(_problems), pytest.ExitCode.USAGE_ERROR)


def _add_a_section(report: pytest.TestReport, title: str, text: str) -> None:
    """Add a section to the failure itself, so that junit XML and a report for ranks have it too."""
    if add := getattr(report.longrepr, "addsection", None):
        add(title, text)
    else:
        report.sections.append((title, text))


def _take_counts(prediction: Prediction) -> tuple[dict[str, int], dict[str, int]]:
    counts = dict(prediction.checked), dict(prediction.unchecked)
    prediction.checked.clear()
    prediction.unchecked.clear()
    return counts
