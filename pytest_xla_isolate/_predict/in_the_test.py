"""A test's process: installs the predictions, and adds what they know to the test's reports."""

import contextlib
import functools
import importlib
from collections.abc import Generator

import pytest

from .. import _frameworks
from .._config import state
from .._frameworks.base import when_imported
from .._process import spawned_children, wire
from .prediction import Prediction

COUNTS = "xla_predict"  # an attribute of a teardown report
# The module and class of each, by its name and framework. A module may import its framework.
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
    """Each as soon as its framework is imported."""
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
    """Its parent answers for a framework that cannot be patched."""
    install(names)


class InTheTest:
    """A plugin. It does nothing in the pytest process, whose forks then wake it."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._install = functools.cache(functools.partial(install, names))

    def start(self, config: pytest.Config) -> None:
        if state.is_a_test_process(config):
            self._install()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self.start(item.config)
        _refuse_if_broken()
        for prediction in filter(None, _installed.values()):
            prediction.begin_test()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not state.is_a_test_process(item.config):
            return report
        _refuse_if_broken()
        active = {key: found for key, found in _installed.items() if found}
        for prediction in active.values() if report.failed else ():
            if text := prediction.explain(call.excinfo.value if call.excinfo else None):
                _add_a_section(report, prediction.title, wire.text(text))
        if call.when == "teardown":
            setattr(report, COUNTS, [(*key, *_take_counts(active[key])) for key in active])
        return report


def _refuse_if_broken() -> None:
    if _problems:
        pytest.exit("\n".join(_problems), pytest.ExitCode.USAGE_ERROR)


def _add_a_section(report: pytest.TestReport, title: str, text: str) -> None:
    """As part of the failure itself, so that junit XML and the report for ranks have it too."""
    if add := getattr(report.longrepr, "addsection", None):
        add(title, text)
    else:
        report.sections.append((title, text))


def _take_counts(prediction: Prediction) -> tuple[dict[str, int], dict[str, int]]:
    counts = dict(prediction.checked), dict(prediction.unchecked)
    prediction.checked.clear()
    prediction.unchecked.clear()
    return counts
